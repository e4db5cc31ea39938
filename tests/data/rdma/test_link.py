"""The order in which a link posts, and how it ends, over queue pairs that complete only when told to."""

import asyncio
import contextlib
import ctypes
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from pdmesh import KVPool, TransferError, Unavailable
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma import link, path, slot_reads
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.requests import BatchLimit, RequestPlanner, Segment, Windows, batches
from pdmesh.data.rdma.verbs import SEND_FENCE
from pdmesh.data.slots import LeaseSlots, lease_token
from pdmesh.data.transport import Confirmation, Verdict
from tests.data.conformance import Ends
from tests.pools import LAYOUT, filled, refill, same

BATCH_BYTES = 4 << 20
ANYWHERE = [RegisteredRegion(0, 2**40, 0, 0)]
CONFIRMATION = Confirmation(lease_token("a lease", 0), b"")


class Queues:
    """A reader's queue pairs. With `windows`, a table by key, a completion also moves the bytes."""

    max_message = 2**30

    def __init__(self, depth=8, count=3, gbits=0, windows=None):
        self.depth, self.count, self.windows = depth, count, windows
        self.port = SimpleNamespace(name="mlx5_0:1", gbits=gbits)
        self.fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.posted = [[] for _ in range(count)]  # batches of (tag, flags, requests), by queue pair
        self._done = []
        self.flushed = self.closed = False

    @property
    def busy(self):
        return [index for index, posted in enumerate(self.posted) if posted]

    @property
    def nbytes(self):
        return sum(request[-1] for posted in self.posted for *_, requests in posted for request in requests)

    def post(self, index, batch, tag, flags):
        assert not self.flushed
        requests = [(*keyed[:2], *row) for keyed in batch for row in zip(*keyed[2:], strict=True)]
        self.posted[index].append((tag, flags, requests))
        assert sum(len(requests) for *_, requests in self.posted[index]) <= self.depth

    async def complete(self, index=None, failure=None, between=None):
        """Without a fence, a NIC may read in any order: this one reads the last request first."""
        tag, flags, requests = self.posted[self.busy[0] if index is None else index].pop(0)
        for rkey, lkey, remote, local, length in requests if flags & SEND_FENCE else requests[::-1]:
            if self.windows and not failure:
                ctypes.memmove(self._address(lkey, local), self._address(rkey, remote), length)
            if between:
                between()
        self._done.append((tag, failure))
        os.eventfd_write(self.fd, 1)
        await turns()
        return requests

    def _address(self, key, iova):
        return self.windows[key].address + iova - self.windows[key].iova

    def completions(self):
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        done, self._done = self._done, []
        return done

    def flush(self):
        self.flushed = True

    def close(self):
        self.closed = True
        os.close(self.fd)


async def turns():
    for _ in range(6):
        await asyncio.sleep(0)


async def proven(path):
    pass


def job(count, length, name=0):
    """Batches of four requests, whose remote address is `name`."""
    return batches(
        [Segment(0, 0, np.array([(name, at, length) for at in range(count)]).T)],
        BatchLimit(4, BATCH_BYTES, 2**30),
    )


def unstarted(*queues, silence_seconds=60):
    paths = [path.Path(each, ANYWHERE, ANYWHERE, silence_seconds) for each in queues]
    return link.RdmaLink(SimpleNamespace(sources=()), paths, slot_reads.SlotBuffers())


@contextlib.asynccontextmanager
async def started(queues, *jobs, **options):
    connection = unstarted(*queues, **options)
    await connection.start(proven)
    tasks = [asyncio.create_task(connection.perform(each)) for each in jobs]
    await turns()
    yield connection, tasks
    for each in queues:
        while each.busy and not each.closed:
            connection.abort()
            await each.complete(failure="flushed")
    await connection.close()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert all(each.closed for each in queues)


async def test_a_large_read_fills_every_path_and_a_small_one_waits_for_none_of_it():
    nics = [Queues(2048, 5, gbits=400), Queues(2048, 5, gbits=100)]
    async with started(nics, job(200, BATCH_BYTES), job(1, 10)) as (connection, (large, small)):
        for nic, in_5_ms in zip(nics, [250e6, 62.5e6], strict=True):
            assert in_5_ms <= nic.nbytes <= in_5_ms + BATCH_BYTES + 10
            assert all(nic.posted[1:])
        assert connection.slice_bytes == 64 << 20
        assert connection.slice_bytes * connection.window > 1.5 * sum(nic.nbytes for nic in nics)
        await next(nic for nic in nics if nic.posted[0]).complete(0)
        assert (small.done(), large.done()) == (True, False)


async def test_on_the_one_queue_pair_of_version_1_a_small_read_waits_for_little():
    nic = Queues(2048, 1, gbits=400)
    async with started([nic], job(40, BATCH_BYTES), job(1, 10, name=1)) as (_, tasks):
        order = []
        while nic.busy:
            order.append((await nic.complete())[0][2])
        assert order.index(1) * BATCH_BYTES <= path.MIN_POSTED_BYTES
        await asyncio.gather(*tasks)


