"""Work requests: a read turned into RDMA READs and batches of them, with no Python loop per piece.

A plan names memory by its window, which is one registration, and not by a key. Keys differ from NIC to NIC,
so any path of a link can carry any batch.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdmesh.data.memory import Region
from pdmesh.data.plan import Geometry, paired_runs
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.transport import Read
from pdmesh.errors import ProtocolError

Requests = NDArray[np.int64]  # [(remote address, local address, length), request]
REMOTE, LOCAL, LENGTH = range(3)

MAX_BATCH_REQUESTS = 512
MAX_BATCH_BYTES = 8 << 20


class Segment(NamedTuple):
    """Requests that all read from one of the owner's windows into one of ours."""

    theirs: int
    ours: int
    requests: Requests


class Batch(NamedTuple):
    """Requests that are posted with one call, and completed by one signal."""

    segments: list[Segment]
    length: int  # in requests
    nbytes: int
    fenced: bool = False  # the last request waits for those before it to complete


class BatchLimit(NamedTuple):
    """The largest batch that a path takes, and its longest request."""

    requests: int
    nbytes: int
    message_bytes: int


class Windows:
    """The address ranges of one end's registrations, which may touch. They are numbered as they are given."""

    def __init__(self, regions: Sequence[Region | RegisteredRegion]) -> None:
        rows = sorted((r.address, r.address + r.length, number) for number, r in enumerate(regions))
        self._table = np.array(rows, dtype=np.int64).T.copy()
        self._edges = self._table[0, 1:]

    def holding(self, addresses: NDArray[np.int64], lengths: NDArray[np.int64]) -> int | None:
        """The number of the window that holds all these ranges, if one does."""
        lowest = addresses.min()
        start, stop, number = self._table[:, self._edges.searchsorted(lowest, "right")].tolist()
        return number if lowest >= start and (stop - addresses - lengths).min() >= 0 else None

    def find(self, addresses: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each address's window, and the bytes left in it. A stray request would break both queue pairs."""
        starts, stops, numbers = self._table.take(self._edges.searchsorted(addresses, "right"), axis=1)
        if ((addresses < starts) | (addresses >= stops)).any():
            raise ProtocolError("the read names pages outside the registered memory")
        return numbers, stops - addresses


class RequestPlanner:
    """The planner of one link, which turns each read into batches that all its paths can carry."""

    def __init__(
        self, sources: Sequence[Geometry], theirs: Windows, ours: Windows, limit: BatchLimit
    ) -> None:
        self.sources = sources
        self._theirs = theirs
        self._ours = ours
        self._longest = min(limit.message_bytes, limit.nbytes)
        self.limit = limit

    def plan(self, read: Read) -> list[Batch]:
        theirs, ours = paired_runs(read.source(self.sources), read.into)
        requests = np.array([theirs[:, 0], ours[:, 0], ours[:, 1]])
        if requests[LENGTH].max() > self._longest:
            requests = _split_long(requests, self._longest)
        return batches(self._segments(requests), self.limit)

    def _segments(self, requests: Requests) -> list[Segment]:
        """Sort the requests by their windows. One that runs on into the next window is cut at the edge."""
        theirs = self._theirs.holding(requests[REMOTE], requests[LENGTH])
        ours = self._ours.holding(requests[LOCAL], requests[LENGTH])
        if theirs is not None and ours is not None:
            return [Segment(theirs, ours, requests)]
        parts = []
        while requests.size:
            remote, local, lengths = requests
            their_windows, their_room = self._theirs.find(remote)
            our_windows, our_room = self._ours.find(local)
            fits = np.minimum(lengths, np.minimum(their_room, our_room))
            parts.append(np.array([their_windows, our_windows, remote, local, fits]))
            requests = np.array([remote + fits, local + fits, lengths - fits])[:, fits < lengths]
        table = np.concatenate(parts, axis=1)
        table = table[:, np.lexsort(table[:2])]
        firsts = np.flatnonzero(np.diff(table[:2]).any(axis=0)) + 1
        return [
            Segment(int(table[0, start]), int(table[1, start]), table[2:, start:stop])
            for start, stop in itertools.pairwise([0, *firsts.tolist(), table.shape[1]])
        ]


def _split_long(requests: Requests, longest: int) -> Requests:
    """Split each request into parts of at most `longest` bytes."""
    parts = -(-requests[LENGTH] // longest)  # rounded up
    cut = requests.repeat(parts, axis=1)
    offsets = (np.arange(cut.shape[1]) - (parts.cumsum() - parts).repeat(parts)) * longest
    cut[REMOTE] += offsets
    cut[LOCAL] += offsets
    cut[LENGTH] = np.minimum(cut[LENGTH] - offsets, longest)
    return cut


def batches(segments: Iterable[Segment], limit: BatchLimit) -> list[Batch]:
    """Pack segments into batches. No request may be longer than a batch."""
    packed: list[Batch] = []
    parts: list[Segment] = []
    length = nbytes = 0
    for theirs, ours, requests in segments:
        ends = requests[LENGTH].cumsum()
        start = taken = 0  # in requests, and in bytes
        while True:
            fitting = int(ends.searchsorted(taken + limit.nbytes - nbytes, "right"))
            stop = min(start + limit.requests - length, fitting)
            if stop > start:
                end = ends.item(stop - 1)
                parts.append(Segment(theirs, ours, requests[:, start:stop]))
                length += stop - start
                nbytes += end - taken
                start, taken = stop, end
            if start == len(ends):
                break
            packed.append(Batch(parts, length, nbytes))
            parts, length, nbytes = [], 0, 0
    return [*packed, Batch(parts, length, nbytes)]
