"""A hand-off as the decode node sees it: events in, no I/O, and the time as an argument."""

from enum import Enum

from pdmesh.errors import Error, ProtocolError, Timeout
from pdmesh.mesh.protocol.messages import Summary


class Phase(Enum):
    ASKED = "the manifest"  # each is named for what it waits for
    READING = "the KV and the first token"
    LOADED = "the first token"
    ANSWERED = "the KV"
    DONE = "done"
    FAILED = "failed"


AFTER = {
    (Phase.ASKED, "manifest"): Phase.READING,
    (Phase.READING, "load"): Phase.LOADED,
    (Phase.READING, "first token"): Phase.ANSWERED,
    (Phase.LOADED, "first token"): Phase.DONE,
    (Phase.ANSWERED, "load"): Phase.DONE,
}


class HandOffState:
    """Feed it events until it is `settled`, and `on_time` if `deadline` comes first.

    With `needs_kv` false there is no manifest and no load: only the first token is wanted.
    """

    def __init__(self, now: float, *, needs_kv: bool, wait: float, budget: float) -> None:
        self.state = Phase.ASKED if needs_kv else Phase.LOADED
        self.ends_at = now + budget
        self._began = now
        # Until the manifest comes, this request holds blocks here and waits for blocks there.
        self._manifest_by = now + min(wait, budget)
        self._first_at: float | None = None
        self._load: tuple[str | None, int, float] = (None, 0, 0.0)
        self._waited = 0.0
        self._cached_tokens = 0
        self.error: Error | None = None

    @property
    def settled(self) -> bool:
        return self.state in (Phase.DONE, Phase.FAILED)

    @property
    def deadline(self) -> float:
        return self._manifest_by if self.state is Phase.ASKED else self.ends_at

    @property
    def loaded(self) -> bool:
        """Whether the blocks hold KV that the owner confirmed."""
        return self.state is Phase.DONE and self._load[0] is not None

    @property
    def cached_tokens(self) -> int:
        """What the prefill node reused. It saved nothing if the prompt has to be computed again."""
        return self._cached_tokens if self.state is Phase.DONE else 0

    def on_manifest(self) -> bool:
        """True: start the load."""
        return self._step("manifest")

    def on_first_token(self, now: float, cached_tokens: int) -> bool:
        """True: send it on. From then on it stands, whatever becomes of the load."""
        if accepted := self._step("first token"):
            self._first_at, self._cached_tokens = now, cached_tokens
        return accepted

    def on_answer_ended(self) -> None:
        """The first token was the last, so nobody needs the KV."""
        if self.state is Phase.ANSWERED:
            self.state = Phase.DONE

    def on_load(self, now: float, transport: str, nbytes: int, seconds: float) -> None:
        if self._step("load"):
            self._load = (transport, nbytes, seconds)
            self._waited = 0.0 if self._first_at is None else now - self._first_at

    def on_time(self, peer: str) -> None:
        waited = f"waited {self.deadline - self._began:.3g} s for {self.state.value}"
        self.on_failure(Timeout(waited, peer=peer, stage="prefill"))

    def on_failure(self, error: Error) -> None:
        if not self.settled:
            self.state, self.error = Phase.FAILED, error

    def summary(self) -> Summary:
        if self.error:
            return Summary.recomputed(self.error)
        return Summary("split", *self._load, self._waited)

    def _step(self, event: str) -> bool:
        if after := AFTER.get((self.state, event)):
            self.state = after
        else:
            self.on_failure(ProtocolError(f"a {event} came while waiting for {self.state.value}"))
        return after is not None
