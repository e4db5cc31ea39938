"""The moment at which a lease's blocks are free, for any thread or event loop to wait for."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from pdmesh.connector.future import on_loop
from pdmesh.connector.owner.lease_table import Outcome


class Ending:
    """A lease's outcome, once it is set. Unlike a Future, it costs nothing until someone waits.

    A waiter joins before it looks at `outcome`, and `set` stores that before it wakes any. None is missed.
    """

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._waiters: set[Callable[[], None]] = set()

    def set(self, outcome: Outcome) -> None:
        self.outcome = outcome
        for wake in self._waiters.copy():
            wake()

    async def wait(self) -> Outcome:
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            if not on_loop(loop):
                with contextlib.suppress(RuntimeError):  # the waiter's loop is closed
                    loop.call_soon_threadsafe(wake)
            elif not woken.done():
                woken.set_result(None)

        self._waiters.add(wake)
        try:
            while not self.outcome:
                await woken
        finally:
            self._waiters.discard(wake)
        return self.outcome

    def wait_sync(self, timeout: float | None) -> Outcome | None:
        """Returns None if the time runs out."""
        woken = threading.Event()
        self._waiters.add(woken.set)
        try:
            if not self.outcome:
                woken.wait(timeout)
        finally:
            self._waiters.discard(woken.set)
        return self.outcome
