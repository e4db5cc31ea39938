"""READs of an owner's lease slots, and the registered buffers that they land in."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pdmesh.data.memory import HOST, Region
from pdmesh.data.rdma.requests import Batch, Segment
from pdmesh.data.slots import ENTRY_BYTES

BUFFERS = 128
# A path's last window at each end is for these reads.
WINDOW = -1


class SlotRead(NamedTuple):
    """One READ, and the buffer that holds its result once it has arrived."""

    batch: Batch
    buffer: memoryview

    def after(self, data: Batch) -> Batch:
        """One batch in which this READ starts only once all of `data` has arrived."""
        segments, length, nbytes, _ = self.batch
        return Batch([*data.segments, *segments], data.length + length, data.nbytes + nbytes, fenced=True)


class SlotBuffers:
    """The buffers of one transport, which all its links share."""

    def __init__(self) -> None:
        self._memory = np.zeros(BUFFERS * ENTRY_BYTES, dtype=np.uint8)
        self._free = list(range(0, self._memory.nbytes, ENTRY_BYTES))
        self.region = Region(self._memory.ctypes.data, self._memory.nbytes, HOST)

    @contextlib.contextmanager
    def reading(self, address: int, nbytes: int) -> Iterator[SlotRead | None]:
        """A READ of the owner's `address`, which must end inside the block; None if no buffer is free.

        It does not wait for one, or a stalled owner could hold up the loads from all others.
        """
        assert nbytes <= ENTRY_BYTES
        if not self._free:
            yield None
            return
        start = self._free.pop()
        try:
            request = np.array([[address], [self.region.address + start], [nbytes]], dtype=np.int64)
            batch = Batch([Segment(WINDOW, WINDOW, request)], 1, nbytes)
            yield SlotRead(batch, self._memory.data[start : start + nbytes])
        finally:
            self._free.append(start)
