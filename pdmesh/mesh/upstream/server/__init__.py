"""The server beside a node: calling it, each engine's dialect, and watching its health, load and cache."""
