"""The vLLM and SGLang servers that `pdmesh up` starts, one beside each node."""
