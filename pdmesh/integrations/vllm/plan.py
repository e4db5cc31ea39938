"""What the scheduler's half of the adapter tells the workers' half in a step, and what both count."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdmesh.integrations.vllm.ticket import SealedTicket


class Span(NamedTuple):
    """Some tokens of a request. `table` is its whole block table."""

    request: str
    ticket: SealedTicket
    table: list[int]
    tokens: range


@dataclass
class StepPlan:
    offers: list[Span] = field(default_factory=list)
    loads: list[Span] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)  # requests that were aborted in mid-load
    releases: list[SealedTicket] = field(default_factory=list)


class Observations:
    """Observations since the last report, by kind. They cross processes, so they are plain values."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Any]] = {}

    def add(self, kind: str, value: object) -> None:
        self._seen.setdefault(kind, []).append(value)

    def take(self) -> dict[str, list[Any]]:
        seen, self._seen = self._seen, {}
        return seen
