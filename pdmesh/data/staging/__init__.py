"""Bounded, reused host memory between a transport and a pool that it cannot reach, such as a GPU's."""
