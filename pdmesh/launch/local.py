"""A mesh on this machine: the router in this process, and each node in a process of its own."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Sequence
from functools import partial

import msgspec

from pdmesh.config import Config
from pdmesh.errors import Error, Unavailable
from pdmesh.launch.child import NodeSpec
from pdmesh.launch.embed import Router
from pdmesh.launch.resources import node_configs, with_router
from pdmesh.launch.secret import with_secrets_loaded
from pdmesh.launch.servers.commands import ServerSpec
from pdmesh.launch.servers.flags import EngineFlags, RoleFlags
from pdmesh.launch.servers.gpus import deal_gpus
from pdmesh.launch.servers.running import how_it_ended
from pdmesh.launch.supervisor import ChildReport, Progress, SupervisingRouter, supervised
from pdmesh.tasks import uninterruptible

STOP_SECONDS = 8.0  # longer than a node gives its server


@contextlib.asynccontextmanager
async def local_mesh(
    config: Config,
    *,
    prefill: int,
    decode: int,
    both: int,
    progress: Progress,
    flags: RoleFlags | None = None,
) -> AsyncIterator[Router]:
    """Yield the router once every node has joined it. From then on, a node that ends is started again.

    `flags` are for the nodes' servers, if the engine has any.
    """
    config = with_secrets_loaded(config)
    nodes = node_configs(config, prefill=prefill, decode=decode, both=both)
    servers = await asyncio.to_thread(_servers, config, nodes, flags or {})
    python_path = os.environ.get("PYTHONPATH", "")
    async with SupervisingRouter(config, len(nodes), progress) as router:
        specs = [
            NodeSpec(with_router(node, router), index, len(nodes), servers[index], python_path)
            for index, node in enumerate(nodes)
        ]
        async with supervised(router, [partial(_run, spec, router) for spec in specs]):
            yield router


def _servers(config: Config, nodes: Sequence[Config], flags: RoleFlags) -> Sequence[ServerSpec | None]:
    if not config.model.is_upstream:
        return [None] * len(nodes)
    each = [EngineFlags(flags.get(node.node.role, ())) for node in nodes]
    dealt = deal_gpus(config.model.device, [own.gpus() for own in each])
    return [ServerSpec(own.words, gpus) for own, gpus in zip(each, dealt, strict=True)]


async def _run(spec: NodeSpec, router: SupervisingRouter) -> Error:
    """Run a node's process once, and return the error that ended it."""
    name = str(spec.config.node.id)
    error = None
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
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
        async for line in process.stdout:
            try:
                error = router.handle_report(name, msgspec.json.decode(line, type=ChildReport)) or error
            except ValueError:  # printed by an import, before the child had the pipe to itself
                router.progress(name, line.decode(errors="replace").rstrip())
        status = await process.wait()
    finally:
        await uninterruptible(_stop(process))
    return error or Unavailable(f"{name} {how_it_ended(status)}")


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), STOP_SECONDS)
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