async def test_large_reads_take_turns():
    nic = Queues(2048, 2)
    async with started([nic], job(9, BATCH_BYTES), job(9, BATCH_BYTES, name=1)):
        assert [(await nic.complete())[0][2] for _ in range(7)] == [0, 0, 0, 1, 0, 1, 0]


async def test_a_cancelled_read_posts_no_more_and_ends_with_its_last_completion():
    nic = Queues()
    async with started([nic], job(40, 10)) as (connection, (task,)):
        for _ in range(2):
            task.cancel()
            await turns()
            assert not task.done()
            await nic.complete()
        assert (task.cancelled(), nic.busy, connection.broken) == (True, [], False)


async def test_a_cancelled_read_that_is_overdue_closes_the_link_and_blames_no_path(monkeypatch):
    monkeypatch.setattr(link, "GRACE_SECONDS", 0)
    monkeypatch.setattr(path, "DRAIN_SECONDS", 0)
    nic = Queues()
    async with started([nic], job(4, 10), job(4, 10)) as (connection, (cancelled, other)):
        cancelled.cancel()
        with pytest.raises(TransferError):
            await other
        await asyncio.wait([cancelled])
        assert (nic.closed, cancelled.cancelled(), connection.breakage.kind) == (True, True, "closed")


async def test_after_an_error_no_read_ends_until_every_queue_pair_is_drained_and_destroyed():
    nic = Queues()
    async with started([nic], job(4, 10), job(1, BATCH_BYTES), job(9, BATCH_BYTES)) as (connection, tasks):
        await nic.complete(failure="remote access error")
        assert (nic.flushed, connection.broken, nic.busy) == (True, True, [1, 2])
        while nic.busy:
            assert not any(task.done() for task in tasks)
            await nic.complete(failure="flushed")
        assert nic.closed
        for task in tasks:
            with pytest.raises(TransferError, match="remote access error"):
                await task


async def test_queue_pairs_that_never_drain_are_destroyed(monkeypatch):
    monkeypatch.setattr(path, "DRAIN_SECONDS", 0.01)
    nic = Queues()
    async with started([nic], job(4, 10)) as (connection, (task,)):
        connection.abort()
        with pytest.raises(TransferError):
            await task
        assert nic.closed


async def test_the_batches_of_a_failed_path_go_to_another_only_once_it_cannot_write(caplog):
    bad, good = Queues(), Queues()
    async with started([bad, good], job(4, BATCH_BYTES)) as (connection, (task,)):
        lost = sorted(request for posted in bad.posted for *_, requests in posted for request in requests)
        await bad.complete(failure="retry counter exceeded")
        while good.busy:
            await good.complete()
        assert (len(lost), task.done(), bad.closed) == (2, False, False)
        await bad.complete(failure="flushed")
        assert sorted([*await good.complete(), *await good.complete()]) == lost
        await task
        assert not connection.broken
    assert "mlx5_0:1 failed: the read failed: retry counter exceeded" in caplog.text


async def test_a_silent_path_is_given_up_while_the_other_goes_on(monkeypatch):
    monkeypatch.setattr(path, "DRAIN_SECONDS", 0)
    silent, good = Queues(), Queues()
    connection = unstarted(silent, good)
    connection._all_paths[0]._silence_seconds = 0.01
    await connection.start(proven)
    task = asyncio.create_task(connection.perform(job(8, BATCH_BYTES)))
    while not task.done():
        await (good.complete() if good.busy else asyncio.sleep(0.001))
    assert (task.result(), silent.closed, connection.broken) == (None, True, False)
    await connection.close()


async def test_a_link_starts_with_its_first_sound_path_and_the_others_join():
    slow, bad, quick = nics = Queues(), Queues(), Queues()
    connection, go, degraded = unstarted(*nics), asyncio.Event(), []
    connection.on_degraded = lambda: degraded.append(True)

    async def prove(each):
        if each.port is not quick.port:
            await go.wait()
        if each.port is bad.port:
            raise Unavailable("no route")

    await connection.start(prove)
    task = asyncio.create_task(connection.perform(job(4, BATCH_BYTES)))
    await turns()
    assert [bool(nic.busy) for nic in nics] == [False, False, True]
    go.set()
    await asyncio.sleep(0.001)
    await turns()
    assert ([bool(nic.busy) for nic in nics], bad.closed, degraded) == ([True, False, True], True, [True])
    for nic in slow, slow, quick, quick:
        await nic.complete()
    await task
    await connection.close()


async def test_a_link_that_is_due_for_renewal_first_ends_its_reads():
    nic = Queues()
    async with started([nic], job(4, 10)) as (connection, (task,)):
        connection.renew_after(0)
        await asyncio.sleep(0.001)
        await turns()
        assert not connection.broken
        await nic.complete()
        await task
        assert connection.breakage.kind == "closed"


