"""Staging for pieces too small to read one by one. The owner gathers them, and the reader scatters them."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pdmesh.data.memory import Region
from pdmesh.data.plan import Geometry
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.receive import SLOTS, ReceiveStaging
from pdmesh.data.staging.send import SendStaging, staging_blocks
from pdmesh.data.transport import Transport
from pdmesh.errors import ConfigError, Unavailable
from pdmesh.threads import in_thread

Opener = Callable[[list[Geometry], Sequence[Region]], Awaitable[Transport[Any, Any]]]


class GatherPath(NamedTuple):
    """The staging at this end, and a second instance of the transport, which serves nothing else."""

    transport: Transport[Any, Any]
    send: Mapping[str, SendStaging]  # by group
    copier: Copier  # for `send`
    receive: ReceiveStaging


class Gathering:
    """A connector's GatherPath, which has no memory and no thread until a load first needs it.

    It is apart from a GPU pool's staging, so that a load that could be read directly never takes room from
    one that could not.
    """

    def __init__(self, pools: Mapping[str, KVPool], mib: float) -> None:
        self.path: GatherPath | None = None
        self._pools = pools
        self._nbytes = int(mib * 2**20)
        self._opening = asyncio.Lock()
        self._workers: list[Copier | ReceiveStaging] = []

    async def open(self, open_transport: Opener) -> GatherPath:
        """Return the path, which the first call makes, or raise Unavailable."""
        if not self._nbytes:
            raise Unavailable("it is set to gather_mib=0")
        async with self._opening:
            if not self.path:
                try:
                    self.path = await self._make_path(open_transport)
                except ConfigError as error:
                    raise Unavailable(f"it has no memory to gather in: {error.message}") from None
                finally:
                    if not self.path:
                        await self.close()
            return self.path

    async def _make_path(self, open_transport: Opener) -> GatherPath:
        memories = [memory_of(pool) for pool in self._pools.values()]
        layouts = [pool.layout for pool in self._pools.values()]
        page_bytes = max(layout.page_bytes for layout in layouts)
        slot_bytes = max(self._nbytes // 4 // SLOTS, page_bytes)
        slot_bytes += -slot_bytes % 8  # so that each is aligned for any group's copies
        pool_blocks = [pool.blocks for pool in self._pools.values()]
        capacities = staging_blocks(layouts, pool_blocks, self._nbytes - SLOTS * slot_bytes)
        copier = Copier(memories[0].device)
        self._workers.append(copier)
        copier.start()
        send = [SendStaging(*group, copier) for group in zip(memories, layouts, capacities, strict=True)]
        sending = await in_thread(lambda: [staging.allocate() for staging in send])

        def allocate_slots() -> ReceiveStaging:
            self._workers.append(receive := ReceiveStaging(memories, slot_bytes))
            return receive

        receive = await in_thread(allocate_slots)
        transport = await open_transport(
            [_numbered_by_head(memory.geometry) for memory in sending],
            [*(region for memory in sending for region in memory.regions), receive.region],
        )
        return GatherPath(transport, dict(zip(self._pools, send, strict=True)), copier, receive)

    async def close(self) -> None:
        if self.path:
            await self.path.transport.close()
        while self._workers:
            await in_thread(self._workers.pop().close)


def _numbered_by_head(dense: Geometry) -> Geometry:
    """The same memory, with a block beginning at every head. So a read can name pages of fewer heads."""
    head_bytes = dense.block_stride // dense.shape[0]
    v = dense.v and dataclasses.replace(dense.v, block_stride=head_bytes)
    return dataclasses.replace(dense, block_stride=head_bytes, v=v)
