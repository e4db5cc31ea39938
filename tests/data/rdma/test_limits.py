"""The limits that hardware enforces and Soft-RoCE does not, and the order in which reads are posted."""

import asyncio
import ctypes
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pdmesh import KVPool, ProtocolError, TransferError, Unavailable
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma import link
from pdmesh.data.rdma.handshake import (
    QueuePairInfo,
    RdmaHandshakeReply,
    RegisteredRegion,
    negotiate,
    validate_reply,
)
from pdmesh.data.rdma.posting import post_extended
from pdmesh.data.rdma.requests import BATCH_BYTES, MemoryKeys, RequestPlanner, batches
from tests.data.conformance import Ends
from tests.pools import LAYOUT, filled, rearranged, same, untouched

END = QueuePairInfo("RoCE v2", "10.0.0.1", lid=0, qpn=17, psn=5, mtu=4096, max_message=2**30, max_reads=16)
WINDOW = RegisteredRegion(address=4096, length=4096, iova=4096, key=7)


def test_both_ends_agree_on_the_lesser_of_each_limit():
    other = replace(END, mtu=1024, max_message=2**31, max_reads=4)
    assert negotiate(END, other) == negotiate(other, END) == (1024, 2**30, 4)


@pytest.mark.parametrize(
    "change", [{"link_layer": "InfiniBand"}, {"link_layer": "RoCE v1"}, {"address": "fd00::1"}]
)
def test_ends_on_unlike_networks_are_unavailable(change):
    with pytest.raises(Unavailable, match=r"RoCE v2 at 10\.0\.0\.1 cannot reach"):
        negotiate(END, replace(END, **change))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("address", "host"), ("address", "fe80::1%eth0"), ("lid", -1), ("qpn", 1), ("psn", 2**24)],
        *[("mtu", 1500), ("max_message", 0), ("max_reads", 0)],
    ],
)
def test_a_senseless_end_is_refused(field, value):
    with pytest.raises(ProtocolError):
        negotiate(END, replace(END, **{field: value}))


def test_a_senseless_answer_is_refused():
    geometry = memory_of(KVPool(LAYOUT, 1)).geometry
    reply = RdmaHandshakeReply(END, geometry, (WINDOW,), WINDOW, bytes(16))
    validate_reply(reply)
    for change in [
        {"token": b""},
        {"windows": ()},
        {"windows": (replace(WINDOW, key=2**32),)},
        {"proof": replace(WINDOW, iova=2**64 - 1)},
        *({"geometry": replace(geometry, bases=bases)} for bases in [(), ((1, 2), (3,)), ((1, 2**63),)]),
        {"geometry": replace(geometry, block_stride=-1)},
        {"more_geometries": (geometry, replace(geometry, block_stride=-1))},
    ]:
        with pytest.raises(ProtocolError):
            validate_reply(replace(reply, **change))


@pytest.mark.parametrize("run", [(4095, 2), (8191, 2), (8192, 1), (2**63 - 1, 8)])
def test_a_run_outside_every_window_has_no_key(run):
    with pytest.raises(ProtocolError, match="outside"):
        MemoryKeys([WINDOW, replace(WINDOW, address=16384)]).find(np.array([(4096, 4096), run]))


@pytest.mark.parametrize("max_message", [1000, 2**31])
def test_requests_move_the_right_bytes_under_the_right_keys_and_none_is_too_long(max_message):
    source = rearranged(filled(), ["block", "head", "kv", "token", "dim"])  # a region for each layer
    ends = Ends(source, KVPool(LAYOUT, 8), [9, 10, 3])
    regions = [*memory_of(source).regions, *memory_of(ends.destination).regions]
    # As with a dma-buf, the NIC counts from the start of each window.
    windows = [RegisteredRegion(region.address, region.length, 64, key) for key, region in enumerate(regions)]
    planner = RequestPlanner(
        [memory_of(source).geometry], MemoryKeys(windows[:-1]), MemoryKeys(windows[-1:]), max_message
    )
    requests = planner.requests(ends.read([4, 5, 1]))
    for rkey, remote, lkey, local, length in requests.T.tolist():
        assert 0 < length <= max_message
        assert remote - 64 + length <= regions[rkey].length
        ctypes.memmove(regions[lkey].address + local - 64, regions[rkey].address + remote - 64, length)
    assert same(source, [9, 10, 3], ends.destination, [4, 5, 1])
    assert untouched(ends.destination, apart_from=[4, 5, 1])
    with pytest.raises(ProtocolError, match="no such pages"):
        planner.requests(ends.read([4], layers=range(4)))


