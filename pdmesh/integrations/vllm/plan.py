"""The plan that the adapter's scheduler sends its workers for a step, and the figures that both gather."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdmesh.integrations.vllm.ticket import SealedTicket


class TokenSpan(NamedTuple):
    """A range of one request's tokens. `table` is the request's whole block table."""

    request: str
    ticket: SealedTicket
    table: list[int]
    tokens: range


@dataclass
class StepPlan:
    """The offers, loads, cancellations and releases that the workers make in one step."""

    offers: list[TokenSpan] = field(default_factory=list)
    loads: list[TokenSpan] = field(default_factory=list)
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
