"""The transport on real verbs: its limits, its faults, and what it lets a peer do."""

import asyncio
import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from pdmesh import KVPool, ProtocolError, TransferError, Unavailable
from pdmesh.data.rdma import RdmaTransport, link, queues
from pdmesh.data.rdma.queues import Requester
from pdmesh.data.slots import key_hash, lease_token
from pdmesh.data.transport import Confirmation, Verdict
from tests.data.conformance import Ends
from tests.pools import LAYOUT, filled, open_descriptors, same, untouched
from tests.rdma.fabric import CUT, OWNER, READER, SLOW, WIDE, arrived, in_flight, link_set, verbs_objects

pytestmark = pytest.mark.rdma

EVERY_ATTRIBUTE = (1 << 21) - 1


@contextlib.asynccontextmanager
async def opened(layout=LAYOUT, blocks=32, **reader):
    """Two ends, and a lease of every block in reverse, so that no two pieces merge."""
    ends = Ends(filled(layout, blocks), KVPool(layout, blocks), range(blocks)[::-1])
    async with ends.stack:
        ends.owner = await RdmaTransport.open(ends.context(ends.source, OWNER))
        ends.stack.push_async_callback(ends.owner.close)
        ends.reader = await RdmaTransport.open(ends.context(ends.destination, READER | reader))
        ends.stack.push_async_callback(ends.reader.close)
        yield ends


def opened_nic(transport):
    return transport._nics[transport._nics.own[0]]


def with_a_wrong_key(reply):
    windows = (dataclasses.replace(reply.windows[0], key=1),)
    return dataclasses.replace(reply, paths=(dataclasses.replace(reply.paths[0], windows=windows),))


def altering_answers(ends, alter):
    accept = ends.owner.accept

    def altered(request):
        reply, disconnect = accept(request)
        return alter(reply), disconnect

    ends.owner.accept = altered


async def test_the_queue_pair_gets_the_lesser_limits_and_the_traffic_class():
    with link_set("rdma1", "mtu 1500", "mtu 9000"):
        async with opened(rdma_traffic_class=104) as ends:
            opened_nic(ends.owner).nic.max_reads_answered = 4
            connection = await ends.connect()
            (path,) = connection.paths
            assert len(path._queues._qps) == queues.QUEUE_PAIRS
            for qp in path._queues._qps:
                attr, _ = qp.query(EVERY_ATTRIBUTE)
                assert (path.port.mtu, 128 << attr.path_mtu) == (4096, 1024)
                assert (attr.max_rd_atomic, attr.ah_attr.traffic_class) == (4, 104)
                assert attr.qp_access_flags == 0  # the owner cannot read back through it
            await connection.read(ends.read(range(32)))
    assert same(ends.source, ends.blocks, ends.destination, range(32))


async def test_the_partition_and_the_service_level_reach_the_queue_pair():
    """Soft-RoCE has one P_Key and forgets the service level, so this looks at what it is given."""
    given = []
    async with opened(rdma_pkey=0xFFFF, rdma_service_level=5) as ends:
        await (await ends.connect()).read(ends.read([0]))
        port = dataclasses.replace(ends.reader._nics.own[0], pkey_index=3)
        with contextlib.closing(Requester(opened_nic(ends.reader).nic, port, count=1)) as requester:
            requester._qps = [SimpleNamespace(to_rts=given.append)]
            requester.connect(requester.info)
    assert [(attr.pkey_index, attr.ah_attr.sl) for attr in given] == [(3, 5)]


async def test_the_owners_slots_say_whether_a_lease_still_holds():
    confirmation = Confirmation(lease_token("a lease", 0), b"")
    async with opened() as ends:
        connection, slots = await ends.connect(), ends.owner._context.slots
        slots.publish(confirmation.token)
        slots.publish_entry(key_hash("a key"), b"a manifest")
        assert await connection.find(key_hash("a key")) == b"a manifest"
        for verdict in Verdict.INTACT, Verdict.UNKNOWN:
            assert await connection.read_and_confirm(ends.read(range(32)), confirmation) == verdict
            assert await connection.confirm(confirmation) == verdict
            slots.withdraw(confirmation.token)
    assert same(ends.source, ends.blocks, ends.destination, range(32))


async def test_a_shallow_queue_and_a_short_message_limit_are_kept_to(monkeypatch):
    posted, post = [], Requester.post
    monkeypatch.setattr(queues, "QUEUE_DEPTH", 7)  # Soft-RoCE does refuse a request beyond the depth
    monkeypatch.setattr(
        Requester, "post", lambda *args: (posted.append(max(args[2][0].lengths)), post(*args))
    )
    async with opened(WIDE) as ends:
        opened_nic(ends.owner).nic.max_message = 10_000
        await (await ends.connect()).read(ends.read(range(32)))
    assert max(posted) == 10_000
    assert same(ends.source, ends.blocks, ends.destination, range(32))


