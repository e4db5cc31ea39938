"""Routers and nodes: `router`, `node` and `client` are three programs that share only `protocol`."""
