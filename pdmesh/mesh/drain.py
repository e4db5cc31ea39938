"""Whether a node takes work, what it has taken, and the drain that waits for that."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Literal

from pdmesh.errors import Unavailable

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "stalled", "draining", "drained", "stopped"]

# The work that this task is a part of. What that work starts is not new, so a drain lets it in.
PARENT_WORK: ContextVar[object] = ContextVar("part_of", default=None)


class Lifecycle:
    """Every request, prefill and loan passes it. A lease never outlasts the work that it belongs to."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._state: State = "loading"
        self._stalled = False
        self._on_change = on_change
        self._open: set[asyncio.Timeout] = set()
        self._drain: asyncio.Future[int | None] | None = None  # None as its result: it was called off
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._cut = 0

    @property
    def state(self) -> State:
        return "stalled" if self._stalled and self._state == "ready" else self._state

    def set_stalled(self, stalled: bool) -> None:
        self._stalled = stalled
        self._on_change()

    def set(self, state: Literal["loading", "ready", "stopped"]) -> None:
        """It calls off a drain."""
        self._enter(state, None)

    def check(self) -> None:
        goes_on = self.state == "draining" and not self._cut and PARENT_WORK.get() in self._open
        if self.state != "ready" and not goes_on:
            raise Unavailable(f"the node is {self.state}")

    @asynccontextmanager
    async def work(self) -> AsyncIterator[None]:
        """Raise Unavailable at once unless the node is ready, or out of the block at a drain's time-out.

        That cancels the present task, so a generator may yield here only to a caller that never waits.
        """
        self.check()
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._open.add(scope)
                PARENT_WORK.set(scope)
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise Unavailable("the node is draining, and its time is up") from None
        finally:
            self._open.discard(scope)
            self._settle()

    async def drain(self, seconds: float) -> int:
        """Return how much work was cut, once all has let go of its blocks. Cancelling this changes nothing.

        Drains that overlap are one, with the earliest of their time-outs.
        """
        if self.state == "drained":
            return 0
        loop = asyncio.get_running_loop()
        if not self._drain:
            if self.state != "stalled":
                self.check()
            log.info("draining: %d requests and leases have %g s to end", len(self._open), seconds)
            self._enter("draining", None)
            self._drain, self._cut = loop.create_future(), 0
        drain, deadline = self._drain, loop.time() + seconds
        if not self._timer or deadline < self._deadline:
            if self._timer:
                self._timer.cancel()
            self._timer, self._deadline = loop.call_at(deadline, self._time_out), deadline
        self._settle()
        if (cut := await asyncio.shield(drain)) is None:
            raise Unavailable(f"the drain was called off: the node is {self.state}")
        return cut

    def _time_out(self) -> None:
        for scope in self._open:
            if scope.when() is None:
                scope.reschedule(0)
                self._cut += 1

    def _settle(self) -> None:
        if self._drain and not self._open:
            log.info("drained: %d requests and leases were cut", self._cut)
            self._enter("drained", self._cut)

    def _enter(self, state: State, result: int | None) -> None:
        if self._drain:
            self._drain.set_result(result)
        if self._timer:
            self._timer.cancel()
        self._state, self._drain, self._timer = state, None, None
        self._on_change()
