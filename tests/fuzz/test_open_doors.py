"""Strangers and junk at the ports of real daemons: each is refused and counted, and the mesh serves on."""

import asyncio
import contextlib
import os
import pickle
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest
from msgspec import Raw, msgpack

import pdmesh
from pdmesh.address import Address
from pdmesh.connector.protocol import LINK, LinkRequest
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import MAX_FRAME_BYTES, encode
from pdmesh.data.tcp import wire
from pdmesh.mesh.protocol.kv_transfer import PROBE
from pdmesh.mesh.protocol.messages import MODELS, Nothing
from tests.data.test_tcp import dialled
from tests.launch.processes import command_lines, invoked
from tests.mesh.meshes import node
from tests.waiting import until

OLD, NEW, WRONG = "the old secret", "the new secret", "a stranger's secret"
PROMPT = "A confidential prompt"
JUNK = {
    "noise": random.Random(0).randbytes(4096),
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a port scanner\r\n\r\n" * 2,
    # ZMTP 3's greeting, and then the header of a command of one tebibyte.
    "oversized": b"\xff" + bytes(8) + b"\x7f\3\1" + b"CURVE".ljust(52, b"\0") + b"\6" + (2**40).to_bytes(8),
}


@dataclass
class Daemon:
    pid: int
    log: Path
    url: str
    address: Address

    async def get(self, path):
        async with aiohttp.request("GET", self.url + path) as response:
            return await response.text()

    async def rejected(self, port):
        pattern = rf'^pdmesh_(?:router_rejected_total\S*|rejected_total\S*port="{port}"\S*) (\d+)'
        return int(re.search(pattern, await self.get("/metrics"), re.M)[1])

    async def answer(self, secret=OLD):
        async with pdmesh.Client(str(self.address), secret=secret) as client:
            chunks = client.generate(PROMPT, max_tokens=4, temperature=0)
            return [token async for chunk in chunks for token in chunk.token_ids]

    @contextlib.asynccontextmanager
    async def refusing(self, port="control"):
        before, expected = await self.rejected(port), await self.answer()
        yield

        async def counted():
            return await self.rejected(port) > before

        await until(counted)
        assert await self.answer() == expected


@contextlib.contextmanager
def started(log, secrets, *flags):
    command = [sys.executable, "-m", "pdmesh", "serve", "--engine=sim", "--port=0", "--set=log.level=debug"]
    environment = os.environ | dict(zip(["PDMESH_SECRET", "PDMESH_SECOND_SECRET"], secrets, strict=True))
    with log.open("w") as file, subprocess.Popen([*command, *flags], env=environment, stderr=file) as process:

        def ready():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (\S+) \(control (\S+)\)", log.read_text())

        try:
            url, address = asyncio.run(until(ready, 120)).groups()
            yield Daemon(process.pid, log, url, Address.parse(address))
        finally:
            process.kill()


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """Half-way through a rotation."""
    logs = tmp_path_factory.mktemp("logs")
    with (
        started(logs / "router", [OLD, NEW], "--role=router") as router,
        started(logs / "node", [NEW, OLD], f"--router={router.address}", "--set=cache.blocks=64") as member,
    ):

        async def joined():
            return "ready" in await router.get("/status")

        asyncio.run(until(joined))
        yield {"router": router, "node": member}


@pytest.fixture(params=["router", "node"])
def daemon(request, mesh):
    return mesh[request.param]


