"""The Python client of a router or a node."""
