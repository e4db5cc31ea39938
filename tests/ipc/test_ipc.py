"""What ipc does beyond the conformance suites: its trial, its refusals, and the cost of a slice."""

import asyncio
import dataclasses
import logging
import threading
import weakref
from unittest import mock

import pytest
import torch

from pdmesh import Connector, Error, KVLayout, KVPool, ProtocolError, SyncConnector, Unavailable
from pdmesh.data.device import synchronize
from pdmesh.data.ipc import copies, sharing
from pdmesh.data.ipc.transport import IpcHandshakeRequest
from pdmesh.data.memory import Memory
from tests.ipc.far import FarConnector, FarProcess, far_ends
from tests.pools import LAYOUT, filled, same, untouched
from tests.waiting import until

AUTO = {"staging_mib": 1, "rdma_device": "none"}


@pytest.fixture
async def owner(far, device):
    async with FarConnector(far, filled(device=device), **AUTO) as owner:
        yield owner


@pytest.fixture
async def reader(device):
    async with Connector(KVPool(LAYOUT, 8, device), **AUTO) as reader:
        yield reader


@pytest.fixture
def mappings(monkeypatch):
    """The storages that are mapped now."""
    live, map_allocation = weakref.WeakSet(), sharing.map_allocation

    def recording(*arguments):
        storage = map_allocation(*arguments)
        live.add(storage)
        return storage

    monkeypatch.setattr(sharing, "map_allocation", recording)
    return live


async def load(owner, reader):
    done = await reader.load((await owner.offer([7, 3])).manifest, [0, 5])
    assert same(owner.pool, [7, 3], reader.pool, [0, 5])
    return done


def reason(owner, reader):
    return reader._core.stats().links[owner.address].reason


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def in_transports(far, owner, function):
    return far.run(_in_transports, owner._connector, function)


def _in_transports(connector, function):
    return function(connector._connector._core.transports)


def _always_staged(transports):
    return transports.always_staged


def _spoil_the_pattern(transports):
    transports.opened["ipc"]._proof[-1:] += 1


def _forget_ipc(transports):
    del transports._hello.transports["ipc"], transports.opened["ipc"]


async def test_auto_takes_ipc_first(owner, reader):
    done = await load(owner, reader)
    assert (done.transport, done.staged, reason(owner, reader)) == ("ipc", False, "")
    assert reader._core.stats().gpu_faults == {}


async def test_an_owner_stages_ahead_except_while_a_reader_uses_ipc(far, owner, device):
    assert in_transports(far, owner, _always_staged)
    async with Connector(KVPool(LAYOUT, 8, device), transport="tcp", staging_mib=1) as remote:
        async with Connector(KVPool(LAYOUT, 8, device), **AUTO) as neighbour:
            assert not (await load(owner, neighbour)).staged
            assert (await load(owner, remote)).staged
            assert not in_transports(far, owner, _always_staged)
        await until(lambda: in_transports(far, owner, _always_staged))


@pytest.mark.parametrize("staging", ["sync", "non_blocking"])
def test_ipc_leaves_the_first_offer_staged_before_its_reader_comes(device, staging):
    with (
        SyncConnector(filled(device=device), staging=staging, **AUTO) as owner,
        mock.patch.object(Memory, "gather", autospec=True, side_effect=Memory.gather) as gather,
    ):
        assert "ipc" in owner._core.transports.opened
        owner.offer([7, 3])
        owner.flush()
        assert gather.called


async def test_a_wrong_pattern_keeps_kv_off_the_path_and_is_reported(far, owner, reader, mappings, caplog):
    in_transports(far, owner, _spoil_the_pattern)
    assert (await load(owner, reader)).transport != "ipc"
    assert reader.bytes_read["ipc"] == len(mappings) == 0
    (warning,) = warnings(caplog)
    for text in (warning, reason(owner, reader), reader._core.stats().gpu_faults["ipc"]):
        assert "gave the wrong bytes" in text


async def test_memory_that_cannot_be_mapped_is_no_fault_and_is_tried_again(far, device, caplog):
    refusal = RuntimeError("CUDA error: peer access is not supported\nFor debugging consider")
    async with far_ends(far, filled(device=device), KVPool(LAYOUT, 8, device), [1]) as ends:
        with mock.patch.object(torch.UntypedStorage, "_new_shared_cuda", side_effect=refusal):
            for _ in range(2):
                with pytest.raises(Unavailable, match="peer access is not supported; ipc needs"):
                    await ends.connect()
        assert len(warnings(caplog)) == 1
        assert not ends.reader.fault
        await ends.connect()


async def test_the_fault_of_a_wrong_pattern_ends_with_a_trial_that_passes(far, device):
    async with far_ends(far, filled(device=device), KVPool(LAYOUT, 8, device), [1]) as ends:

        async def another_pattern(request):
            return dataclasses.replace(ends.owner.accept(request)[0], seed=b"another")

        with pytest.raises(Unavailable, match="wrong bytes"):
            await ends.reader.connect("127.0.0.1", another_pattern)
        assert "wrong bytes" in ends.reader.fault
        await ends.connect()
        assert not ends.reader.fault


async def test_a_pool_that_cannot_be_shared_says_why_and_still_reads(owner, device, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "memory_snapshot", list)
    async with Connector(KVPool(LAYOUT, 8, device), **AUTO) as reader:
        assert (await load(owner, reader)).transport == "ipc"
        assert "not from torch's allocator" in reader._core.stats().gpu_faults["ipc"]
        ipc = reader._core.transports.opened["ipc"]
        with pytest.raises(Unavailable, match="at the peer, the memory is not from torch's allocator"):
            ipc.accept(dataclasses.replace(ipc._here, process="another"))
    assert "not from torch's allocator" in warnings(caplog)[0]


