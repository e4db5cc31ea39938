"""The HTTP front of a node or a router: the OpenAI API, probes and status."""
