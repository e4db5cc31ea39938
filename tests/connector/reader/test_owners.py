"""Links that go down, are refused at once, and heal with no load; and calls on a lost connection."""

import asyncio
import contextlib

import pytest

from pdmesh import Connector, KVPool, Manifest, Timeout, TransferError, Unavailable
from pdmesh.address import Address
from pdmesh.connector.reader import health, owners
from pdmesh.control.messages import Method
from pdmesh.data import tcp
from pdmesh.data.transport import ThreadedLink
from pdmesh.threads import THREAD_LIMITS
from tests.connector.conformance import connected
from tests.connector.reader.test_faults import relayed, stall
from tests.pools import LAYOUT, filled, same
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

SILENCE = 0.4


def down(decode):
    return decode._core.owners.down()


@pytest.fixture
def no_probes(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PROBE_SECONDS", 600)


@pytest.fixture
def links_made(monkeypatch):
    made, connect = [], tcp.TcpTransport.connect

    def counted(*arguments):
        made.append(1)
        return connect(*arguments)

    monkeypatch.setattr(tcp.TcpTransport, "connect", counted)
    return made


@pytest.mark.usefixtures("no_probes")
@pytest.mark.parametrize("linked", [True, False])
async def test_a_silent_data_port_costs_all_its_loads_one_silence_and_later_ones_none(linked, links_made):
    async with relayed(silence_seconds=SILENCE) as (prefill, decode, control, data):
        data.hold(after=1000 if linked else 0)
        if not linked:
            control.reset()
        leases = [await prefill.offer([block, block + 8]) for block in range(8)]
        loads = [decode.load(lease.manifest, lease.manifest.blocks) for lease in leases]
        for failure in await asyncio.gather(*loads, return_exceptions=True):
            assert isinstance(failure, Unavailable)
            assert "the link is down" in failure.message
            assert f"no byte came for {SILENCE} s" in failure.message
        assert len(links_made) == (1 if linked else 2)

        control.reset()
        await decode.release((await prefill.offer([1])).manifest)  # over a new connection
        lease = await prefill.offer([1], key="request")
        for manifest in (lease.manifest, Manifest(address=prefill.address, key="never offered")):
            with pytest.raises(Unavailable, match="the link is down"):
                await decode.load(manifest, [0])
        assert await lease.wait() == "released"
        assert len(links_made) == (1 if linked else 2)


async def test_a_link_heals_with_no_load():
    async with relayed(silence_seconds=SILENCE) as (prefill, decode, _, data):
        with pytest.raises(Unavailable, match="the link is down"):
            await (await stall(data, decode, await prefill.offer([7, 3]), [1, 2]))
        assert decode._core.stats().links[prefill.address].down
        data.resume()
        await until(lambda: not down(decode))
        await decode.load((await prefill.offer([7, 3])).manifest, [1, 2])
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.usefixtures("no_probes")
async def test_an_owner_that_was_silent_while_nothing_waited_for_it_is_read_at_once():
    async with relayed(silence_seconds=SILENCE) as (prefill, decode, control, _):
        peer = await decode._endpoint.connect(Address.parse(prefill.address))
        control.hold()
        await peer.ended
        control.resume()
        await decode.load((await prefill.offer([7, 3])).manifest, [1, 2])
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_load_that_can_have_no_thread_fails_at_once_and_names_the_limit(transport, monkeypatch):
    init, links = ThreadedLink.__init__, []

    def short_of_threads(link, *arguments):  # it has one to connect with, and can start none for large reads
        init(link, *arguments)
        link._medium._start_thread = no_thread
        links.append(link)

    def no_thread():
        raise RuntimeError(f"can't start new thread (see {THREAD_LIMITS})")

    monkeypatch.setattr("pdmesh.data.transport.SMALL_BYTES", 0)
    async with connected(None, None, {}, {"transport": transport}) as (prefill, decode):
        with monkeypatch.context() as patch:
            patch.setattr(ThreadedLink, "__init__", short_of_threads)
            with pytest.raises(TransferError, match="ulimit -u"):
                await decode.load((await prefill.offer([7])).manifest, [0], timeout=5)
        assert len(links) == owners.MAX_ATTEMPTS
        await decode.load((await prefill.offer([7])).manifest, [0])


async def test_a_silence_is_noticed_though_every_load_gives_up_sooner(monkeypatch):
    monkeypatch.setattr("pdmesh.data.transport.GRACE_SECONDS", 0)
    async with relayed(silence_seconds=SILENCE) as (prefill, decode, _, data):
        loading = await stall(data, decode, await prefill.offer([7, 3]), [1, 2])
        loading.cancel()
        await until(lambda: down(decode), seconds=10)


@pytest.mark.usefixtures("no_probes")
async def test_a_data_port_that_refuses_is_down_until_its_owner_restarts(links_made):
    port = free_port()
    where = {"listen": f"127.0.0.1:{port}", "advertise": RELAY_HOST, "data_port": free_port()}
    async with Connector(KVPool(LAYOUT, 8), transport="tcp") as decode:
        with Relay(port):
            async with Connector(filled(), **where) as prefill:
                for _ in range(3):
                    with pytest.raises(Unavailable, match="the link is down: cannot reach the data port"):
                        await decode.load((await prefill.offer([7])).manifest, [0])
                assert len(links_made) == 2
            with Relay(where["data_port"]):
                async with Connector(filled(), **where) as prefill:
                    await decode.load((await prefill.offer([7])).manifest, [0])
                    assert not down(decode)


async def test_an_owner_that_stays_silent_is_forgotten_and_so_is_the_oldest_of_too_many(monkeypatch):
    monkeypatch.setattr(owners, "FORGET_SECONDS", 0)
    monkeypatch.setattr(owners, "MAX_OWNERS", 2)
    async with relayed(silence_seconds=SILENCE) as (prefill, decode, control, _):
        control.hold()
        lease = await prefill.offer([7], ready=False)
        with pytest.raises(Timeout, match="silent"):
            await decode.load(lease.manifest, [0])
        await until(lambda: down(decode))
        await until(lambda: not down(decode))
        lease.cancel()
        control.resume()
        for port in range(1, 6):
            decode._core.owners.health(Address("127.0.0.1", port))
        assert [address.port for address in decode._core.owners._remotes] == [4, 5]


@pytest.mark.parametrize(("lost", "calls"), [("before its reply", 2), ("after its reply", 1), ("refused", 1)])
async def test_a_call_is_repeated_only_if_its_connection_is_lost_before_it_has_a_reply(lost, calls):
    method, served = Method("count", int, int), []
    async with relayed() as (prefill, decode, control, _):

        async def serve(session, request):
            served.append(request)
            if lost == "refused":
                raise Unavailable("it is draining")
            if lost == "before its reply" and len(served) == 1:
                control.reset()
            else:
                yield len(served)
            await asyncio.Event().wait()

        prefill._endpoint.server.stream(method, serve)
        with contextlib.nullcontext() if lost == "before its reply" else pytest.raises(Unavailable):
            async with decode._core.owners.call(Address.parse(prefill.address), method, 0, 60) as (_, rest):
                if lost == "after its reply":
                    control.reset()
                    await rest.one()
    assert len(served) == calls
