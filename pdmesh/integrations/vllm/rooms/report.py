"""What became of a request's load, as its reply tells a node."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pdmesh import Error, Loaded


class RankResult(NamedTuple):
    """The end of one worker's load."""

    request: str
    seconds: float
    transport: str | None = None
    nbytes: int = 0
    staged: bool = False
    error: str | None = None

    @classmethod
    def of(cls, request: str, load: Future[Loaded], elapsed: float) -> Self:
        if load.cancelled():
            return cls(request, elapsed, error=Error.__name__)
        if error := load.exception():
            return cls(request, elapsed, error=(type(error) if isinstance(error, Error) else Error).__name__)
        done = load.result()
        transport = None if done.transport == "none" else done.transport
        return cls(request, done.seconds, transport, done.nbytes, done.staged)


@dataclass
class TicketReport:
    """A ticket's fate. Samples share it, for vLLM's reply has the parameters of just one of them."""

    refusal: str | None = None  # the class of the error for which no load began
    ranks: list[RankResult] = field(default_factory=list)
    received: bool = False  # every rank's load has ended

    def as_params(self) -> dict[str, Any]:
        error = next((rank.error for rank in self.ranks if rank.error), None if self.ranks else self.refusal)
        loaded = self.ranks if self.received and not error else []
        report = {
            "outcome": "recomputed" if error else "split" if loaded else "local",
            "transport": next((rank.transport for rank in loaded if rank.transport), None),
            "nbytes": sum(rank.nbytes for rank in loaded),
            "seconds": max((rank.seconds for rank in self.ranks), default=0.0),
            "wait_seconds": 0.0,  # a load does not say when its last block became ready
            "staged": any(rank.staged for rank in loaded),
            "error": error,
        }
        return {"pdmesh_load": report}
