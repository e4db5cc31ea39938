"""The two ways to post a batch of READs. Only its last request is signalled, and carries the tag.

These loops are all the Python that runs per piece. Their objects are made once and reused, since a new SGE
or SendWR costs ten times a post, and pyverbs never frees one.
"""

from itertools import islice, pairwise
from typing import Any

from pdmesh.data.rdma.requests import BATCH_REQUESTS, Requests
from pdmesh.data.rdma.verbs import SEND_SIGNALED, WR_RDMA_READ, Verbs

UNTAGGED = 0


def post_extended(qp: Any, sge: Any, batch: Requests, tag: int) -> None:
    """Post through the work request API of an extended queue pair."""
    rows = zip(*batch.tolist(), strict=True)
    read, set_sge = qp.wr_rdma_read, qp.wr_set_sge
    all_but_last = (batch.shape[1] - 1, UNTAGGED, 0)
    last = (1, tag, SEND_SIGNALED)
    qp.wr_start()
    try:
        for count, wr_id, flags in (all_but_last, last):
            qp.wr_id = wr_id
            qp.wr_flags = flags
            for rkey, remote, lkey, local, length in islice(rows, count):
                sge.lkey = lkey
                sge.addr = local
                sge.length = length
                read(rkey, remote)
                set_sge(sge)
    except BaseException:
        qp.wr_abort()  # or the queue stays locked
        raise
    qp.wr_complete()


class WorkRequestChain:
    """Linked SendWRs, for a provider without extended queue pairs. A short batch uses only the tail."""

    def __init__(self, verbs: Verbs) -> None:
        self._sges = [verbs.wr.SGE(0, 0, 0) for _ in range(BATCH_REQUESTS)]
        self._wrs = [
            verbs.wr.SendWR(UNTAGGED, WR_RDMA_READ, num_sge=1, sg=[sge], send_flags=0) for sge in self._sges
        ]
        for wr, sge in zip(self._wrs, self._sges, strict=True):
            wr.sg_list = sge  # the constructor took a copy
        for wr, following in pairwise(self._wrs):
            wr.next_wr = following
        self._wrs[-1].send_flags = SEND_SIGNALED

    def post(self, qp: Any, batch: Requests, tag: int) -> None:
        count = batch.shape[1]
        wrs = self._wrs[-count:]
        sges = self._sges[-count:]
        for wr, sge, rkey, remote, lkey, local, length in zip(wrs, sges, *batch.tolist(), strict=True):
            wr.set_wr_rdma(rkey, remote)
            sge.lkey = lkey
            sge.addr = local
            sge.length = length
        wrs[-1].wr_id = tag
        qp.post_send(wrs[0])
