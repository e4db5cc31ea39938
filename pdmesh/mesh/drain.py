"""A daemon's state, the work that it has admitted, and the drain that waits for that work."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from pdmesh.errors import Unavailable

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "stalled", "draining", "drained", "stopped"]


@dataclass(eq=False)
class _Admission:
    """One piece of open work."""

    cut: Callable[[], None] | None  # ends it early. None: it has been cut, or only stands for its parts
    holds_blocks: bool = False  # if so, a drain waits for its end even after cutting it


# The work that this task is a part of. What that work starts is not new, so a drain lets it in.
PARENT_WORK: ContextVar[_Admission | None] = ContextVar("parent_work", default=None)


class Lifecycle:
    """The state of a node or a router, and its open work: every request, prefill and loan.

    Work is admitted in one of three ways, which differ in what a drain's timeout does to it: `task` cancels
    it, `stream` calls it back, and `parent` leaves it alone. A lease never outlasts the work that made it.
    """

    def __init__(
        self, daemon: Literal["node", "router"], on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.shutting_down = False  # the process exits when its drain ends, so nobody may call that off
        self._daemon = daemon
        self._state: State = "loading"
        self._stalled = False
        self._on_change = on_change
        self._open: set[_Admission] = set()
        self._idle = asyncio.Event()  # set when the last open work has ended
        self._drain: asyncio.Future[int | None] | None = None  # None as its result: it was called off
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._cut_count = 0  # in the present drain

    @property
    def state(self) -> State:
        return "stalled" if self._stalled and self._state == "ready" else self._state

    def set_stalled(self, stalled: bool) -> None:
        self._stalled = stalled
        self._on_change()

    def set(self, state: Literal["loading", "ready", "stopped"]) -> None:
        """Enter `state`, which calls off a drain and its timeout."""
        self._enter(state, None)

    def admits(self) -> bool:
        """Whether the calling task may start work. Until a drain times out, parts of open work may."""
        if self.state == "draining":
            return not self._cut_count and PARENT_WORK.get() in self._open
        return self.state == "ready"

    def check(self) -> None:
        """Raise Unavailable unless the calling task may start work."""
        if not self.admits():
            raise Unavailable(f"the {self._daemon} is {self.state}")

    def check_may_resume(self) -> None:
        if self.shutting_down:
            raise Unavailable(f"the {self._daemon} is shutting down, and cannot resume")

    @asynccontextmanager
    async def task(self) -> AsyncIterator[None]:
        """Admit work that runs in a task of the daemon's own, and may hold blocks.

        A drain's timeout cancels that task, and the block raises Unavailable. So a generator may yield here
        only to a caller that never waits.
        """
        scope = asyncio.timeout(None)
        with self._admit(_Admission(lambda: scope.reschedule(0), holds_blocks=True)) as admission:
            try:
                async with scope:
                    PARENT_WORK.set(admission)
                    yield
            except TimeoutError:
                if not scope.expired():
                    raise
                raise Unavailable(f"the {self._daemon} is draining, and its time is up") from None

    @contextmanager
    def stream(self, cut: Callable[[], None]) -> Iterator[None]:
        """Admit a generator that runs in its caller's task, which is not the daemon's to cancel.

        A drain's timeout calls `cut`, and does not wait for the caller to read the error.
        """
        with self._admit(_Admission(cut)):
            yield

    @contextmanager
    def parent(self) -> Iterator[None]:
        """Admit work that only starts streams. A drain lets those in, and cuts and counts only them."""
        with self._admit(_Admission(cut=None)) as admission:
            PARENT_WORK.set(admission)
            yield

    async def drain(self, seconds: float) -> int:
        """Admit no new work, and cut what is still open after `seconds`. Return how much was cut.

        It returns once all work has let go of its blocks, and raises Unavailable if it is called off.
        Cancelling it changes nothing. Drains that overlap are one, with the earliest of their timeouts.
        """
        if self.state == "drained":
            return 0
        loop = asyncio.get_running_loop()
        if not self._drain:
            if self.state != "stalled":
                self.check()
            log.info("draining: %d requests and leases have %g s to end", len(self._open), seconds)
            self._enter("draining", None)
            self._drain = loop.create_future()
            self._cut_count = 0
        drain = self._drain
        deadline = loop.time() + seconds
        if not self._timer or deadline < self._deadline:
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_at(deadline, self.cut_open_work)
            self._deadline = deadline
        self._end_drain_if_idle()
        cut_count = await asyncio.shield(drain)
        if cut_count is None:
            raise Unavailable(f"the drain was called off: the {self._daemon} is {self.state}")
        return cut_count

    async def wait_idle(self) -> None:
        """Wait for a moment at which no work is open."""
        if self._open:
            await self._idle.wait()

    def cut_open_work(self) -> None:
        """Do now what a drain does at its timeout."""
        for admission in list(self._open):
            if admission.cut:
                admission.cut()
                admission.cut = None
                self._cut_count += 1
            if not admission.holds_blocks:
                self._open.discard(admission)
        self._end_drain_if_idle()

    @contextmanager
    def _admit(self, admission: _Admission) -> Iterator[_Admission]:
        self.check()
        self._open.add(admission)
        self._idle.clear()
        try:
            yield admission
        finally:
            self._open.discard(admission)
            self._end_drain_if_idle()

    def _end_drain_if_idle(self) -> None:
        if self._open:
            return
        self._idle.set()
        if self._drain:
            log.info("drained: %d requests and leases were cut", self._cut_count)
            self._enter("drained", self._cut_count)

    def _enter(self, state: State, drain_result: int | None) -> None:
        if self._drain:
            self._drain.set_result(drain_result)
            self._drain = None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._state = state
        self._on_change()
