"""A node: the prefill and decode roles around one engine, and its membership of the mesh."""
