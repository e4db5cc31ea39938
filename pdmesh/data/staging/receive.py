"""The reader's staging: a read lands in host slots, and the copy engine takes it to the pool."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pdmesh.data.memory import HOST, Memory, Region, allocate, allocate_host
from pdmesh.data.plan import Geometry, HalfGeometry, Pages
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.free_runs import FreeRuns
from pdmesh.data.transport import SLICE_BYTES, SMALL_BYTES, Link, Read, ThreadedLink
from pdmesh.errors import TransferError
from pdmesh.tasks import uninterruptible

SLOTS = 16  # at least


def slot_count(streams: int) -> int:
    """One link's large reads get half of the slots, and each of its streams has two such reads."""
    return max(SLOTS, 4 * streams)


class _Buffer(NamedTuple):
    """Room for one read: `nbytes` of `memory`, from `offset` on."""

    memory: torch.Tensor
    offset: int
    nbytes: int


class ReceiveStaging:
    """Host slots that all links and groups share. They hold reads on their way to a pool.

    Half of the slots are shared out among the reads in runs, so that a busy interpreter has few reads to
    attend to. A stalled read keeps its slots. So once that half is taken, each link gets one slot at a time;
    and when all are, it uses a spare of its own. A read that gets less than it needs goes in parts.
    """

    def __init__(self, pools: Sequence[Memory], slot_bytes: int, slots: int = SLOTS) -> None:
        self.slot_bytes = slot_bytes
        self._pools = {id(pool.geometry): pool for pool in pools}  # a read names its pool by that object
        self._memory = allocate_host(slots * slot_bytes, pools[0].device)
        self.region = Region(self._memory.data_ptr(), self._memory.numel(), HOST)
        self._free = FreeRuns(range(slots))
        self._freed = asyncio.Event()
        self._shared = slots // 2
        self._taken = 0  # slots
        self._reads = 0  # that have slots, or wait for one
        self._copier = Copier(pools[0].device)
        self._copier.start()

    def slice_bytes(self, link: Link) -> int:
        """The largest read that goes in one part, while this link is the only one."""
        return max(1, self._shared // link.window) * self.slot_bytes

    def staged_read(self, link: Link) -> Callable[[Read], Awaitable[None]]:
        """`link.read`, through the slots. Its small reads do not queue behind its large ones."""
        small = asyncio.Semaphore(max(2, link.window // 2)), asyncio.Lock()
        medium = asyncio.Semaphore(link.window), asyncio.Lock()
        large = asyncio.Semaphore(link.window), medium[1]
        any_memory = isinstance(link, ThreadedLink)  # a NIC can write only in `region`
        spare = functools.cache(lambda _: _Buffer(allocate(self.slot_bytes, HOST), 0, self.slot_bytes))

        @contextlib.asynccontextmanager
        async def take_buffer(nbytes: int, one_at_a_time: asyncio.Lock) -> AsyncIterator[_Buffer]:
            if slots := self._share(nbytes):
                with self._take(slots) as buffer:
                    yield buffer
                return
            async with one_at_a_time:
                if any_memory and not self._free.longest:
                    yield spare(one_at_a_time)
                    return
                while not self._free.longest:
                    self._freed.clear()
                    await self._freed.wait()
                with self._take(1) as buffer:
                    yield buffer

        async def read(read: Read) -> None:
            size = read.into.nbytes
            admission, one_at_a_time = (
                small if size <= SMALL_BYTES else medium if size <= SLICE_BYTES else large
            )
            parts = [read]  # the next is the last
            async with admission:
                self._reads += 1
                try:
                    while parts:
                        async with take_buffer(parts[-1].into.nbytes, one_at_a_time) as buffer:
                            while parts[-1].into.nbytes > buffer.nbytes:
                                parts += reversed(_split(parts.pop(), buffer.nbytes))
                            await self._receive(parts.pop(), link, buffer)
                finally:
                    self._reads -= 1

        return read

    def _share(self, nbytes: int) -> int:
        """How many of the shared slots a read of `nbytes` may take now."""
        wanted, fair = math.ceil(nbytes / self.slot_bytes), max(1, self._shared // self._reads)
        return max(0, min(wanted, fair, self._shared - self._taken, self._free.longest))

    @contextlib.contextmanager
    def _take(self, slots: int) -> Iterator[_Buffer]:
        run = self._free.take(slots)
        self._taken += slots
        try:
            yield _Buffer(self._memory, run.start * self.slot_bytes, slots * self.slot_bytes)
        finally:
            self._free.give_back(run)
            self._taken -= slots
            self._freed.set()

    async def _receive(self, read: Read, link: Link, buffer: _Buffer) -> None:
        geometry, layers, blocks, heads = read.into
        memory, offset, _ = buffer
        await link.read(read._replace(into=_dense(read.into, memory.data_ptr() + offset)))

        def scatter() -> None:  # even a view releases the GIL, so the event loop makes none
            shape = (len(layers), len(blocks), len(heads), *geometry.head_shape)
            pages = memory[offset : offset + read.into.nbytes].view(shape)
            self._pools[id(geometry)].scatter(layers, blocks, heads, pages)

        try:
            await uninterruptible(asyncio.wrap_future(self._copier.submit(scatter)))
        except RuntimeError as error:
            raise TransferError(f"the copy from the staging pool failed: {error}") from error

    def close(self) -> None:
        self._copier.close()


def _split(read: Read, nbytes: int) -> list[Read]:
    """Two parts of a read: the layers that fit in `nbytes` (at least one), or the blocks of its only one."""
    into = read.into
    if len(read.layers) > 1:
        cut = max(1, nbytes * len(read.layers) // into.nbytes)
        return [
            read._replace(layers=read.layers[part], into=into._replace(layers=into.layers[part]))
            for part in (slice(cut), slice(cut, None))
        ]
    cut = nbytes * len(into.blocks) // into.nbytes
    assert cut, "a slot holds at least a page"
    return [
        read._replace(
            positions=read.positions[part],
            blocks=read.blocks[part],
            into=into._replace(blocks=into.blocks[part]),
        )
        for part in (slice(cut), slice(cut, None))
    ]


def _dense(pages: Pages, address: int) -> Pages:
    """The same pages in a dense [layer, block, head, *head_shape] buffer at `address`."""
    like, layers, blocks, heads = pages.geometry, len(pages.layers), len(pages.blocks), len(pages.heads)
    head_stride = math.prod(like.head_shape)
    block_stride = heads * head_stride
    _, halves, rows, row_bytes = like.shape
    starts = range(address, address + pages.nbytes, blocks * block_stride)
    bases = tuple(tuple(start + half * rows * row_bytes for half in range(halves)) for start in starts)
    v = like.v and HalfGeometry(like.v.row_bytes, block_stride, head_stride, like.v.row_bytes)
    geometry = Geometry(bases, (heads, halves, rows, row_bytes), block_stride, head_stride, row_bytes, v)
    return Pages(geometry, range(layers), np.arange(blocks), range(heads))
