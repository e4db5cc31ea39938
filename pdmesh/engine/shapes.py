"""The shape of the sim engine's KV."""

from typing import NamedTuple

from pdmesh.config.sim import SimConfig


class Shape(NamedTuple):
    layers: int = 4
    kv_heads: int = 2
    head_dim: int = 16


def shape_of(sim: SimConfig) -> Shape:
    base = Shape()
    return Shape(sim.layers or base.layers, sim.kv_heads or base.kv_heads, sim.head_dim or base.head_dim)
