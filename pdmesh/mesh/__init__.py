"""The mesh: `router`, `node` and `client`, which do not import each other, over their `protocol`."""
