"""A mesh on this machine: the router in this process, and each node in a process of its own."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from functools import partial

import msgspec

from pdmesh.config import Config
from pdmesh.errors import Error, Unavailable
from pdmesh.launch.child import Order
from pdmesh.launch.embed import Router
from pdmesh.launch.resources import joining, node_configs
from pdmesh.launch.secret import pinned
from pdmesh.launch.supervisor import ChildReport, Head, Progress, supervised
from pdmesh.tasks import uninterruptible

STOP_SECONDS = 5.0


@contextlib.asynccontextmanager
async def local_mesh(
    config: Config, *, prefill: int, decode: int, both: int, progress: Progress
) -> AsyncIterator[Router]:
    """Yield the router once every node has joined it. From then on, a node that ends is started again."""
    config = pinned(config)
    nodes = node_configs(config, prefill=prefill, decode=decode, both=both)
    async with Head(config, len(nodes), progress) as router:
        orders = [Order(joining(node, router), index, len(nodes)) for index, node in enumerate(nodes)]
        async with supervised(router, [partial(_run, order, router) for order in orders]):
            yield router


async def _run(order: Order, head: Head) -> Error:
    name, error = str(order.config.node.id), None
    try:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "pdmesh.launch.child", name),  # the name is only for `ps`
            stdin=PIPE,
            stdout=PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for this process, which then stops the others in order
        )
    except OSError as cause:
        return Unavailable(f"{name} cannot start: {cause}")
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(msgspec.json.encode(order) + b"\n")
        async for line in process.stdout:
            try:
                error = head.hear(name, msgspec.json.decode(line, type=ChildReport)) or error
            except ValueError:  # printed by an import, before the child had the pipe to itself
                head.progress(name, line.decode(errors="replace").rstrip())
        status = await process.wait()
    finally:
        await uninterruptible(_stop(process))
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return error or Unavailable(f"{name} {how}")


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), STOP_SECONDS)
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
