"""Measuring a mesh: the load driver, a node's profile, and link tests."""
