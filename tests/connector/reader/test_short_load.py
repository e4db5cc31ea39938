"""Loads that are confirmed in the data path and released one way, and the short way for one slice."""

import asyncio
import sys
import threading

import pytest

from pdmesh import Connector, InvalidRequest, KVPool, LeaseLost, Manifest, ProtocolError, SyncConnector
from pdmesh.connector import protocol
from pdmesh.connector.manifest import ManifestMessage
from pdmesh.connector.reader import lease_pump
from pdmesh.data import iovec, shm
from pdmesh.data.mailbox import Mailbox
from pdmesh.data.slots import LeaseSlots
from pdmesh.data.tcp.link import TcpLink
from tests.connector.conformance import connected
from tests.connector.reader.test_faults import relayed
from tests.pools import LAYOUT, filled, refill, same
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")
transports = pytest.mark.parametrize("transport", ["tcp", "shm"])


async def warm(prefill, decode):
    lease = await prefill.offer([0])
    await decode.load(lease.manifest, [0])
    await lease.wait()


def named(lease, by_key):
    manifest = lease.manifest
    return Manifest(address=manifest.address, key=manifest.key) if by_key else manifest


@transports
@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("staged", [False, True])
async def test_one_slice_takes_no_call_and_no_task(calls, monkeypatch, transport, by_key, staged):
    async with connected(reader={"transport": transport, "force_staging": staged}) as (prefill, decode):
        await warm(prefill, decode)
        lease, tasks = await prefill.offer([7, 3, 9], key="request"), []
        calls.clear()
        with monkeypatch.context() as patch:
            create = asyncio.create_task
            patch.setattr(asyncio, "create_task", lambda work: (tasks.append(work), create(work))[1])
            done = await decode.load(named(lease, by_key), [1, 2], skip=1)
        assert (await lease.wait(), lease.arrived, lease.confirmed, lease.declined) == ("released", 1, 1, 0)
    if by_key and staged and transport == "tcp":  # its pages need a slot, so it asks for the manifest first
        assert calls == {"find": 1}
    else:
        assert (calls, tasks) == ({}, [])
    assert (done.transport, done.staged) == (transport, staged)
    assert decode.bytes_read[transport] == 3 * LAYOUT.block_bytes
    assert same(prefill.pool, [3, 9], decode.pool, [1, 2])


@transports
@pytest.mark.parametrize("by_key", [False, True])
async def test_the_release_call_confirms_what_the_slots_cannot(calls, monkeypatch, transport, by_key):
    async with connected(reader={"transport": transport}) as (prefill, decode):
        await warm(prefill, decode)
        attached = await prefill.offer([7], key="attached", attachment=b"first token")
        assert (await decode.load(named(attached, by_key), [1])).attachment == b"first token"
        monkeypatch.setattr(LeaseSlots, "publish", lambda *_: None)  # as when a bucket is full
        await decode.load(named(await prefill.offer([3], key="crowded"), by_key), [2])
    assert calls == {"link": 1, "release": 2}
    assert decode.bytes_read[transport] == 3 * LAYOUT.block_bytes
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@transports
@pytest.mark.parametrize("by_key", [False, True])
async def test_a_lease_that_is_too_short_or_not_ready_goes_the_long_way(transport, by_key):
    async with connected(reader={"transport": transport}) as (prefill, decode):
        await warm(prefill, decode)
        with pytest.raises(InvalidRequest, match="has 1 blocks"):
            await decode.load(named(await prefill.offer([7], key="short"), by_key), [1, 2])
        lease = await prefill.offer([7], key="late", ready=False)
        loading = asyncio.create_task(decode.load(named(lease, by_key), [1]))
        assert await lease.wait_for_reader()
        assert not loading.done()
        await asyncio.to_thread(lease.mark_ready)
        await loading
    assert same(prefill.pool, [7], decode.pool, [1])


@pytest.fixture
def lost_mail(monkeypatch):
    monkeypatch.setattr(Mailbox, "send", lambda *_: True)


async def test_a_release_that_is_lost_ends_in_a_lapse(lost_mail):
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7])
        await decode.load(lease.manifest, [0])
        await decode.release((await prefill.offer([1])).manifest)  # a round trip behind it
        assert lease.outcome is None
        lease._offer.record.deadline = 0
        prefill._core.owner._expire_when_due(lease._offer)
        assert await lease.wait() == "expired"
    assert same(prefill.pool, [7], decode.pool, [0])


@pytest.mark.parametrize("by_key", [False, True])
async def test_a_second_load_does_not_overtake_the_first_ones_release(lost_mail, by_key):
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7], key="request")
        await decode.load(named(lease, by_key), [0])
        with pytest.raises(LeaseLost):
            await decode.load(named(lease, by_key), [1])
        assert (lease.outcome, lease.confirmed) == ("released", 1)


@transports
@pytest.mark.parametrize("ending", ["revoke", "lapse"])
async def test_a_release_that_has_arrived_counts_before_the_owner_ends_the_lease(transport, ending):
    async with Connector(filled()) as prefill:
        leases = [await prefill.offer([block]) for block in range(3)]
        with SyncConnector(KVPool(LAYOUT, 4), transport=transport, silence_seconds=600) as decode:
            await asyncio.wrap_future(decode.load(leases.pop().manifest, [0]))
            for lease in leases:  # the owner's loop stands still meanwhile
                decode.load(lease.manifest, [1]).result()
            for lease in reversed(leases):
                if ending == "revoke":
                    lease.cancel()
                else:
                    lease._offer.record.deadline = 0
                    prefill._core.owner._expire_when_due(lease._offer)
                assert (lease.outcome, lease.confirmed) == ("released", 1)


