"""A plan: the latencies, throughput and load of one fleet under one workload."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from pdmesh.config import Config
from pdmesh.errors import ConfigError
from pdmesh.planner.costs import Costs
from pdmesh.planner.mesh import Fleet, VirtualMesh
from pdmesh.planner.slo import Slo, Spread
from pdmesh.planner.workload import Workload


@dataclass(frozen=True)
class Use:
    """The share of the time that some nodes, or their links, were busy."""

    mean: float
    max: float

    @classmethod
    def of(cls, busy: Sequence[float], seconds: float) -> "Use":
        return cls(fmean(busy) / seconds, max(busy) / seconds)


@dataclass(frozen=True)
class Plan:
    """The result of one simulated run.

    The names that it shares with a replay's report mean the same. docs/measure/tools.md explains the rest.
    """

    prefill: int
    decode: int
    both: int
    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    output_tokens: int
    ttft_ms: Spread | None
    gap_ms: Spread | None
    requests_per_second: float
    output_tokens_per_second: float
    slo: Slo
    met_slo: int
    goodput_per_second: float
    outcomes: dict[str, int]
    preemptions: int
    busy: dict[str, Use]  # by role
    link_load: dict[str, Use]  # by role, in each node's busier direction
    kv_bytes: int
    peer_fetches: int
    node_pairs: int
    cache_events: int


def sized(config: Config, costs: Costs, default_tokens: int) -> Config:
    """The config with cache.blocks set: as given, or from the costs, or from `default_tokens`."""
    blocks = config.cache.blocks or max(1, (costs.pool_tokens or default_tokens) // config.cache.block_size)
    return replace(config, cache=replace(config.cache, blocks=blocks))


def plan(
    workload: Workload,
    fleet: Fleet,
    config: Config,
    costs: Costs,
    slo: Slo,
    advance: Callable[[], None] = lambda: None,
) -> Plan:
    """Run the workload. `config` comes from `sized`, and `advance` is called as each request arrives."""
    if not fleet.decode + fleet.both:
        raise ConfigError("a fleet needs at least one node of role decode or both")
    mesh = VirtualMesh(fleet, config, costs, slo)
    for arrival in workload:
        mesh.arrive(arrival)
        advance()
    mesh.clock.run()
    tally, nodes = mesh.tally, mesh.nodes
    done = tally.ttfts_ms.total()
    seconds = tally.ended or math.inf  # every rate is 0 if no time passed
    assert done + tally.errors.total() == len(workload), "every request ends exactly once"
    roles = {role: [node for node in nodes if node.role == role] for role in dict.fromkeys(fleet.roles())}
    return Plan(
        prefill=fleet.prefill,
        decode=fleet.decode,
        both=fleet.both,
        requests=len(workload),
        failed=tally.errors.total(),
        errors=dict(tally.errors.most_common()),
        seconds=tally.ended,
        prompt_tokens=workload.prompt_tokens,
        cached_tokens=tally.cached_tokens,
        hit_rate=tally.cached_tokens / workload.prompt_tokens,
        output_tokens=tally.output_tokens,
        ttft_ms=Spread.of_counts(tally.ttfts_ms),
        gap_ms=Spread.of_counts(tally.gaps_ms),
        requests_per_second=done / seconds,
        output_tokens_per_second=tally.output_tokens / seconds,
        slo=slo,
        met_slo=tally.met_slo,
        goodput_per_second=tally.met_slo / seconds,
        outcomes=tally.outcomes,
        preemptions=sum(node.scheduler.stats().preemptions for node in nodes),
        busy={role: Use.of([node.busy for node in own], seconds) for role, own in roles.items()},
        link_load={
            role: Use.of([max(node.sending.busy, node.receiving.busy) for node in own], seconds)
            for role, own in roles.items()
        },
        kv_bytes=round(sum(node.receiving.busy for node in nodes) * costs.link_gbit * 1e9 / 8),
        peer_fetches=tally.peer_fetches,
        node_pairs=len(tally.pairs),
        cache_events=tally.cache_events,
    )
