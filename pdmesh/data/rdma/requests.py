"""Work requests: a read turned into RDMA READs and batches of them, with no Python loop per piece."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pdmesh.data.plan import Geometry, Runs, paired_runs
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.transport import Read
from pdmesh.errors import ProtocolError

Requests = NDArray[np.int64]  # [(rkey, remote address, lkey, local address, length), request]
Column = NDArray[np.int64]
REMOTE_ADDRESS, LOCAL_ADDRESS, LENGTH = 1, 3, 4  # rows of Requests

BATCH_REQUESTS = 256  # posted with one call, and completed by one signal
BATCH_BYTES = 2 << 20


class MemoryKeys:
    """A table of registered regions, which finds the key for an address."""

    def __init__(self, windows: Sequence[RegisteredRegion]) -> None:
        rows = sorted((w.address, w.address + w.length, w.iova - w.address, w.key) for w in windows)
        self._table = np.array(rows, dtype=np.int64).T.copy()
        self._edges = self._table[0, 1:]

    def find(self, runs: Runs) -> tuple[Column, Column]:
        """Each run's key, and its address as the NIC knows it. A stray run would break both queue pairs."""
        addresses = runs[:, 0]
        starts, stops, shifts, keys = self._table.take(self._edges.searchsorted(addresses, "right"), axis=1)
        if np.count_nonzero((addresses < starts) | (runs[:, 1] > stops - addresses)):
            raise ProtocolError("the read names pages outside the registered memory")
        return keys, addresses + shifts


class RequestPlanner:
    """The planner of one link, which turns each read into work requests."""

    def __init__(
        self, sources: Sequence[Geometry], theirs: MemoryKeys, ours: MemoryKeys, max_message: int
    ) -> None:
        self._sources = sources
        self._theirs = theirs
        self._ours = ours
        self._longest = min(max_message, BATCH_BYTES)

    def requests(self, read: Read) -> Requests:
        theirs, ours = paired_runs(read.source(self._sources), read.into)
        requests = np.array([*self._theirs.find(theirs), *self._ours.find(ours), ours[:, 1]])
        return requests if ours[:, 1].max() <= self._longest else _split_long(requests, self._longest)


def _split_long(requests: Requests, longest: int) -> Requests:
    """Split each request into parts of at most `longest` bytes."""
    parts = -(-requests[LENGTH] // longest)  # rounded up
    cut = requests.repeat(parts, axis=1)
    offsets = (np.arange(cut.shape[1]) - (parts.cumsum() - parts).repeat(parts)) * longest
    cut[REMOTE_ADDRESS] += offsets
    cut[LOCAL_ADDRESS] += offsets
    cut[LENGTH] = np.minimum(cut[LENGTH] - offsets, longest)
    return cut


def batches(requests: Requests, max_requests: int) -> Iterator[tuple[Requests, int]]:
    """Batches of at most `max_requests` requests and BATCH_BYTES, each with its size in bytes."""
    ends = requests[LENGTH].cumsum()
    start = 0
    taken = 0  # bytes
    while start < len(ends):
        stop = min(start + max_requests, int(ends.searchsorted(taken + BATCH_BYTES, side="right")))
        end = int(ends[stop - 1])
        yield requests[:, start:stop], end - taken
        start, taken = stop, end
