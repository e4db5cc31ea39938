"""Ways to do one request's long work without holding up the event loop, which all requests share.

Python code takes turns on the loop, with a `Pacer`, or runs on a thread. A thread does not help with one long
call into C that keeps the GIL, so such a call is given a slice of its input at a time.
"""

import asyncio
import os
import time
from bisect import bisect_left
from collections.abc import Callable
from typing import TypeVar

from pdmesh.errors import Unavailable

T = TypeVar("T")

TURN_SECONDS = 0.002
INLINE_TOKENS = 4096  # hashing so many takes about as long as a hop to a thread
LANE_BYTES = (16 << 10, 128 << 10, 1 << 20)  # the largest input of each lane but the last


class Pacer:
    """A checkpoint for a task that always has more to do, and so would never let the loop run another."""

    def __init__(self) -> None:
        self._turn_began: float | None = None

    async def pace(self) -> None:
        """Give the loop a turn, if it has had none for TURN_SECONDS."""
        if self._turn_began is None:
            self._turn_began = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end_turn)
        elif time.monotonic() - self._turn_began >= TURN_SECONDS:
            await asyncio.sleep(0)

    def _end_turn(self) -> None:
        self._turn_began = None


class SharedPacer(Pacer):
    """A Pacer for many tasks. They go on in the order they came, so that their turns do not add up."""

    def __init__(self) -> None:
        super().__init__()
        self._queue = asyncio.Lock()

    async def pace(self) -> None:
        async with self._queue:
            await super().pace()


class Lanes:
    """A share of the loop's threads for each size of job, so that a job never waits for a far longer one."""

    def __init__(self) -> None:
        some = min(8, (os.cpu_count() or 1) // 2) or 1
        self._lanes = [asyncio.Semaphore(width) for width in (64, some, some, 1)]

    async def run(self, nbytes: int, work: Callable[[], T]) -> T:
        """Run `work`, whose input has about `nbytes`. Once begun, it keeps its place even if cancelled."""
        lane = self._lanes[bisect_left(LANE_BYTES, nbytes)]
        await lane.acquire()
        try:
            running = _start(work)
        except Unavailable:
            lane.release()
            raise

        def on_done(running: asyncio.Future[T]) -> None:
            lane.release()
            if not running.cancelled():
                running.exception()  # or, if the caller has left, asyncio would log the client's mistake

        running.add_done_callback(on_done)
        return await asyncio.shield(running)


async def off_loop_if_long(tokens: int, work: Callable[[], T]) -> T:
    """Run `work`, which goes through so many tokens: here if they are few, and otherwise on a thread."""
    return work() if tokens <= INLINE_TOKENS else await _start(work)


def _start(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` on the loop's default executor, or raise Unavailable."""
    # The executor queues a job before it fails to start a thread. Emptied, that job keeps no prompt alive.
    box = [work]
    try:
        return asyncio.get_running_loop().run_in_executor(None, lambda: box[0]())
    except RuntimeError as error:
        box.clear()
        raise Unavailable(
            f"the daemon cannot start a thread ({error}): raise its limit of threads (ulimit -u, pids.max)"
        ) from None
