"""The owner's staging: offered blocks are copied to a ring of host blocks, which is what peers read.

A ring is as long as its lease when there is room. Otherwise it is shorter, and a slot is written again only
once every reader has consumed the block in it. So a lease of any size fits, and a slow reader holds back
only its own copies. Everything here runs on the copy engine's thread.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from pdmesh.data.memory import Memory, allocate_host, page_shape
from pdmesh.data.plan import Blocks
from pdmesh.data.staging.copier import Copier
from pdmesh.errors import Error, LeaseLost
from pdmesh.layout import KVLayout


@dataclass(eq=False)
class StagedLease:
    """One lease's state in the staging pool. Position p of its blocks goes to `ring[p % len(ring)]`."""

    blocks: Blocks
    readers: int  # how many are expected
    copied: list[int]  # by layer: how many blocks have been copied to the ring
    written: list[int]  # by layer: how many blocks the engine has marked ready
    on_copied: Callable[[range, list[int]], None]
    on_error: Callable[[Error], None]
    ring: range = range(0)  # its staging blocks; empty while it waits for room
    consumed: dict[tuple[str, str], float] = field(default_factory=dict)  # by (reader, load)
    floor: int = 0  # positions below this may be gone from the ring

    @property
    def has_reader(self) -> bool:
        """Whether a reader has come for it."""
        return any(position < len(self.blocks) for position in self.consumed.values())


class SendStaging:
    """A host pool with the real pool's layout, shared out among the open leases as one ring each."""

    def __init__(self, pool: Memory, layout: KVLayout, nbytes: int, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        self._capacity = min(pool.blocks, max(1, nbytes // layout.block_bytes))
        memory = allocate_host(self._capacity * layout.block_bytes, pool.device)
        self._pages = memory.view(layout.layers, self._capacity, *page_shape(layout))
        self.memory = Memory([[layer] for layer in self._pages])
        self.leases: dict[StagedLease, None] = {}  # in order of arrival, which is the order that rings go in

    def add(self, lease: StagedLease) -> None:
        if len(lease.blocks):
            self.leases[lease] = None
            self.advance(lease)

    def remove(self, lease: StagedLease) -> None:
        """Free a lease's ring, and give the room to waiting leases, those with a reader first."""
        self.leases.pop(lease, None)
        waiting = [other for other in self.leases if not other.ring]
        for other in sorted(waiting, key=lambda other: not other.has_reader):
            self.advance(other)
            if not other.ring:
                break

    def consume(self, lease: StagedLease, reader: str, load: str, position: float) -> None:
        """Record that a load needs nothing below `position`. Raises LeaseLost if what it needs is gone."""
        position = max(position, lease.consumed.get((reader, load), 0))
        if position < lease.floor:
            raise LeaseLost("those blocks have already left the staging pool")
        lease.consumed[reader, load] = position
        self.advance(lease)

    def advance(self, lease: StagedLease) -> None:
        """Copy what is written and has a slot, announcing each layer once its copy has ended."""
        if lease not in self.leases:
            return
        lease.ring = lease.ring or self._find_ring(len(lease.blocks))
        if not lease.ring and lease.has_reader and self._evict_unread():
            lease.ring = self._find_ring(len(lease.blocks))
        if not lease.ring:
            return
        all_readers_known = len({reader for reader, _ in lease.consumed}) >= lease.readers
        if all_readers_known and len(lease.ring) < len(lease.blocks):
            lease.floor = int(min(len(lease.blocks), *lease.consumed.values()))
        try:
            for layer, written in enumerate(lease.written):
                stop = min(written, lease.floor + len(lease.ring))
                if stop > lease.copied[layer]:
                    self._copy(lease, layer, max(lease.copied[layer], lease.floor), stop)
                    lease.copied[layer] = stop
                    lease.on_copied(lease.ring, list(lease.copied))
        except RuntimeError as error:
            lease.written = list(lease.copied)
            lease.on_error(LeaseLost(f"the copy to the staging pool failed: {error}"))

    def _copy(self, lease: StagedLease, layer: int, start: int, stop: int) -> None:
        heads = range(self._pages.shape[2])
        while start < stop:  # twice, if it wraps around
            slots = lease.ring[start % len(lease.ring) :][: stop - start]
            out = self._pages[layer : layer + 1, slots.start : slots.stop]
            self._pool.gather(range(layer, layer + 1), lease.blocks[start : start + len(slots)], heads, out)
            start += len(slots)
        self._copier.synchronize()

    def _evict_unread(self) -> bool:
        """Take the ring of a lease that nobody reads yet. Its blocks are held, so they can be recopied."""
        unread = next((lease for lease in reversed(self.leases) if lease.ring and not lease.has_reader), None)
        if unread:
            unread.ring, unread.copied = range(0), [0] * len(unread.copied)
            unread.on_copied(unread.ring, list(unread.copied))
        return unread is not None

    def _find_ring(self, wanted: int) -> range:
        """The first gap that fits; failing that, half of the largest, so that later leases find room too."""
        rings = sorted((lease.ring for lease in self.leases if lease.ring), key=lambda ring: ring.start)
        edges = [range(0), *rings, range(self._capacity, self._capacity)]
        gaps = [range(before.stop, after.start) for before, after in itertools.pairwise(edges)]
        largest = max(gaps, key=len)
        return next(
            (gap[:wanted] for gap in gaps if len(gap) >= wanted), largest[: math.ceil(len(largest) / 2)]
        )
