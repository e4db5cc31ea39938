"""Measurements of a mesh: the load driver, a node's profile, and link tests."""