async def test_an_offer_that_is_found_must_have_its_owners_groups():
    async with connected(reader={"transport": "tcp"}) as (prefill, decode):
        await warm(prefill, decode)

        async def find(session, key):
            yield ManifestMessage(address=prefill.address, key=key, epoch=epoch, lease="0" * 32, ready=True)

        epoch = prefill._endpoint.hello.epoch
        prefill._endpoint.server.stream(protocol.FIND, find)
        with pytest.raises(LeaseLost, match="another layout"):
            await decode.load(Manifest(address=prefill.address, key="request"), [1])


async def test_a_reader_writes_to_no_socket_but_a_mailbox():
    async with connected(reader={"transport": "shm"}) as (prefill, decode):
        prefill._core.transports.opened["shm"]._mailbox.name = b"\0another-program-of-this-test"
        with pytest.raises(ProtocolError, match="bad mailbox"):
            await warm(prefill, decode)


@pytest.mark.parametrize("carrier", ["tcp", "shm", "control"])
async def test_a_reader_that_closes_at_once_still_releases(monkeypatch, carrier):
    if carrier == "control":  # as over RDMA, or from another network namespace
        monkeypatch.setattr(Mailbox, "send", lambda *_: False)
    async with Connector(filled(), lease_seconds=600) as prefill:
        async with Connector(KVPool(LAYOUT, 4), transport="tcp" if carrier == "tcp" else "shm") as decode:
            await warm(prefill, decode)
            lease = await prefill.offer([7])
            await decode.load(lease.manifest, [1])
        assert (await lease.wait(), lease.confirmed) == ("released", 1)


async def test_the_loop_makes_one_short_copy_in_a_turn_and_none_after_a_stall(monkeypatch):
    on_loop, read = [], iovec.read_process

    def noted(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        read(*arguments)

    async def load(*blocks):
        on_loop.clear()
        manifests = [(await prefill.offer([block])).manifest for block in blocks]
        await asyncio.gather(*map(decode.load, manifests, ([block] for block in blocks)))
        return on_loop

    monkeypatch.setattr(shm, "STALL_SECONDS", 600)
    async with connected() as (prefill, decode):
        await warm(prefill, decode)
        monkeypatch.setattr(iovec, "read_process", noted)
        assert await load(1, 2, 3) == [True, False, False]
        with monkeypatch.context() as patch:
            patch.setattr(shm, "SMALL_BYTES", LAYOUT.block_bytes - 1)
            assert await load(4) == [False]
        monkeypatch.setattr(shm, "STALL_SECONDS", -1)
        assert await load(5) == [True]
        assert await load(6) == [False]
    assert same(prefill.pool, range(7), decode.pool, range(7))


@pytest.mark.parametrize("by_key", [False, True])
async def test_a_slow_short_load_renews_its_lease(monkeypatch, by_key):
    monkeypatch.setattr(lease_pump, "FIRST_RENEWAL_SECONDS", 0)
    async with relayed() as (prefill, decode, _, data):
        lease = await prefill.offer([7, 3], key="request")
        deadline = lease._offer.record.deadline
        data.hold(after=1000)
        loading = asyncio.create_task(decode.load(named(lease, by_key), [1, 2], timeout=600))
        await until(lambda: lease._offer.record.deadline > deadline)
        data.resume()
        await loading
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.parametrize("way", ["short", "by key", "in slices"])
async def test_a_load_survives_the_loss_of_its_confirmation(monkeypatch, way):
    confirm = TcpLink._confirm

    def lose_the_answer(*arguments):
        confirm(*arguments)
        assert lease.wait_sync() == "released"
        refill(prefill.pool, seed=1)
        control.reset()
        raise ConnectionResetError

    async with relayed() as (prefill, decode, control, _):
        monkeypatch.setattr(TcpLink, "_confirm", lose_the_answer)
        if way == "in slices":
            monkeypatch.setattr(TcpLink, "slice_bytes", LAYOUT.block_bytes)
        lease = await prefill.offer([7, 3], key="request")
        await decode.load(named(lease, way == "by key"), [1, 2])
        assert same(filled(), [7, 3], decode.pool, [1, 2])
        with pytest.raises(LeaseLost):
            await decode.load(lease.manifest, [1, 2])


async def test_the_answer_to_a_read_that_never_began_is_not_taken_for_the_next():
    async with connected(reader={"transport": "tcp", "streams": 1}) as (prefill, decode):
        await warm(prefill, decode)
        (peer,) = decode._endpoint._peers.values()
        gate = threading.Event()
        decode._core.owners.links.settled(peer).link._small.submit(gate.wait)
        loading = asyncio.create_task(decode.load((await prefill.offer([7])).manifest, [1]))
        await asyncio.sleep(0)
        loading.cancel()
        await asyncio.wait([loading])
        gate.set()
        await decode.load((await prefill.offer([3])).manifest, [2])
    assert same(prefill.pool, [3], decode.pool, [2])


async def test_a_message_without_a_password_or_of_another_method_is_refused():
    async with connected() as (prefill, decode):
        await warm(prefill, decode)
        lease = await prefill.offer([7])
        release = protocol.RELEASE.notification(protocol.Release(lease.manifest.lease))
        mailbox = prefill._core.transports.opened["shm"]._mailbox
        (password,) = mailbox._senders
        assert mailbox.send(mailbox.name, bytes(16), release)
        for junk in (b"junk", protocol.RENEW.notification(protocol.Renew(lease.manifest.lease, 1))):
            assert mailbox.send(mailbox.name, password, junk)
        await until(lambda: prefill._core.stats().rejected == {"control": 2, "data": 1})
        assert (lease.outcome, lease.arrived) == (None, 0)
        assert mailbox.send(mailbox.name, password, release)
        assert await lease.wait() == "released"
