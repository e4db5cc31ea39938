"""How many GB/s of scattered pieces one core can ask an RDMA NIC for, with the calls of pyverbs counted.

    python -m benchmarks.rdma_post

It needs pyverbs, but no NIC. The real link, planner and posting loop read scattered blocks of a 32-layer pool
through real pyverbs objects, as on one 400 Gb/s port. Below those, the provider's functions are empty, and a
batch is complete at the loop's next turn. So the CPU time includes planning, batching, each pyverbs call for
a request, and the event loop. It leaves out the provider's writing of each request and its doorbell. For the
completion queue there is a stand-in, which makes a pyverbs WC for each batch and signals an eventfd.
"""

import asyncio
import contextlib
import ctypes
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import uvloop

from pdmesh import KVLayout, KVPool
from pdmesh.data.plan import Pages
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.link import RdmaLink
from pdmesh.data.rdma.path import Path as RdmaPath
from pdmesh.data.rdma.queues import QUEUE_DEPTH, QUEUE_PAIRS, Requester
from pdmesh.data.rdma.requests import RequestPlanner, Windows
from pdmesh.data.rdma.slot_reads import SlotBuffers
from pdmesh.data.rdma.verbs import Verbs
from pdmesh.data.transport import Read

TARGETS = {16: 30, 32: 50}  # GB/s, by KiB a piece
LAYERS, BLOCKS, ROUNDS = 32, 512, 15
QP_EX_WORDS = 64  # more than struct ibv_qp_ex has


def load_verbs():
    """This interpreter's pyverbs, or else the system's."""
    if importlib.util.find_spec("pyverbs"):
        return Verbs()
    found = subprocess.run(
        ["/usr/bin/python3", "-c", "import pyverbs; print(*pyverbs.__path__)"], capture_output=True, text=True
    )
    if found.returncode:
        sys.exit("This needs pyverbs: apt-get install python3-pyverbs")
    with tempfile.TemporaryDirectory() as lent:
        Path(lent, "pyverbs").symlink_to(found.stdout.strip())
        sys.path.append(lent)
        return Verbs()


class EmptyProvider(Requester):
    """A Requester whose `post` is the real one, on QPEx objects that no device is behind."""

    def __init__(self, verbs):
        self.depth = QUEUE_DEPTH
        self.max_message = 2**30
        self.port = SimpleNamespace(name="none", gbits=400)
        self.nic = SimpleNamespace(verbs=verbs, sge=verbs.wr.SGE(0, 0, 0))
        self.fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.requests = 0
        self._tags = []
        # Every word of the struct, and so each function of the provider, is one that only returns 0.
        nothing = ctypes.cast(ctypes.CDLL(None).pthread_condattr_destroy, ctypes.c_void_p).value
        self._struct = (ctypes.c_void_p * QP_EX_WORDS)(*[nothing] * QP_EX_WORDS)
        self._qps = [verbs.qp.QPEx.__new__(verbs.qp.QPEx) for _ in range(QUEUE_PAIRS)]
        for qp in self._qps:  # the pointer to it is the first field that QPEx adds to QP
            field = ctypes.c_void_p.from_address(id(qp) + verbs.qp.QP.__basicsize__)
            field.value = ctypes.addressof(self._struct)

    def post(self, index, batch, tag, flags):
        self.requests += sum(len(requests.remote) for requests in batch)
        super().post(index, batch, tag, flags)
        if not self._tags:
            os.eventfd_write(self.fd, 1)
        self._tags.append(tag)

    def completions(self):
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        done, self._tags = [self.nic.verbs.cq.WC(wr_id=tag) for tag in self._tags], []
        return [(wc.wr_id, wc.status or None) for wc in done]

    def flush(self):
        pass

    def close(self):
        os.close(self.fd)


def windows(memory):
    return [RegisteredRegion(address, length, address, 0x1234) for address, length, _ in memory.regions]


async def measure(verbs, piece_bytes):
    """Seconds of CPU a piece, for each round. The pools are never touched, so they take no memory."""
    layout = KVLayout(layers=LAYERS, kv_heads=1, head_dim=piece_bytes // 64, block_size=16, dtype="bfloat16")
    owner, reader = (memory_of(KVPool(layout, blocks=2 * BLOCKS)) for _ in range(2))
    random = np.random.default_rng(0)
    theirs, ours = (2 * random.permutation(BLOCKS) for _ in range(2))  # even blocks, so none can be merged

    queues = EmptyProvider(verbs)
    path = RdmaPath(queues, windows(owner), windows(reader), silence_seconds=10)
    planner = RequestPlanner(
        [owner.geometry], Windows(windows(owner)), Windows(windows(reader)), path.batch_limit
    )
    link = RdmaLink(planner, [path], SlotBuffers())
    await link.start(lambda path: asyncio.sleep(0))

    height = min(LAYERS, link.slice_bytes // piece_bytes // BLOCKS)
    reads = []
    for first in range(0, LAYERS, height):
        layers = range(first, min(LAYERS, first + height))
        into = Pages(reader.geometry, layers, ours, range(1))
        reads.append(Read("", layers, range(BLOCKS), theirs, range(1), into))

    async def read_in_turn(share):
        for read in share:
            await link.read(read)

    times = []
    for _ in range(ROUNDS):
        started = time.process_time()
        await asyncio.gather(*(read_in_turn(reads[first :: link.window]) for first in range(link.window)))
        times.append((time.process_time() - started) / (LAYERS * BLOCKS))
    await link.close()
    assert queues.requests == ROUNDS * LAYERS * BLOCKS
    return times


async def main():
    verbs = load_verbs()
    print("piece      us a piece (min to max)   GB/s that one core could post")
    for kib in 4, 8, 16, 32, 64:
        times = [seconds * 1e6 for seconds in await measure(verbs, kib << 10)]
        median = statistics.median(times)
        rate = (kib << 10) / median / 1e3
        spread = f"({min(times):.2f} to {max(times):.2f})"
        target = TARGETS.get(kib)
        verdict = f"  (target {target}: {'met' if rate >= target else 'missed'})" if target else ""
        print(f"{kib:3} KiB    {median:.2f} {spread:20} {rate:.0f}{verdict}")


if __name__ == "__main__":
    uvloop.run(main())
