"""A reader's mapping of one owner's pools, and the reads through it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from pdmesh.data.ipc import sharing
from pdmesh.data.ipc.copies import PageCopier, blocks_within
from pdmesh.data.ipc.sharing import SharedAllocation
from pdmesh.data.memory import Region
from pdmesh.data.plan import Geometry, Pages
from pdmesh.data.staging.copier import Copier
from pdmesh.data.transport import Breakage, Link, Read
from pdmesh.errors import ProtocolError
from pdmesh.tasks import uninterruptible


class MappedPools:
    """Another process's pools, as this one's GPU addresses them. Only the copy thread may use it.

    That thread waits for each job's kernels, so none is running when a later job unmaps the memory.
    A kernel that strays from mapped memory ruins the whole process's CUDA context, so every block number is
    checked before it is used.
    """

    def __init__(self, ours: Sequence[Region]) -> None:
        self.geometries: list[Geometry] = []
        self._device = ours[0].device
        self._ours = [range(region.address, region.address + region.length) for region in ours]
        self._blocks: list[int] = []  # of each group
        self._storages: list[torch.UntypedStorage] = []
        self._copiers: dict[tuple[int, range, Geometry, range], PageCopier] = {}

    def map(self, allocations: Sequence[SharedAllocation], geometries: Sequence[Geometry]) -> None:
        theirs = [range(each.address, each.address + each.nbytes) for each in allocations]
        self._blocks = [blocks_within(geometry, theirs) for geometry in geometries]
        if not all(self._blocks):
            raise ProtocolError("the peer's ipc handshake has pages outside the memory that it shares")
        for each in allocations:
            self._storages.append(sharing.map_allocation(each, self._device))
        starts = [storage.data_ptr() for storage in self._storages]

        def here(base: int) -> int:
            return next(
                at + base - each.start for each, at in zip(theirs, starts, strict=True) if base in each
            )

        for geometry in geometries:
            bases = tuple(tuple(map(here, halves)) for halves in geometry.bases)
            self.geometries.append(dataclasses.replace(geometry, bases=bases))

    def copy(self, group: int, source: Pages, into: Pages) -> None:
        """Queue a copy from one of `geometries`."""
        if source.blocks.min() < 0 or source.blocks.max() >= self._blocks[group]:
            raise ProtocolError("the owner has no such blocks")
        key = (group, source.heads, into.geometry, into.heads)
        if key not in self._copiers:
            blocks = self._blocks[group], blocks_within(into.geometry, self._ours)
            self._copiers[key] = PageCopier(source, into, blocks, self._device)
        self._copiers[key].copy(source, into)

    def unmap(self) -> None:
        """While it is mapped, the memory of an owner that has died is not given back to its GPU."""
        self._copiers.clear()
        self._storages.clear()


class IpcLink(Link):
    """A link whose reads are kernels on the reader's GPU. The owner does nothing for them.

    All the links of a transport share one thread and stream, so their scratch memory is that of one batch.
    A queued kernel cannot be cut off, and waits for no peer.
    """

    slice_bytes = 64 << 20  # so that the wait for each slice is a small part of its time over NVLink
    window = 2

    def __init__(self, copier: Copier, pools: MappedPools) -> None:
        self._copier = copier
        self._pools = pools
        self._closed: asyncio.Future[None] | None = None

    async def read(self, read: Read) -> None:
        self._raise_if_broken()
        source = read.source(self._pools.geometries)

        def copy() -> None:
            self._raise_if_broken()
            self._pools.copy(read.group, source, read.into)

        try:
            work = self._copier.submit(copy)
            ended = asyncio.wrap_future(work)
            try:
                await asyncio.wait([ended])
            except asyncio.CancelledError:
                if not work.cancel():
                    await uninterruptible(asyncio.gather(ended, return_exceptions=True))
                raise
            ended.result()
        except RuntimeError as error:  # the GPU has failed, or has no room for a batch
            self._break(Breakage("error", f"the copy failed: {sharing.first_line(error)}"))
            self._raise_if_broken()

    def abort(self) -> None:
        self._break(Breakage("closed", "the link was closed"))

    def _break(self, breakage: Breakage) -> None:
        if not self.breakage:
            self.breakage = breakage
            if self.on_break:
                asyncio.get_running_loop().call_soon(self.on_break)

    async def close(self) -> None:
        self.abort()
        self._closed = self._closed or asyncio.wrap_future(self._copier.submit(self._pools.unmap))
        with contextlib.suppress(RuntimeError):  # a failed GPU has been reported by the reads
            await uninterruptible(self._closed)