async def hung_up_on(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(data)
        await reader.read()


@contextlib.asynccontextmanager
async def linked(member):
    """What a node gets that has the secret: the way in to the data port, and a lease of one block."""
    async with Endpoint(secret=OLD) as asking:
        hello = (await asking.connect(member.address)).hello
    async with Endpoint(secret=OLD, layout=hello.layout, model_id=hello.model_id) as reader:
        peer = await reader.connect(member.address)
        link = await peer.call(LINK, LinkRequest("tcp", Raw(encode(wire.TcpHandshakeRequest()))))
        with peer.open(PROBE, Nothing()) as offers:
            yield msgpack.decode(link.answer, type=wire.TcpHandshakeReply), (await offers.one()).to_manifest()


async def test_either_secret_of_a_rotation_is_served(daemon):
    assert await daemon.answer(OLD) == await daemon.answer(NEW) != []


@pytest.mark.parametrize("secret", [WRONG, None])
async def test_a_wrong_or_missing_secret(daemon, secret):
    async with daemon.refusing():
        with pytest.raises(pdmesh.Unauthorized):
            await daemon.answer(secret)


async def test_a_stranger_cannot_drain(daemon):
    async with daemon.refusing():
        refused = await invoked("drain", str(daemon.address), env={"PDMESH_SECRET": WRONG})
        assert (refused.exit_code, "secret" in refused.stderr) == (1, True)


async def test_a_stranger_cannot_join(mesh, caplog):
    router = mesh["router"]
    async with router.refusing(), node("decode", {"security.secret": WRONG}, str(router.address)) as stranger:
        await until(lambda: "refused our secret" in caplog.text)
        assert stranger.address not in await router.get("/status")


@pytest.mark.parametrize("junk", JUNK)
async def test_junk_on_the_control_port(daemon, junk):
    async with daemon.refusing():
        await hung_up_on(daemon.address.port, JUNK[junk])


async def test_a_pickle_is_junk_even_from_a_peer_that_has_the_secret(daemon, tmp_path):
    class Mark:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    async with daemon.refusing(), Endpoint(secret=OLD) as caller:
        peer = await caller.connect(daemon.address)
        peer._send(pickle.dumps(Mark()))
        await peer.ended
    assert "malformed message" in peer.failure.message
    assert not (tmp_path / "unpickled").exists()


async def test_an_oversized_frame_from_a_peer_that_has_the_secret_ends_its_connection(mesh):
    """ZeroMQ drops it unread, and does not say why. So it cannot be told from a crash, and is not counted."""
    async with Endpoint(secret=OLD, silence_seconds=120) as caller:
        peer = await caller.connect(mesh["node"].address)
        peer._send(bytes(MAX_FRAME_BYTES + 1))
        await peer.ended
        assert peer.failure.message == "the connection was lost"
        assert await (await caller.connect(mesh["node"].address)).call(MODELS, Nothing())


@pytest.mark.parametrize("junk", JUNK)
async def test_junk_on_the_data_port(mesh, junk):
    async with linked(mesh["node"]) as (answer, _), mesh["node"].refusing("data"):
        await hung_up_on(answer.port, JUNK[junk])


async def test_a_wrong_key_on_the_data_port(mesh):
    async with linked(mesh["node"]) as (answer, _), mesh["node"].refusing("data"):
        forged = wire.TcpHandshakeReply(answer.port, answer.link, bytes(32), answer.order)
        async with dialled(answer.port, forged.admission) as (reader, _, _):
            assert await reader.read(1) == b""


async def test_a_tcp_reader_gets_only_its_leases_blocks(mesh):
    async with (
        linked(mesh["node"]) as (answer, manifest),
        mesh["node"].refusing("data"),
        dialled(answer.port, answer.admission) as (reader, writer, _),
    ):
        layout, lease = manifest.layout, manifest.lease.encode()
        for name, start, stop in [(lease, 0, 2), (lease, 1, 2), (b"0" * 32, 0, 1), (lease, 0, 1)]:
            writer.write(wire.REQUEST.pack(name, 0, layout.layers, start, stop, 0, layout.kv_heads))
        writer.write_eof()
        assert await reader.readexactly(5) == wire.OK + wire.REFUSED * 2 + wire.LOST + wire.OK
        assert len(await reader.read()) == layout.block_bytes


async def test_secrets_and_prompts_show_nowhere(daemon):
    await daemon.answer()
    pages = [await daemon.get(path) for path in ("/status", "/metrics")]
    shown = "".join([*pages, command_lines([daemon.pid]), daemon.log.read_text()])
    assert not [text for text in (OLD, NEW, WRONG, "confidential") if text in shown]
