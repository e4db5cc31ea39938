"""Device to host: offered blocks are copied to a ring of staging blocks, which is what peers read.

A ring is as long as its lease when there is room. Otherwise it is shorter, and a slot is written again only
once every reader has consumed the block in it. So a lease of any size fits, and a slow reader holds back
only its own copies. Everything here runs on the copy engine's thread.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from pdmesh.data.memory import Memory, allocate, page_shape
from pdmesh.data.plan import Blocks
from pdmesh.data.staging.copier import Copier
from pdmesh.errors import Error, LeaseLost
from pdmesh.layout import KVLayout


@dataclass(eq=False)
class StagedLease:
    """One lease's way through the staging pool. Position p of its blocks goes to `ring[p % len(ring)]`."""

    blocks: Blocks
    readers: int
    copied: list[int]  # by layer, as is `written`
    written: list[int]
    on_copied: Callable[[range, list[int]], None]
    on_error: Callable[[Error], None]
    ring: range = range(0)
    consumed: dict[tuple[str, str], float] = field(default_factory=dict)  # by (reader, load)
    floor: int = 0  # positions below this may be gone from the ring

    @property
    def wanted(self) -> bool:
        """Whether a reader has come for it."""
        return any(position < len(self.blocks) for position in self.consumed.values())


class SendStaging:
    def __init__(self, pool: Memory, layout: KVLayout, nbytes: int, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        self._capacity = min(pool.blocks, max(1, nbytes // layout.block_bytes))
        host = torch.device("cpu")
        memory = allocate(self._capacity * layout.block_bytes, host, pinned=pool.device.type == "cuda")
        self._pages = memory.view(layout.layers, self._capacity, *page_shape(layout))
        self.memory = Memory([[layer] for layer in self._pages])
        self.parcels: dict[StagedLease, None] = {}  # in order of arrival, which is the order that rings go in

    def add(self, parcel: StagedLease) -> None:
        if len(parcel.blocks):
            self.parcels[parcel] = None
            self.advance(parcel)

    def remove(self, parcel: StagedLease) -> None:
        self.parcels.pop(parcel, None)
        waiting = [other for other in self.parcels if not other.ring]
        for other in sorted(waiting, key=lambda other: not other.wanted):
            self.advance(other)
            if not other.ring:
                break

    def consume(self, parcel: StagedLease, reader: str, load: str, position: float) -> None:
        """That load needs nothing below `position`. Raises LeaseLost if something that it needs is gone."""
        position = max(position, parcel.consumed.get((reader, load), 0))
        if position < parcel.floor:
            raise LeaseLost("those blocks have already left the staging pool")
        parcel.consumed[reader, load] = position
        self.advance(parcel)

    def advance(self, parcel: StagedLease) -> None:
        """Copy what is written and has a slot, announcing each layer once its copy has ended."""
        if parcel not in self.parcels:
            return
        parcel.ring = parcel.ring or self._find_ring(len(parcel.blocks))
        if not parcel.ring and parcel.wanted and self._evict():
            parcel.ring = self._find_ring(len(parcel.blocks))
        if not parcel.ring:
            return
        everyone_came = len({reader for reader, _ in parcel.consumed}) >= parcel.readers
        if everyone_came and len(parcel.ring) < len(parcel.blocks):
            parcel.floor = int(min(len(parcel.blocks), *parcel.consumed.values()))
        try:
            for layer, written in enumerate(parcel.written):
                stop = min(written, parcel.floor + len(parcel.ring))
                if stop > parcel.copied[layer]:
                    self._copy(parcel, layer, max(parcel.copied[layer], parcel.floor), stop)
                    parcel.copied[layer] = stop
                    parcel.on_copied(parcel.ring, list(parcel.copied))
        except RuntimeError as error:
            parcel.written = list(parcel.copied)
            parcel.on_error(LeaseLost(f"the copy to the staging pool failed: {error}"))

    def _copy(self, parcel: StagedLease, layer: int, start: int, stop: int) -> None:
        heads = range(self._pages.shape[2])
        while start < stop:  # twice, if it wraps around
            slots = parcel.ring[start % len(parcel.ring) :][: stop - start]
            out = self._pages[layer : layer + 1, slots.start : slots.stop]
            self._pool.gather(range(layer, layer + 1), parcel.blocks[start : start + len(slots)], heads, out)
            start += len(slots)
        self._copier.settle()

    def _evict(self) -> bool:
        """Take the ring of a lease that nobody reads yet. Its blocks are held, so they can be recopied."""
        unread = next(
            (parcel for parcel in reversed(self.parcels) if parcel.ring and not parcel.wanted), None
        )
        if unread:
            unread.ring, unread.copied = range(0), [0] * len(unread.copied)
            unread.on_copied(unread.ring, list(unread.copied))
        return unread is not None

    def _find_ring(self, wanted: int) -> range:
        """The first gap that fits; failing that, half of the largest, so that later leases find room too."""
        rings = sorted((parcel.ring for parcel in self.parcels if parcel.ring), key=lambda ring: ring.start)
        edges = [range(0), *rings, range(self._capacity, self._capacity)]
        gaps = [range(before.stop, after.start) for before, after in itertools.pairwise(edges)]
        largest = max(gaps, key=len)
        return next(
            (gap[:wanted] for gap in gaps if len(gap) >= wanted), largest[: math.ceil(len(largest) / 2)]
        )
