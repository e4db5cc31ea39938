"""The sim engine's settings, under llm-d-inference-sim's names. docs/operate/engines.md explains each."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from pdmesh.config.section import Count, Section

Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)] | None  # None takes no time, and says "not set"
Failure = Literal[
    "rate_limit", "invalid_api_key", "context_length", "server_error", "invalid_request", "model_not_found"
]
UNITS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "ms": 1.0, "s": 1e3, "m": 6e4}


class SimConfig(Section, frozen=True):
    """The `[sim]` section: the sim engine's KV shape, latencies in ms, and injected failures."""

    model_config: str | None = None
    layers: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    mode: Literal["random", "echo"] = "random"
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    time_to_first_token: Milliseconds = None
    time_to_first_token_std_dev: Milliseconds = None
    prefill_overhead: Milliseconds = None
    prefill_time_per_token: Milliseconds = None
    prefill_time_std_dev: Milliseconds = None
    kv_cache_transfer_latency: Milliseconds = None
    kv_cache_transfer_latency_std_dev: Milliseconds = None
    kv_cache_transfer_time_per_token: Milliseconds = None
    kv_cache_transfer_time_std_dev: Milliseconds = None
    inter_token_latency: Milliseconds = None
    inter_token_latency_std_dev: Milliseconds = None
    time_factor_under_load: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    max_num_seqs: Count | None = None
    failure_injection_rate: Annotated[float, Meta(ge=0, le=100)] = 0.0
    failure_types: tuple[Failure, ...] = ()


def milliseconds(text: str) -> float | None:
    """What a duration such as "50ms" or "1.5s" comes to, if the text is one."""
    match = re.fullmatch(r"(\d++(?:\.\d*+)?|\.\d++) ?(\w+)", text.lower())
    return float(match[1]) * UNITS[match[2]] if match and match[2] in UNITS else None
