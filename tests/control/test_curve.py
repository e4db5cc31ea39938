import asyncio
import contextlib
import itertools
import logging

import pytest
import zmq

from pdmesh import Timeout, Unauthorized, Unavailable
from pdmesh.address import Address
from pdmesh.control import curve, messages
from pdmesh.control import sockets as wire
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Keys
from tests.control.test_endpoint import ECHO, serving
from tests.pools import open_descriptors
from tests.relay import RELAY_HOST, Relay
from tests.waiting import until

OLD, NEW = "the old secret", "the new secret"
STAGES = [[OLD], [OLD, NEW], [NEW, OLD], [NEW]]


async def echo(address, secret, data=b"x"):
    async with Endpoint(secret=secret) as caller:
        return await (await caller.connect(address)).call(ECHO, data)


async def test_any_secret_in_common_admits_so_a_rotation_breaks_no_pair():
    for theirs, ours in itertools.product(STAGES, STAGES):
        if set(theirs) & set(ours):
            async with serving(secret=theirs) as service:
                assert await echo(service.address, ours) == b"x"
                assert not service.endpoint.server.rejected or ours[0] not in theirs


@pytest.mark.parametrize(
    ("theirs", "ours", "complaint"),
    [
        (OLD, NEW, "refused our secret"),
        (OLD, [NEW, "a third secret"], "refused our secret"),
        (OLD, None, "needs a secret"),
        (None, OLD, "the peer has none"),
    ],
)
async def test_a_wrong_or_missing_secret_is_named_and_counted(theirs, ours, complaint, caplog):
    caplog.set_level(logging.DEBUG)
    async with serving(secret=theirs, silence_seconds=600) as service:
        server = service.endpoint.server
        async with Endpoint(secret=ours, silence_seconds=600) as caller:
            for _ in range(10):  # which end closes first varies
                with pytest.raises(Unauthorized, match=complaint) as caught:
                    await caller.connect(service.address)
        await until(lambda: server.rejected >= 10)
        assert not server.sessions
        assert await echo(service.address, theirs) == b"x"
    assert caught.value.peer == str(service.address)
    assert not any(secret in caplog.text + str(caught.value) for secret in (OLD, NEW))
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) <= 5


async def test_a_server_that_admits_anyone_but_lacks_the_secret_gets_no_call(monkeypatch):
    monkeypatch.setattr(curve.Curve, "guard", admit_anyone)
    async with serving(secret=NEW) as impostor:
        with pytest.raises(Unauthorized, match="did not prove"):
            await echo(impostor.address, OLD)


def admit_anyone(self, sock, before_refusal):
    sock.curve_server, sock.curve_secretkey = True, self._server.secret


async def test_a_proof_from_an_earlier_connection_is_worthless(monkeypatch):
    async with serving(secret=OLD) as service, Endpoint(secret=OLD) as caller:
        overheard = (await caller.connect(service.address)).hello.proofs
        monkeypatch.setattr(curve.Curve, "guard", admit_anyone)
        async with serving(secret=NEW) as impostor:
            monkeypatch.setattr(impostor.endpoint.keys, "signatures", lambda *_: overheard)
            with pytest.raises(Unauthorized, match="did not prove"):
                await caller.connect(impostor.address)


async def test_a_server_that_only_pings_holds_no_caller():
    async with serving() as service, Endpoint(silence_seconds=0.3) as caller:
        server = service.endpoint.server
        send = server.send
        server.send = lambda route, frame: isinstance(frame, messages.Hello) or send(route, frame)
        with pytest.raises(Timeout, match="silent"):
            await asyncio.wait_for(caller.connect(service.address), 20)


@pytest.mark.parametrize(("secret", "readable"), [(None, True), (OLD, False)])
async def test_a_secret_encrypts_the_wire(secret, readable):
    overheard = []
    async with serving(secret=secret) as service:
        with Relay(service.address.port) as relay:
            relay._meter = lambda data: overheard.append(data) or [data]
            await echo(service.address._replace(host=RELAY_HOST), secret, b"a private prompt")
    assert (b"a private prompt" in b"".join(overheard)) == readable


async def test_a_hang_up_is_not_blamed_on_the_secret():
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as other:
        with pytest.raises(Unavailable, match="is this a pdmesh control port"):
            await echo(Address(*other.sockets[0].getsockname()), OLD)


async def test_a_frame_of_the_largest_size_survives_encryption(monkeypatch):
    for module in (messages, wire):
        monkeypatch.setattr(module, "MAX_FRAME_BYTES", 1000)
    async with serving(secret=OLD) as service, Endpoint(secret=OLD) as caller:
        peer = await caller.connect(service.address)
        overhead = len(messages.encode(messages.Call(1, "echo", None, bytes(900)))) - 900
        assert await peer.call(ECHO, bytes(1000 - overhead)) == bytes(1000 - overhead)


async def test_a_key_that_is_not_derived_from_the_secret_opens_no_session():
    async with serving(secret=OLD) as service:
        with zmq.Context() as context, contextlib.closing(context.socket(zmq.DEALER)) as sock:
            sock.linger = 0
            curve.Curve(Keys(NEW)).call_as(sock, curve.KeyPair.of(bytes(range(32))))
            sock.connect(f"tcp://{service.address}")
            sock.send(messages.encode(messages.Hello(epoch="stranger")))
            with sock.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
                await until(lambda: refusals.poll(0) or service.endpoint.server.sessions)
                sock.disable_monitor()
            assert not service.endpoint.server.sessions


async def test_refusals_leave_no_descriptor_and_honest_callers_are_not_counted():
    async with serving(secret=OLD) as service, Endpoint(secret=[NEW, "a third secret"]) as stranger:
        for _ in range(10):
            await echo(service.address, OLD)
        assert not service.endpoint.server.rejected
        with pytest.raises(Unauthorized):
            await stranger.connect(service.address)
        before = open_descriptors()
        for _ in range(30):
            with pytest.raises(Unauthorized):
                await stranger.connect(service.address)
        await until(lambda: service.endpoint.server.rejected == 62 and open_descriptors() <= before)