async def test_a_cancelled_read_waits_for_what_is_posted_and_posts_no_more(wire, monkeypatch):
    monkeypatch.setattr(link, "GRACE_SECONDS", 600)  # what is posted takes longer than the usual grace
    monkeypatch.setattr("pdmesh.data.rdma.path.MIN_POSTED_BYTES", 2 << 20)
    monkeypatch.setattr("pdmesh.data.rdma.path.POSTED_SECONDS", 0)
    async with opened(WIDE, 128) as ends:
        connection = await ends.connect()
        wire.shape(SLOW)
        reading = await in_flight(connection.read(ends.read(range(128))), ends.destination)
        reading.cancel()
        await asyncio.wait([reading])
        assert arrived(ends.destination) < 128
        ends.destination.layer(0).zero_()
        await wire.emptied()
        await connection.read(ends.read([0]))
    assert untouched(ends.destination, apart_from=[0])


async def test_an_abort_stops_the_bytes_that_are_on_the_wire(wire):
    async with opened(WIDE, 128) as ends:
        connection = await ends.connect()
        wire.shape(SLOW)
        reading = await in_flight(connection.read(ends.read(range(128))), ends.destination)
        connection.abort()
        with pytest.raises(TransferError):
            await reading
        assert arrived(ends.destination) < 128
        ends.destination.layer(0).zero_()
        await wire.emptied()
        assert untouched(ends.destination)


async def test_a_silent_link_breaks_itself(wire):
    async with opened(silence_seconds=0.3) as ends:
        connection = await ends.connect()
        wire.shape(CUT)
        with pytest.raises(TransferError, match=r"no read completed for 0\.3 s"):
            await connection.read(ends.read([0]))
        assert connection.broken


async def test_a_reader_that_was_hung_up_on_reads_nothing_more():
    async with opened() as ends:
        disconnects = contextlib.AsyncExitStack()
        disconnects.push_async_callback = ends.stack.push_async_callback  # the link itself stays open
        connection = await ends.connect(disconnects)
        await disconnects.aclose()
        with pytest.raises(TransferError, match="retry"):
            await connection.read(ends.read([0]))
    assert untouched(ends.destination)


async def test_a_block_outside_the_pool_is_refused_and_the_link_lives_on():
    async with opened() as ends:
        connection = await ends.connect()
        with pytest.raises(ProtocolError, match="outside the registered memory"):
            await connection.read(ends.read([0])._replace(blocks=np.array([32])))
        await connection.read(ends.read([0]))
    assert same(ends.source, [31], ends.destination, [0])


async def test_memory_that_is_only_read_into_is_not_open_to_peers():
    async with opened() as ends:
        (inbox,) = ends.context(ends.destination, OWNER).regions
        context = ends.context(ends.source, OWNER)
        ends.owner = await RdmaTransport.open(dataclasses.replace(context, regions=[*context.regions, inbox]))
        ends.stack.push_async_callback(ends.owner.close)
        connection = await ends.connect()
        nic = opened_nic(ends.owner)
        assert [window.address for window in nic.shared] == [context.regions[0].address]
        connection.paths[0]._theirs[0] = (
            nic.registrations[1].remote.key,
            inbox.address - nic.shared[0].address,
        )
        with pytest.raises(TransferError, match="remote access"):
            await connection.read(ends.read([0]))


@pytest.mark.parametrize(
    ("alter", "why"),
    [
        (lambda reply: dataclasses.replace(reply, token=bytes(16)), "the wrong bytes came"),
        (with_a_wrong_key, "remote access"),
    ],
    ids=["token", "key"],
)
async def test_a_link_that_fails_its_proof_is_unavailable(alter, why):
    async with opened() as ends:
        altering_answers(ends, alter)
        with pytest.raises(Unavailable, match=why):
            await ends.connect()


async def test_links_that_end_in_any_way_leave_nothing_behind():
    async def refuse(request):
        raise Unavailable("no")

    async with opened() as ends:
        before = open_descriptors(), verbs_objects()
        for turn in range(10):
            async with contextlib.AsyncExitStack() as stack:
                connection = await ends.connect(stack)
                reading = asyncio.create_task(connection.read(ends.read(range(32))))
                await (reading if turn % 2 else asyncio.sleep(0))
            await asyncio.gather(reading, return_exceptions=True)
            with pytest.raises(Unavailable):
                await ends.reader.connect("127.0.0.1", refuse)
        assert (open_descriptors(), verbs_objects()) == before


async def test_a_closed_transport_refuses_instead_of_crashing():
    async with opened() as ends:

        async def closing_handshake(request):
            reply, _ = ends.owner.accept(request)
            await ends.reader.close()
            return reply

        for _ in range(2):
            with pytest.raises(Unavailable, match="is closed"):
                await ends.reader.connect("127.0.0.1", closing_handshake)
