"""Keeping the nodes of `pdmesh up` running, wherever they run."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import msgspec

from pdmesh.errors import Error, error_class
from pdmesh.launch.embed import Router
from pdmesh.tasks import Tasks, to_the_end

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 0.5, 30.0
STEADY_SECONDS = 60.0  # a node that lived so long starts again from the first pause

Progress = Callable[[str, str], None]  # gets a node's id and a line to show
Life = Callable[[], Awaitable[Error]]  # runs a node once and says why it ended; cancelling it ends the node


class Report(msgspec.Struct):
    """From a node to `up`."""

    text: str
    code: str | None = None  # the class of the error that ends the node; else `text` is progress

    @classmethod
    def of(cls, what: str | Error) -> "Report":
        printable = str(what)[:4096].encode(errors="replace").decode()
        return cls(printable, type(what).__name__ if isinstance(what, Error) else None)

    def error(self, node: str) -> Error:
        return error_class(self.code or "")(f"{node} cannot start: {self.text}")


@contextlib.asynccontextmanager
async def supervised(router: Router, lives: Sequence[Life]) -> AsyncIterator[None]:
    """Enter once all nodes have joined. A node that ends before then is an error; later it is restarted."""
    tasks = Tasks()
    started: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()

    async def join() -> None:
        await router.joined()
        if not started.done():
            started.set_result(None)

    async def keep(life: Life) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            error = await life()
            if not started.done():
                started.set_result(error)
            if started.cancelled() or started.result():
                return
            if time.monotonic() - began > STEADY_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            log.error("%s; restarting it in %g s", error, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_PAUSE_SECONDS)

    try:
        for work in (join(), *map(keep, lives)):
            tasks.spawn(work)
        if error := await started:
            raise error
        yield
    finally:
        await to_the_end(tasks.close())
