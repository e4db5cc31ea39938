"""A mesh on this machine: the router in this process, and each node in a process of its own."""

import asyncio
import contextlib
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable

import msgspec

from pdmesh.config import Config
from pdmesh.errors import Error, Unavailable, error_class
from pdmesh.launch.child import Order, Report
from pdmesh.launch.embed import Router
from pdmesh.launch.share import joining, node_configs
from pdmesh.tasks import Tasks, to_the_end

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0


@contextlib.asynccontextmanager
async def local_mesh(
    config: Config,
    *,
    prefill: int,
    decode: int,
    both: int,
    progress: Callable[[str, str], None],
    log_level: str,
) -> AsyncIterator[Router]:
    """Yield the router once every node has joined it. `progress` gets a node's id and a line to show."""
    nodes = node_configs(config, prefill=prefill, decode=decode, both=both)
    async with Router(config, nodes=len(nodes)) as router:
        children = _Children(progress)
        try:
            for index, node in enumerate(nodes):
                await to_the_end(children.start(Order(joining(node, router), index, len(nodes), log_level)))
            await children.wait_for(router)
            yield router
        finally:
            await to_the_end(children.stop())


class _Children:
    def __init__(self, progress: Callable[[str, str], None]) -> None:
        self._progress = progress
        self._processes: list[Process] = []
        self._tasks = Tasks()
        self._start: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()

    async def start(self, order: Order) -> None:
        name = str(order.config.node.id)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "pdmesh.launch.child", name),  # the name is only for `ps`
            stdin=PIPE,
            stdout=PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for this process, which then stops the others in order
        )
        assert process.stdin
        self._processes.append(process)
        process.stdin.write(msgspec.json.encode(order) + b"\n")
        self._tasks.spawn(self._watch(name, process))

    async def wait_for(self, router: Router) -> None:
        """Return when all have joined, or raise the error of the first that fails."""

        async def joined() -> None:
            await router.joined()
            if not self._start.done():
                self._start.set_result(None)

        self._tasks.spawn(joined())
        if error := await self._start:
            raise error

    async def stop(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*map(_stop, self._processes))

    async def _watch(self, name: str, process: Process) -> None:
        assert process.stdout
        error = None
        async for line in process.stdout:
            report = msgspec.json.decode(line, type=Report)
            if report.code:
                error = error_class(report.code)(f"{name} cannot start: {report.text}")
            else:
                self._progress(name, report.text)
        status = await process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        error = error or Unavailable(f"{name} {how}")
        if self._start.done():
            log.error("%s", error)
        else:
            self._start.set_result(error)


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), STOP_SECONDS)
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
