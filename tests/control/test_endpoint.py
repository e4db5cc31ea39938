import asyncio
import contextlib

import msgspec
import pytest
import zmq
import zmq.asyncio

from pdmesh import (
    ConfigError,
    Error,
    InvalidRequest,
    KVLayout,
    Mismatch,
    Overloaded,
    ProtocolError,
    Timeout,
    Unavailable,
)
from pdmesh.address import Address
from pdmesh.control import messages
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import Method
from tests.pools import open_descriptors
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

ECHO = Method("echo", bytes, bytes)
COUNT = Method("count", int, int)
HANG = Method("hang", str, str)


class Service:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.hanging = set()
        endpoint.server.answer(ECHO, lambda session, data: data)
        endpoint.server.stream(COUNT, self.count)
        endpoint.server.stream(HANG, self.hang)

    async def count(self, session, stop):
        for number in range(abs(stop)):
            yield number
            await asyncio.sleep(0)
        if stop < 0:
            raise Overloaded("too many") if stop == -2 else KeyError("a private detail")

    async def hang(self, session, name):
        self.hanging.add(name)
        try:
            yield name
            await asyncio.Event().wait()
        finally:
            self.hanging.remove(name)


@contextlib.asynccontextmanager
async def serving(host="127.0.0.1", port=0, **hello):
    async with Endpoint(**hello) as endpoint:
        service = Service(endpoint)
        service.address = endpoint.server.listen(Address(host, port))
        yield service


@pytest.fixture
async def service():
    async with serving() as service:
        yield service


@pytest.fixture
async def caller():
    async with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
async def peer(service, caller):
    return await caller.connect(service.address)


async def collect(peer, stop):
    with peer.open(COUNT, stop) as replies:
        return [number async for number in replies]


async def test_many_calls_share_one_connection_and_keep_their_replies_apart(service, caller):
    peers = await asyncio.gather(*(caller.connect(service.address) for _ in range(5)))
    streams = await asyncio.gather(*(collect(peers[0], stop) for stop in range(200)))
    assert streams == [list(range(stop)) for stop in range(200)]
    assert len(set(peers)) == len(service.endpoint.server.sessions) == 1


@pytest.mark.parametrize(("bound", "dialled"), [("::1", "::1"), ("127.0.0.1", "localhost")])
async def test_ipv6_and_host_names_work(caller, bound, dialled):
    async with serving(bound) as service:
        peer = await caller.connect(service.address._replace(host=dialled))
        assert await peer.call(ECHO, b"x") == b"x"


async def test_an_error_keeps_its_type_and_names_the_peer_and_the_stage(service, peer):
    with peer.open(COUNT, -2) as replies:
        assert [await replies.one(), await replies.one()] == [0, 1]
        with pytest.raises(Overloaded, match="too many") as caught:
            await replies.one()
    assert (caught.value.peer, caught.value.stage) == (str(service.address), "count")


async def test_a_bug_in_a_handler_fails_only_its_call(peer):
    with pytest.raises(Error, match=r"internal error \(KeyError\)") as caught:
        await collect(peer, -1)
    assert "private" not in str(caught.value)
    assert await collect(peer, 2) == [0, 1]


async def test_an_unknown_method_or_a_wrong_type_is_a_protocol_error(peer):
    with pytest.raises(ProtocolError, match="does not serve 'absent'"):
        await peer.call(Method("absent", int, int), 1)
    with pytest.raises(ProtocolError, match="Expected `int`"):
        await peer.call(COUNT, "one")


async def test_leaving_a_call_cancels_its_handler_even_one_that_has_not_begun(service, peer):
    with peer.open(HANG, "begun") as replies:
        await replies.one()
    with peer.open(HANG, "overtaken"):
        pass
    await peer.call(ECHO, b"")
    (session,) = service.endpoint.server.sessions.values()
    await until(lambda: not service.hanging and not session.streams)