async def test_a_peer_that_does_not_know_ipc_is_read_over_the_next(far, owner, reader):
    in_transports(far, owner, _forget_ipc)
    assert (await load(owner, reader)).transport != "ipc"
    assert reason(owner, reader).startswith("no ipc: at the peer, it does not know this transport")


async def test_peers_in_one_process_use_the_next_and_that_is_no_fault(device, reader, caplog):
    async with Connector(filled(device=device), **AUTO) as owner:
        assert (await load(owner, reader)).transport != "ipc"
        assert reason(owner, reader).startswith("no ipc: the peers are in one process")
    assert not warnings(caplog)


async def test_another_host_is_refused_before_it_gets_a_handle(reader):
    with pytest.raises(Unavailable, match="different hosts"):
        reader._core.transports.opened["ipc"].accept(IpcHandshakeRequest("another", "1"))


async def test_ipc_cannot_be_chosen_for_host_memory_or_with_staging(device):
    for pool, options, why in [
        (KVPool(LAYOUT, 1), {}, "the pool is not on a GPU"),
        (KVPool(LAYOUT, 1, device), {"force_staging": True}, "force_staging is set"),
    ]:
        with pytest.raises(Unavailable, match=why):
            async with Connector(pool, transport="ipc", **options):
                pass


@pytest.mark.parametrize("block", [-1, 1 << 20])
async def test_a_block_outside_the_owners_memory_reaches_no_kernel(far, device, block):
    async with far_ends(far, filled(device=device), KVPool(LAYOUT, 8, device), [1, block]) as ends:
        with pytest.raises(ProtocolError, match="no such blocks"):
            await (await ends.connect()).read(ends.read([3, 4]))
    assert untouched(ends.destination)


@pytest.mark.parametrize(
    "change",
    [{"bases": ((8, 16),) * 3}, {"bases": ()}, {"head_stride": 1 << 40}, {"nbytes": 1}, {"offset": -1}],
)
async def test_an_answer_that_makes_no_sense_is_refused(far, device, mappings, change):
    def changed(parts):
        return tuple(
            dataclasses.replace(each, **change) if change.keys() <= vars(each).keys() else each
            for each in parts
        )

    async with far_ends(far, filled(device=device), KVPool(LAYOUT, 8, device), [1]) as ends:

        async def handshake(request):
            reply, _ = ends.owner.accept(request)
            return dataclasses.replace(
                reply, geometries=changed(reply.geometries), allocations=changed(reply.allocations)
            )

        with pytest.raises(ProtocolError, match="ipc handshake"):
            await ends.reader.connect("127.0.0.1", handshake)
        assert not mappings


@pytest.mark.parametrize(("batch_pages", "gathers"), [(1000, 1), (25, 4)])
async def test_a_slice_is_one_gather_a_batch_however_many_allocations(
    far, device, monkeypatch, batch_pages, gathers
):
    layout = KVLayout(layers=24, kv_heads=2, head_dim=16, block_size=4)

    def by_layer(pool):
        return KVPool.wrap(layout, [pool.layer(layer).clone() for layer in range(layout.layers)])

    monkeypatch.setattr(copies, "BATCH_BYTES", batch_pages * layout.page_bytes * 5 // 4)
    source, destination = by_layer(filled(layout, 8, device=device)), by_layer(KVPool(layout, 8, device))
    async with far_ends(far, source, destination, [5, 2, 7, 0]) as ends:
        link = await ends.connect()
        with mock.patch.object(torch, "index_select", wraps=torch.index_select) as gather:
            await link.read(ends.read([1, 6, 3, 4]))
    assert gather.call_count == gathers
    assert same(source, [5, 2, 7, 0], destination, [1, 6, 3, 4])
    assert untouched(destination, apart_from=[1, 6, 3, 4])


async def test_a_cancelled_read_ends_only_with_its_kernels(far, device, monkeypatch):
    began, resume, copy = threading.Event(), threading.Event(), copies.PageCopier.copy

    def slow_copy(*arguments):
        began.set()
        resume.wait(60)
        copy(*arguments)

    async with far_ends(far, filled(device=device), KVPool(LAYOUT, 8, device), [1, 2]) as ends:
        link = await ends.connect()
        monkeypatch.setattr(copies.PageCopier, "copy", slow_copy)
        running, queued = (asyncio.create_task(link.read(ends.read([block], block))) for block in (0, 1))
        await until(began.is_set)
        running.cancel()
        queued.cancel()
        await asyncio.wait([queued])
        assert not running.done()
        resume.set()
        await asyncio.wait([running])
        assert same(ends.source, [1], ends.destination, [0])
    assert untouched(ends.destination, apart_from=[0])


async def test_a_copy_that_fails_goes_on_over_tcp(owner, reader, monkeypatch):
    await load(owner, reader)
    reader.pool.layer(0).zero_()
    synchronize(reader.pool.device)
    monkeypatch.setattr(copies.PageCopier, "copy", mock.Mock(side_effect=torch.OutOfMemoryError("no room")))
    assert (await load(owner, reader)).transport == "tcp"
    assert "the copy failed: no room" in reason(owner, reader)


@pytest.mark.system
async def test_an_owner_that_dies_confirms_nothing_and_its_memory_is_unmapped(device, reader, mappings):
    with FarProcess() as far:
        owner = FarConnector(far, filled(device=device), **AUTO)
        lease = await owner.offer([7], ready=False)
        loading = asyncio.create_task(reader.load(lease.manifest, [0]))
        lease.mark_ready(layers=1)
        await until(lambda: reader.bytes_read["ipc"])
        assert mappings
        far.process.kill()
        with pytest.raises(Error):
            await loading
        await until(lambda: not mappings)
