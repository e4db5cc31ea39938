"""The reader's staging: a read lands in a host slot, and the copy engine takes it to the pool."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import numpy as np
import torch

from pdmesh.data.memory import HOST, Memory, Region, allocate, allocate_host
from pdmesh.data.plan import Geometry, HalfGeometry, Pages
from pdmesh.data.staging.copier import Copier
from pdmesh.data.transport import SMALL_BYTES, Link, Read, ThreadedLink
from pdmesh.errors import TransferError
from pdmesh.tasks import uninterruptible

SLOTS = 16  # at least


def slot_count(streams: int) -> int:
    """One link's large reads get a quarter of the slots, which must keep all its streams busy."""
    return max(SLOTS, 4 * streams)


class ReceiveStaging:
    """Host slots that all links and groups share. Each holds one read on its way to a pool.

    A stalled read keeps its slot. So once half are taken, each link gets one at a time; and when all are, it
    uses a spare of its own.
    """

    def __init__(self, pools: Sequence[Memory], slot_bytes: int, slots: int = SLOTS) -> None:
        self._slots = slots
        self.slot_bytes = slot_bytes
        self._pools = {id(pool.geometry): pool for pool in pools}  # a read names its pool by that object
        memory = allocate_host(slots * slot_bytes, pools[0].device)
        self.region = Region(memory.data_ptr(), memory.numel(), HOST)
        self._free: asyncio.LifoQueue[torch.Tensor] = asyncio.LifoQueue()  # the last one used is still cached
        for slot in memory.split(slot_bytes):  # type: ignore[no-untyped-call]
            self._free.put_nowait(slot)
        self._copier = Copier(pools[0].device)
        self._copier.start()

    def staged_read(self, link: Link) -> Callable[[Read], Awaitable[None]]:
        """`link.read`, through the slots. Its small reads do not queue behind its large ones."""
        small = asyncio.Semaphore(self._slots // 8)
        large = asyncio.Semaphore(self._slots // 4)
        one_at_a_time = asyncio.Lock()
        spare = functools.cache(lambda: allocate(self.slot_bytes, HOST))
        any_memory = isinstance(
            link, ThreadedLink
        )  # a system call can write anywhere; a NIC, only in `region`

        @contextlib.asynccontextmanager
        async def take_slot() -> AsyncIterator[torch.Tensor]:
            scarce = self._free.qsize() <= self._slots // 2
            async with one_at_a_time if scarce else contextlib.nullcontext():
                if self._free.empty() and any_memory:
                    yield spare()
                    return
                slot = await self._free.get()
                try:
                    yield slot
                finally:
                    self._free.put_nowait(slot)

        async def read(read: Read) -> None:
            async with small if read.into.nbytes <= SMALL_BYTES else large, take_slot() as slot:
                await self._receive(read, link, slot)

        return read

    async def _receive(self, read: Read, link: Link, slot: torch.Tensor) -> None:
        geometry, layers, blocks, heads = read.into
        pool = self._pools[id(geometry)]
        pages = slot[: read.into.nbytes].view(len(layers), len(blocks), len(heads), *geometry.head_shape)
        await link.read(read._replace(into=_as_pages(pages, geometry)))
        try:
            copy = self._copier.submit(lambda: pool.scatter(layers, blocks, heads, pages))
            await uninterruptible(asyncio.wrap_future(copy))
        except RuntimeError as error:
            raise TransferError(f"the copy from the staging pool failed: {error}") from error

    def close(self) -> None:
        self._copier.close()


def _as_pages(pages: torch.Tensor, like: Geometry) -> Pages:
    """All of a dense [layer, block, head, *like.head_shape] tensor."""
    layers, blocks, heads = pages.shape[:3]
    layer_stride, block_stride, head_stride = pages.stride()[:3]
    _, halves, rows, row_bytes = like.shape
    starts = range(pages.data_ptr(), pages.data_ptr() + pages.numel(), layer_stride)
    bases = tuple(tuple(start + half * rows * row_bytes for half in range(halves)) for start in starts)
    v = like.v and HalfGeometry(like.v.row_bytes, block_stride, head_stride, like.v.row_bytes)
    geometry = Geometry(bases, (heads, halves, rows, row_bytes), block_stride, head_stride, row_bytes, v)
    return Pages(geometry, range(layers), np.arange(blocks), range(heads))
