"""The two ways to post a batch of READs. Only its last request is signalled, and carries the tag.

These loops are all the Python that runs per piece. Their objects are made once and reused, since a new SGE
or SendWR costs ten times a post, and pyverbs never frees one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pdmesh.data.rdma.requests import MAX_BATCH_REQUESTS
from pdmesh.data.rdma.verbs import SEND_SIGNALED, WR_RDMA_READ, Verbs

UNTAGGED = 0


class KeyedRequests(NamedTuple):
    """READs under one remote key and one local key, with addresses as the NICs know them."""

    rkey: int
    lkey: int
    remote: list[int]
    local: list[int]
    lengths: list[int]


def post_extended(qp: Any, sge: Any, batch: Sequence[KeyedRequests], tag: int, flags: int) -> None:
    """Post through the work request API of an extended queue pair. `flags` are for the last request."""
    read, set_sge = qp.wr_rdma_read, qp.wr_set_sge
    last = batch[-1]
    last_length = last.lengths.pop()  # so that the loop stops one short
    qp.wr_start()
    try:
        qp.wr_id = UNTAGGED
        qp.wr_flags = 0
        for rkey, lkey, remotes, locals_, lengths in batch:
            sge.lkey = lkey
            for remote, local, length in zip(remotes, locals_, lengths, strict=False):
                sge.addr = local
                sge.length = length
                read(rkey, remote)
                set_sge(sge)
        qp.wr_id = tag
        qp.wr_flags = flags | SEND_SIGNALED
        sge.addr = last.local[-1]
        sge.length = last_length
        read(last.rkey, last.remote[-1])
        set_sge(sge)
    except BaseException:
        qp.wr_abort()  # or the queue stays locked
        raise
    qp.wr_complete()


class WorkRequestChain:
    """Linked SendWRs, for a provider without extended queue pairs. A short batch uses only the tail."""

    def __init__(self, verbs: Verbs) -> None:
        self._sges = [verbs.wr.SGE(0, 0, 0) for _ in range(MAX_BATCH_REQUESTS)]
        self._wrs = [
            verbs.wr.SendWR(UNTAGGED, WR_RDMA_READ, num_sge=1, sg=[sge], send_flags=0) for sge in self._sges
        ]
        for wr, sge in zip(self._wrs, self._sges, strict=True):
            wr.sg_list = sge  # the constructor took a copy
        for wr, following in pairwise(self._wrs):
            wr.next_wr = following

    def post(self, qp: Any, batch: Sequence[KeyedRequests], tag: int, flags: int) -> None:
        count = sum(len(requests.lengths) for requests in batch)
        slots = zip(self._wrs[-count:], self._sges[-count:], strict=True)
        for rkey, lkey, *columns in batch:
            for remote, local, length, (wr, sge) in zip(*columns, slots, strict=False):
                wr.set_wr_rdma(rkey, remote)
                sge.lkey = lkey
                sge.addr = local
                sge.length = length
        self._wrs[-1].wr_id = tag
        self._wrs[-1].send_flags = flags | SEND_SIGNALED
        qp.post_send(self._wrs[-count])