async def test_a_budget_ends_the_call_at_both_ends(service, peer, monkeypatch):
    monkeypatch.setattr(peer, "send", lambda frame: None)  # no cancel reaches the server
    with peer.open(HANG, "late", timeout=0.05) as replies, pytest.raises(Timeout):
        [_ async for _ in replies]
    await peer.call(ECHO, b"")
    await until(lambda: not service.hanging, seconds=5)


async def test_a_caller_that_goes_away_has_its_handlers_cancelled(service):
    async with Endpoint() as caller:
        await (await caller.connect(service.address)).open(HANG, "orphan").one()
    await until(lambda: not service.hanging and not service.endpoint.server.sessions)


async def test_silence_ends_calls_at_both_ends_and_the_next_call_reconnects():
    async with serving(silence_seconds=1) as service, Endpoint(silence_seconds=1) as caller:
        with Relay(service.address.port) as relay:
            address = service.address._replace(host=RELAY_HOST)
            with (await caller.connect(address)).open(HANG, "cut off") as replies:
                await replies.one()
                relay.hold()
                with pytest.raises(Timeout, match="silent"):
                    await replies.one()
            await until(lambda: not service.hanging)
            relay.resume()
            assert await (await caller.connect(address)).call(ECHO, b"x") == b"x"


async def test_heartbeats_keep_a_quiet_call_alive_for_the_less_patient_end():
    async with serving(silence_seconds=600) as service, Endpoint(silence_seconds=1) as caller:
        peer = await caller.connect(service.address)
        with peer.open(HANG, "quiet", timeout=1.5) as replies, pytest.raises(Timeout, match=r"1\.5 s"):
            [_ async for _ in replies]
        assert not peer.failure


async def test_a_restarted_peer_has_a_new_epoch_and_a_dead_one_fails_at_once(caller):
    port = free_port()
    async with serving(port=port) as service:
        first = await caller.connect(service.address)
        replies = first.open(HANG, "lost")
        await replies.one()
    with pytest.raises(Unavailable, match="shutting down"):
        await replies.one()
    with pytest.raises(Unavailable, match="nothing listens"):
        await caller.connect(service.address)
    async with serving(port=port):
        assert (await caller.connect(service.address)).hello.epoch != first.hello.epoch


async def test_the_hello_takes_the_highest_shared_version_or_names_both_ranges(caller):
    async with serving(versions=(1, 3)) as newer, serving(versions=(3, 4)) as too_new:
        assert caller.hello.version_with((await caller.connect(newer.address)).hello) == 2
        with pytest.raises(Mismatch, match=r"protocol differs: versions \(1, 2\) here, \(3, 4\) at the peer"):
            await caller.connect(too_new.address)
        assert not too_new.endpoint.server.sessions


async def test_both_ends_keep_the_version_that_they_agreed_on():
    async with serving(versions=(1, 3)) as service, Endpoint(versions=(1, 2)) as caller:
        peer = await caller.connect(service.address)
        (session,) = service.endpoint.server.sessions.values()
        assert (peer.version, session.version) == (2, 2)
        assert await peer.call(Method("echo", bytes, bytes, since=2), b"x") == b"x"
        with pytest.raises(Mismatch, match="echo needs version 3, and the peer shares only 2"):
            await peer.call(Method("echo", bytes, bytes, since=3), b"x")


SMALL = KVLayout(layers=1, kv_heads=1, head_dim=8)
STAGE = KVLayout(layers=1, kv_heads=1, head_dim=8, total_layers=2)


@pytest.mark.parametrize("layouts", [{"": STAGE}, {"full": SMALL}])
async def test_what_version_1_cannot_express_is_refused_to_it_in_both_directions(layouts):
    async with serving(layouts=layouts) as new, serving(layout=SMALL, versions=(1, 1)) as old:
        for caller, server in ((new, old), (old, new)):
            with pytest.raises(Mismatch, match=r"protocol differs.*upgrade the older end"):
                await caller.endpoint.connect(server.address)


