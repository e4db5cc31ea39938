"""The best way to divide some devices between prefill and decode, if dividing them is best."""

from collections.abc import Callable
from dataclasses import dataclass

from pdmesh.planner.mesh import Fleet
from pdmesh.planner.plan import Plan

GRID = 7  # splits in the first pass


@dataclass(frozen=True)
class Search:
    """The plans that a search tried: the unsplit fleet, and some splits of the same devices."""

    unsplit: Plan
    splits: list[Plan]  # those that were tried, by their prefill nodes

    @property
    def best_split(self) -> Plan | None:
        return max(self.splits, key=_merit, default=None)

    @property
    def best(self) -> Plan:
        """The plan to advise. A split has more to go wrong, so it must do better, not just as well."""
        split = self.best_split
        return split if split and split.met_slo > self.unsplit.met_slo else self.unsplit


def search(devices: int, plan: Callable[[Fleet], Plan]) -> Search:
    """A coarse grid, and then halving the gaps beside the best, to one node or 1% of the fleet.

    Too few prefill nodes delay first tokens and too few decode nodes slow the streams, so there is one peak.
    """
    unsplit = plan(Fleet(both=devices))
    tried: dict[int, Plan] = {}
    untried = {round(devices * at / (GRID + 1)) for at in range(1, GRID + 1)} - {0, devices}
    while untried:
        tried |= {prefill: plan(Fleet(prefill, devices - prefill)) for prefill in sorted(untried)}
        best = max(tried.values(), key=_merit).prefill
        below = max((each for each in tried if each < best), default=0)
        above = min((each for each in tried if each > best), default=devices)
        untried = {(best + side) // 2 for side in (below, above) if abs(side - best) > max(1, devices // 100)}
    return Search(unsplit, [tried[prefill] for prefill in sorted(tried)])


def _merit(plan: Plan) -> tuple[int, int, float]:
    """The most requests within the SLO; of equals, the one whose tail is furthest inside it."""
    tails = ((plan.ttft_ms, plan.slo.ttft_ms), (plan.gap_ms, plan.slo.gap_ms))
    strain = max((spread.p99 / limit for spread, limit in tails if spread), default=0.0)
    return plan.met_slo, -plan.failed, -strain
