"""A node beside a vLLM or SGLang server, which it calls over HTTP. It needs no torch."""
