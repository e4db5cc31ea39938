"""The sim engine's settings. docs/sim.md explains each."""

from typing import Annotated

from msgspec import Meta

from pdmesh.config.section import Count, Section

Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]


class SimConfig(Section, frozen=True):
    layers: Count = 4
    kv_heads: Count = 2
    head_dim: Count = 16
    prefill_time_per_token: Milliseconds = 0.0
    inter_token_latency: Milliseconds = 0.0
