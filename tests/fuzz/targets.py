"""What is fuzzed, and what must hold. Each target takes bytes, from hypothesis or from atheris."""

import asyncio
import contextlib
import importlib
import logging
import pkgutil
from unittest import mock

import msgspec

import pdmesh.mesh
from pdmesh.address import Address
from pdmesh.connector import protocol
from pdmesh.control import messages
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import Method
from pdmesh.data.tcp import wire
from pdmesh.mesh.protocol.messages import MODELS, SET_ROLE, SetRole
from tests.data.test_tcp import dialled
from tests.fuzz.values import Dice
from tests.pools import LAYOUT, contents, filled

SECRET = "a secret for fuzzing"
SETTINGS = {"model.engine": "sim", "node.port": 0, "cache.blocks": 64, "security.secret": SECRET}
SETTINGS["transfer.lease_seconds"] = 3  # a fuzzed first leg leaves a lease, and the end waits for it


def every_method():
    names = [module.name for module in pkgutil.walk_packages([*pdmesh.mesh.__path__], "pdmesh.mesh.")]
    modules = [protocol, *map(importlib.import_module, names)]
    found = {
        each.name: each for module in modules for each in vars(module).values() if isinstance(each, Method)
    }
    return dict(sorted(found.items()))


METHODS = every_method()


def replies(data):
    """Whatever a peer answers, and whatever a ticket holds, decodes or is a ProtocolError."""
    dice = Dice(data)
    decoder = dice.pick([method.response for method in METHODS.values()])
    for message in (dice.message(decoder.type), data):
        with contextlib.suppress(pdmesh.ProtocolError):
            messages.decode(decoder, message)
    with contextlib.suppress(pdmesh.ProtocolError):
        pdmesh.Manifest.from_bytes(dice.message(pdmesh.Manifest))