async def test_groups_keep_their_order_and_those_that_both_ends_have_are_compared(caller):
    layouts = {"window": SMALL, "full": STAGE, "state": SMALL}
    async with serving(layouts=layouts) as service:
        theirs = (await caller.connect(service.address)).hello
    assert list(theirs.layouts.items()) == list(layouts.items())
    for ours, complaint in [
        ({"other": STAGE, "state": SMALL}, None),
        ({"window": SMALL, "full": SMALL}, "group 'full': total_layers differs: 1 here, 2 at the peer"),
        ({"": SMALL}, r"groups differ: a lone pool here, \['window', 'full', 'state'\] at the peer"),
    ]:
        async with Endpoint(layouts=ours) as endpoint:
            with pytest.raises(Mismatch, match=complaint) if complaint else contextlib.nullcontext():
                endpoint.hello.check_kv(theirs)


async def test_a_lone_pools_hello_has_no_groups():
    async with Endpoint(layouts={"": SMALL}) as endpoint:
        sent = msgspec.msgpack.decode(messages.encode(endpoint.hello))
    assert (sent["versions"], sent["layout"]["layers"], "groups" in sent) == ([1, 2], 1, False)


@pytest.mark.parametrize("names", [["", "full"], [1], ["x" * 129], list(map(str, range(257)))])
def test_groups_that_no_peer_would_accept_are_refused(names):
    with pytest.raises(ConfigError, match="group"):
        Endpoint(layouts=dict.fromkeys(names, SMALL))


@pytest.mark.parametrize("checking", ["caller", "server"])
async def test_either_end_refuses_a_kv_method_between_unlike_models(checking):
    layout = KVLayout(layers=1, kv_heads=1, head_dim=8)
    served, called = (Method("kv", int, int, needs_same_kv=checking == end) for end in ("server", "caller"))
    async with (
        serving(layout=layout, model_id="a") as service,
        Endpoint(layout=layout, model_id="b") as caller,
    ):
        service.endpoint.server.answer(served, lambda session, number: number)
        peer = await caller.connect(service.address)
        with pytest.raises(Mismatch, match="model_id differs"):
            await peer.call(called, 1)
        assert await peer.call(ECHO, b"x") == b"x"


async def test_an_oversized_message_fails_alone(peer, monkeypatch):
    monkeypatch.setattr(messages, "MAX_FRAME_BYTES", 1000)
    with pytest.raises(InvalidRequest, match="over the limit"):
        await peer.call(ECHO, bytes(1000))
    assert await peer.call(ECHO, b"x") == b"x"


@pytest.mark.parametrize(
    ("frames", "answer"),
    [
        ([b"junk"], "goodbye"),
        ([b"\x81\xa1x" + b"\x91" * 100_000], "goodbye"),
        ([b"", b"two frames"], "goodbye"),
        ([msgspec.msgpack.encode({"type": "cancel", "id": 1})], "goodbye"),
        ([msgspec.msgpack.encode({"type": "hello", "epoch": "e", "layout": {"layers": 0}})], "goodbye"),
        ([msgspec.msgpack.encode({"type": "hello", "epoch": "e", "from a later version": 1})], "hello"),
    ],
    ids=["junk", "deep", "multipart", "no hello", "bad layout", "unknown field"],
)
async def test_junk_is_refused_and_the_server_serves_on(service, peer, frames, answer):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as sock:
        sock.linger = 0
        sock.connect(f"tcp://{service.address}")
        await sock.send_multipart(frames)
        assert msgspec.msgpack.decode(await sock.recv())["type"] == answer
    assert await peer.call(ECHO, b"x") == b"x"


async def test_a_port_in_use_or_of_another_kind_says_so(service, caller):
    with pytest.raises(ConfigError, match="in use"):
        caller.server.listen(service.address)
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as other:
        with pytest.raises(Unavailable, match="is this a pdmesh control port"):
            await caller.connect(Address(*other.sockets[0].getsockname()))


async def test_failed_connections_leave_no_descriptor_behind(caller, peer):
    before, address = open_descriptors(), Address("127.0.0.1", free_port())
    for _ in range(100):
        with pytest.raises(Unavailable):
            await caller.connect(address)
    await until(lambda: open_descriptors() <= before)