def pieces(count, length, key=0):
    return np.array([(key, at, 0, at, length) for at in range(count)]).T


def test_batches_are_bounded_in_requests_and_in_bytes():
    assert [(batch.shape[1], size) for batch, size in batches(pieces(7, 10), 3)] == [
        (3, 30),
        (3, 30),
        (1, 10),
    ]
    assert [batch.shape[1] for batch, _ in batches(pieces(5, BATCH_BYTES // 2), 3)] == [2, 2, 1]


def test_only_the_last_request_of_a_batch_is_signalled():
    seen = []
    qp = SimpleNamespace(wr_start=list, wr_complete=list, wr_set_sge=id)
    qp.wr_rdma_read = lambda rkey, remote: seen.append((remote, qp.wr_id, qp.wr_flags))
    post_extended(qp, SimpleNamespace(), pieces(3, 10), tag=9)
    assert seen == [(0, 0, 0), (1, 0, 0), (2, 9, 2)]


class Queue:
    """Completes a batch only when told to, so that a test sees every step."""

    def __init__(self, depth):
        self.depth = depth
        self.fd, self._signal = os.pipe()
        os.set_blocking(self.fd, False)
        self.posted, self._done = [], []
        self.flushed = self.closed = False

    def post(self, batch, tag):
        self.posted.append((tag, batch))
        assert sum(batch.shape[1] for _, batch in self.posted) <= self.depth

    async def complete(self, failure=None):
        tag, batch = self.posted.pop(0)
        self._done.append((tag, failure))
        os.write(self._signal, b".")
        await turns()
        return batch

    def completions(self):
        if self._done:
            os.read(self.fd, 4096)
        done, self._done = self._done, []
        return done

    def flush(self):
        self.flushed = True

    def close(self):
        self.closed = True
        os.close(self.fd)
        os.close(self._signal)


async def turns():
    for _ in range(5):
        await asyncio.sleep(0)


async def started(depth, *jobs):
    queue = Queue(depth)
    connection = link.RdmaLink(queue, planner=None, silence_seconds=60)
    tasks = [asyncio.create_task(connection.perform(job)) for job in jobs]
    await turns()
    return queue, connection, tasks


@pytest.mark.parametrize(("depth", "length"), [(1, 10), (8, 10), (2048, BATCH_BYTES)])
async def test_a_small_read_waits_only_for_what_is_posted_and_one_turn(depth, length):
    queue, connection, tasks = await started(depth, pieces(40, length), pieces(1, 10, key=1))
    ahead = len(queue.posted)
    assert sum(batch[4].sum() for _, batch in queue.posted) <= link.MAX_POSTED_BYTES
    order = []
    while queue.posted:
        order.append((await queue.complete())[0, 0])
    assert order.index(1) == ahead + 1
    await asyncio.gather(*tasks)
    await connection.close()


async def test_a_cancelled_read_posts_no_more_and_ends_with_its_last_completion():
    queue, connection, (task,) = await started(8, pieces(40, 10))
    for _ in range(2):
        task.cancel()
        await turns()
        assert not task.done()
        await queue.complete()
    assert task.cancelled()
    assert not queue.posted
    assert not connection.broken
    await connection.close()


async def test_a_cancelled_read_that_is_overdue_closes_the_link_and_blames_no_path(monkeypatch):
    monkeypatch.setattr(link, "GRACE_SECONDS", 0)
    monkeypatch.setattr(link, "DRAIN_SECONDS", 0)
    queue, connection, (cancelled, other) = await started(8, pieces(4, 10), pieces(4, 10))
    cancelled.cancel()
    with pytest.raises(TransferError):
        await other
    await asyncio.wait([cancelled])
    assert (queue.closed, cancelled.cancelled(), connection.breakage.kind) == (True, True, "closed")


async def test_after_an_error_no_read_ends_until_the_queue_is_drained_and_destroyed():
    queue, _, tasks = await started(8, pieces(4, 10), pieces(4, 10), pieces(4, 10))
    await queue.complete("remote access error")
    assert queue.flushed
    assert not any(task.done() for task in tasks)
    await queue.complete("flushed")
    assert queue.closed
    for task in tasks:
        with pytest.raises(TransferError, match="remote access error"):
            await task


async def test_a_queue_that_never_drains_is_destroyed(monkeypatch):
    monkeypatch.setattr(link, "DRAIN_SECONDS", 0.01)
    queue, connection, (task,) = await started(8, pieces(4, 10))
    connection.abort()
    with pytest.raises(TransferError):
        await task
    assert queue.closed