class Faults(logging.Handler):
    """A bug in a handler, a task or a callback ends up in the log."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.seen = []

    def emit(self, record):
        self.seen.append(self.format(record))

    def check(self):
        seen, self.seen = self.seen, []
        assert not seen, seen[0]


class Mesh:
    """A router and a node. They may dial only each other, whatever address a message names."""

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls):
        self, connect, allowed = cls(), Endpoint.connect, set()

        async def fenced(endpoint, address):
            if str(address) not in allowed:
                raise pdmesh.Unavailable("that address is outside this test")
            return await connect(endpoint, address)

        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(mock.patch.object(Endpoint, "connect", fenced))
            self.router = await stack.enter_async_context(pdmesh.Router(configured({}), nodes=1))
            allowed.add(self.router.address)
            joining = configured({"node.routers": [self.router.address]})
            self.node = await stack.enter_async_context(pdmesh.Node(joining))
            allowed.add(self.node.address)
            await self.router.joined()
            self.connector = self.node._service.connector
            hello = self.node._service.endpoint.hello
            self.caller = Endpoint(secret=SECRET, layout=hello.layout, model_id=hello.model_id)
            await stack.enter_async_context(self.caller)
            self.faults = Faults()
            logging.root.addHandler(self.faults)
            stack.callback(logging.root.removeHandler, self.faults)
            expected = await self.answer()
            yield self
            assert await self.answer() == expected
            async with asyncio.timeout(60):
                while (await self.node.status())["nodes"][0]["blocks"]["held"]:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            self.faults.check()

    async def answer(self):
        return [chunk.token_ids async for chunk in self.node.generate("Hello", max_tokens=4, temperature=0)]

    @contextlib.asynccontextmanager
    async def _round(self, data):
        """An open lease, and dice that know its name."""
        lease = await self.connector.offer([0, 1], key="a key")
        dice = Dice(data, [lease.manifest.lease, "a key", self.node.address])
        try:
            yield dice
        finally:
            lease.cancel()
        self.faults.check()

    async def _connect(self, daemon):
        return await self.caller.connect(Address.parse(daemon.address))

    async def call(self, data, name=None):
        """Any request gets a reply or a typed error."""
        async with self._round(data) as dice:
            method = METHODS[name] if name else dice.pick(list(METHODS.values()))
            request = msgspec.Raw(dice.message(method.request.type) or b"\xc0")
            for daemon in (self.node, self.router):
                peer = await self._connect(daemon)
                # Only these two rightly say nothing, for as long as they are allowed to.
                with contextlib.suppress(pdmesh.Error):
                    await peer.call(method, request, 0.01 if method.name in ("find", "drain") else 1)
                peer.close(pdmesh.Unavailable("done"), flush=True)
            if method.name in ("drain", "set_role"):
                await (await self._connect(self.node)).call(SET_ROLE, SetRole("both"))

    async def frames(self, data):
        """After any frames, a session still serves or has been ended; and the next one serves."""
        async with self._round(data) as dice:
            daemon = dice.pick([self.node, self.router])
            peer = await self._connect(daemon)
            if dice.one_in(2):
                peer.send(messages.Goodbye(""))  # so that what follows comes before a hello
            for _ in range(1 + dice.below(4)):
                peer._send(dice.take(dice.below(40)) if dice.one_in(8) else dice.message(messages.Frame))
            with contextlib.suppress(pdmesh.Error):
                await peer.call(MODELS, {}, 30)
            peer.close(pdmesh.Unavailable("done"), flush=True)
            assert await (await self._connect(daemon)).call(MODELS, {}, 30)


def configured(settings):
    config = {}
    for name, value in (SETTINGS | settings).items():
        section, key = name.split(".")
        config.setdefault(section, {})[key] = value
    return config


class DataPort:
    """An owner whose lease is ready in two layers of three, and for two blocks of three in the second."""

    BLOCKS, READY = (7, 3, 9), (3, 2, 0)

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls):
        self = cls()
        options = {"secret": SECRET, "transport": "tcp", "lease_seconds": 3600}
        async with pdmesh.Connector(filled(), **options) as self.owner:
            self.lease = await self.owner.offer(self.BLOCKS, ready=False)
            self.lease.mark_ready(layers=1)
            self.lease.mark_ready(layers=2, blocks=2)
            self.pages = contents(self.owner.pool, self.BLOCKS).numpy()
            self.answer, hang_up = self.owner._core.transports.opened["tcp"].accept(
                wire.TcpHandshakeRequest()
            )
            yield self
            hang_up()

    async def admission(self, data):
        """No bytes but the signature open a connection."""
        given = data.ljust(wire.ADMISSION.size, b"\0")[: wire.ADMISSION.size]
        given = self.answer.link + given[16:] if given[0] % 2 else given
        async with dialled(self.answer.port, lambda _: given) as (reader, _, _):
            assert await reader.read(1) == b""

    async def requests(self, data):
        """Each request gets exactly the pages that it names if they are leased and ready, and else none."""
        dice, name = Dice(data), self.lease.manifest.lease.encode()
        async with dialled(self.answer.port, self.answer.admission) as (reader, writer, _):
            assert await reader.readexactly(1) == wire.OK
            for _ in range(1 + dice.below(8)):
                lease = dice.take(32) if dice.one_in(8) else name
                bounds = [dice.pick(likely) for likely in ([0, 0, 1], [1, 2, 2, 3, 4, 5]) * 3]
                if dice.one_in(3):
                    bounds[dice.below(6)] = dice.pick([0, 2, 32, 2**31, 2**32 - 1])
                writer.write(wire.REQUEST.pack(lease, *bounds))
                if lease.startswith(wire.CONFIRM):  # its first integer is the length of a release
                    if bounds[0] > wire.MAX_RELEASE_BYTES:
                        assert await reader.read() == b""
                        return
                    writer.write(bytes(bounds[0]))
                layers, positions, heads = spans = list(map(slice, bounds[::2], bounds[1::2]))
                allowed = (
                    lease == name
                    and all(span.start < span.stop for span in spans)
                    and layers.stop <= LAYOUT.layers
                    and positions.stop <= min(self.READY[layers])
                    and heads.stop <= LAYOUT.kv_heads
                )
                assert (await reader.readexactly(1) == wire.OK) == allowed
                if allowed:
                    expected = self.pages[layers, positions, heads].tobytes()
                    assert await reader.readexactly(len(expected)) == expected
            writer.write(dice.take(dice.below(wire.REQUEST.size)))
            writer.write_eof()
            assert await reader.read() == b""
