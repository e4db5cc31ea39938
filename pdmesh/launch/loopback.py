"""A whole mesh in this process, over real sockets."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from pdmesh.config.schema import pair_counts
from pdmesh.config.sources import ConfigLike, as_config, override
from pdmesh.errors import Timeout
from pdmesh.launch.embed import Node, Router
from pdmesh.launch.resources import node_configs, take_memory, with_router
from pdmesh.launch.secret import with_secrets_loaded
from pdmesh.launch.servers.settings import require_built_in

JOIN_SECONDS = 30.0


@asynccontextmanager
async def loopback(
    model: str | os.PathLike[str] | None = None,
    *,
    prefill: int | None = None,
    decode: int | None = None,
    both: int = 0,
    engine: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    transport: str | None = None,
    config: ConfigLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> AsyncIterator[Router]:
    """Start so many nodes of each role and a router, all on free ports, and yield the router.

    `prefill` and `decode` default to 1, or to 0 with `both`.
    The named arguments beat `settings`, such as {"cache.blocks": 8}, which beat `config`.
    """
    named = {
        "model.name": model,
        "model.engine": engine,
        "model.dtype": dtype,
        "model.device": device,
        "transfer.transport": transport,
    }
    shared = override(as_config(config), {"node.port": 0, "node.control_port": None})
    shared = override(shared, settings or {})
    shared = override(shared, {key: value for key, value in named.items() if value is not None})
    require_built_in(shared, "loopback", "start a Router, and a Node with model.upstream for each server")
    shared = with_secrets_loaded(shared)
    prefill, decode = pair_counts(prefill, decode, both)
    nodes = node_configs(shared, prefill=prefill, decode=decode, both=both)
    async with Router(shared, nodes=len(nodes)) as router, AsyncExitStack() as stack:
        for index, node in enumerate(nodes):
            node = await asyncio.to_thread(take_memory, node, index, len(nodes))
            await stack.enter_async_context(Node(with_router(node, router)))
        try:
            await asyncio.wait_for(router.joined(), JOIN_SECONDS)
        except TimeoutError:
            raise Timeout(f"the nodes did not reach their router at {router.address}") from None
        yield router