@contextlib.asynccontextmanager
async def moving(count, depth, flush=None):
    """A link over `count` NICs that move real bytes. Each has keys of its own, and counts from 64."""
    ends = Ends(filled(blocks=16), KVPool(LAYOUT, 16), range(16)[::-1])
    ends.slots, buffers = LeaseSlots(), slot_reads.SlotBuffers()
    ends.slots.publish(CONFIRMATION.token)
    source, destination = memory_of(ends.source), memory_of(ends.destination)
    regions = [*source.regions, ends.slots.region, *destination.regions, buffers.region]
    nics, paths = [], []
    for number in range(count):
        windows = [RegisteredRegion(*region[:2], 64, 4 * number + at) for at, region in enumerate(regions)]
        nics.append(Queues(depth, windows={window.key: window for window in windows}))
        paths.append(path.Path(nics[-1], windows[:2], windows[2:], 60))
    planner = RequestPlanner(
        [source.geometry], Windows(windows[:1]), Windows(windows[2:3]), paths[0].batch_limit
    )
    connection = link.RdmaLink(planner, paths, buffers, ends.slots.region.address, flush)
    await connection.start(proven)
    yield ends, nics, connection
    await connection.close()
    assert len(buffers._free) == slot_reads.BUFFERS


@pytest.mark.parametrize("seed", range(40))
async def test_whatever_completes_or_fails_first_a_confirmed_read_is_whole(seed, monkeypatch):
    """The owner may revoke the lease and reuse its blocks between any two requests."""
    rng = random.Random(seed)
    monkeypatch.setattr(link, "SMALL_BYTES", rng.choice([0, 1 << 20]))
    monkeypatch.setattr(path, "MAX_BATCH_BYTES", rng.choice([8192, 1 << 20]))
    into = range(rng.choice([1, 2, 16]))  # one batch, or several
    revocation = rng.choice([-1, rng.randrange(LAYOUT.layers * len(into)), LAYOUT.layers * len(into) - 2])
    async with moving(3, depth=16) as (ends, nics, connection):
        requests = iter(range(10**6))

        def maybe_revoke():
            if next(requests) == revocation:
                ends.slots.withdraw(CONFIRMATION.token)
                refill(ends.source, seed=1)

        task = asyncio.create_task(connection.read_and_confirm(ends.read(into), CONFIRMATION))
        await turns()
        while not task.done():
            nic = rng.choice([nic for nic in nics if nic.busy])
            fails = nic.flushed or (len(connection.paths) > 1 and rng.random() < 0.25)
            await nic.complete(rng.choice(nic.busy), "cut" if fails else None, maybe_revoke)
        assert not any(nic.busy for nic in nics)
        if revocation < 0:
            assert task.result() == Verdict.INTACT
        if task.result() == Verdict.INTACT:
            assert same(filled(blocks=16), ends.blocks[: len(into)], ends.destination, into)


async def test_a_small_load_is_one_batch_and_is_flushed_before_it_ends():
    flushes = []
    async with moving(1, 2048, flush=lambda: flushes.append(True)) as (ends, (nic,), connection):
        task = asyncio.create_task(connection.read_and_confirm(ends.read([3]), CONFIRMATION))
        await turns()
        assert not flushes
        await nic.complete(0)
        assert (task.result(), flushes) == (Verdict.INTACT, [True])


@pytest.mark.parametrize("failure", [None, "cut"], ids=["cancelled", "failed"])
async def test_a_read_that_is_given_up_is_flushed_too(failure):
    flushes = []
    async with moving(1, 2048, flush=lambda: flushes.append(True)) as (ends, (nic,), connection):
        task = asyncio.create_task(connection.read(ends.read([3])))
        await turns()
        if not failure:
            task.cancel()
        await nic.complete(0, failure)
        (error,) = await asyncio.gather(task, return_exceptions=True)
        assert (type(error), flushes) == (TransferError if failure else asyncio.CancelledError, [True])


async def test_a_read_that_cannot_be_flushed_fails():
    def flush():
        raise Unavailable("the driver failed")

    async with moving(1, 2048, flush) as (ends, (nic,), connection):
        task = asyncio.create_task(connection.read(ends.read([3])))
        await turns()
        await nic.complete(0)
        with pytest.raises(TransferError, match="the driver failed"):
            await task


async def test_with_no_buffer_free_a_confirmation_is_left_to_the_control_port():
    async with moving(1, 2048) as (_, (nic,), connection):
        tasks = [asyncio.create_task(connection.confirm(CONFIRMATION)) for _ in range(slot_reads.BUFFERS + 1)]
        await turns()
        while nic.busy:
            await nic.complete()
        assert await asyncio.gather(*tasks) == [Verdict.INTACT] * slot_reads.BUFFERS + [Verdict.UNKNOWN]
