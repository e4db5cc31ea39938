"""The CPU time that building and posting RDMA reads takes per piece, without the verbs calls themselves.

    python benchmarks/rdma_post.py

It needs no NIC. The real link, planner and posting loop read scattered blocks of a 32-layer pool into a queue
pair whose calls are empty C functions and whose requests complete at once. So the time includes planning, key
look-up, batching, completions, the event loop and the cost of making each call.
"""

import asyncio
import operator
import os
import statistics
import time
from types import SimpleNamespace

import numpy as np
import uvloop

from pdmesh import KVLayout, KVPool
from pdmesh.data.plan import Pages, paired_runs
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.link import RdmaLink
from pdmesh.data.rdma.nic import QUEUE_DEPTH
from pdmesh.data.rdma.posting import post_extended
from pdmesh.data.rdma.requests import MemoryKeys, RequestPlanner
from pdmesh.data.transport import SLICE_BYTES, Read

TARGET_MICROSECONDS = 1.5
LAYERS, BLOCKS, LANES, ROUNDS = 32, 256, 2, 15


class NullQueue:
    depth = QUEUE_DEPTH

    def __init__(self):
        self.fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.posted = 0
        self._tags = []
        self._sge = SimpleNamespace()
        self._qp = SimpleNamespace(
            wr_start=int, wr_rdma_read=operator.is_, wr_set_sge=callable, wr_complete=int
        )

    def post(self, batch, tag):
        post_extended(self._qp, self._sge, batch, tag)
        self.posted += batch.shape[1]
        if not self._tags:
            os.eventfd_write(self.fd, 1)
        self._tags.append(tag)

    def completions(self):
        tags, self._tags = self._tags, []
        if tags:
            os.eventfd_read(self.fd)
        return [(tag, None) for tag in tags]

    def flush(self):
        pass

    def close(self):
        os.close(self.fd)


def keys(memory):
    return MemoryKeys(
        [RegisteredRegion(region.address, region.length, region.address, 0x1234) for region in memory.regions]
    )


async def measure(piece_bytes):
    """Microseconds a piece, for each round. The pools are never touched, so they take no memory."""
    layout = KVLayout(layers=LAYERS, kv_heads=1, head_dim=piece_bytes // 64, block_size=16, dtype="bfloat16")
    owner, reader = (memory_of(KVPool(layout, blocks=2 * BLOCKS)) for _ in range(2))
    random = np.random.default_rng(0)
    theirs, ours = (2 * random.permutation(BLOCKS) for _ in range(2))  # even blocks, so none can be merged

    width = min(BLOCKS, SLICE_BYTES // piece_bytes)
    height = SLICE_BYTES // piece_bytes // width
    reads = []
    for layer in range(0, LAYERS, height):
        for start in range(0, BLOCKS, width):
            layers, some = range(layer, min(LAYERS, layer + height)), slice(start, start + width)
            into = Pages(reader.geometry, layers, ours[some], range(1))
            reads.append(Read("", layers, range(BLOCKS)[some], theirs[some], range(1), into))
    assert set(paired_runs(reads[0].source([owner.geometry]), reads[0].into)[0][:, 1]) == {piece_bytes}

    async def lane(share):
        for read in share:
            await link.read(read)

    queue = NullQueue()
    link = RdmaLink(
        queue, RequestPlanner([owner.geometry], keys(owner), keys(reader), 2**30), silence_seconds=10
    )
    times = []
    for _ in range(ROUNDS):
        started = time.process_time()
        await asyncio.gather(*(lane(reads[first::LANES]) for first in range(LANES)))
        times.append((time.process_time() - started) / (LAYERS * BLOCKS) * 1e6)
    await link.close()
    assert queue.posted == ROUNDS * LAYERS * BLOCKS
    return times


async def main():
    print("piece      us a piece (min to max)   GB/s that one core could post")
    medians = {}
    for kib in 4, 32, 64, 256:
        times = await measure(kib << 10)
        median = medians[kib] = statistics.median(times)
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"{kib:3} KiB    {median:.2f} {spread:20} {(kib << 10) / median / 1e3:.0f}")
    missed = [f"{kib} KiB" for kib, median in medians.items() if median > TARGET_MICROSECONDS]
    print(
        f"The target of {TARGET_MICROSECONDS} us is", f"missed at {', '.join(missed)}." if missed else "met."
    )


if __name__ == "__main__":
    uvloop.run(main())
