"""A node: one engine and one connector behind one control port.

Every node can prefill for another and can answer. Its role only tells routers which to ask of it.
"""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from pdmesh.address import Address
from pdmesh.cache.events import Event
from pdmesh.config import Config
from pdmesh.control.server import Server
from pdmesh.errors import ConfigError, InvalidRequest, Unavailable
from pdmesh.mesh.events import Feed
from pdmesh.mesh.membership import Registration, stay_registered
from pdmesh.mesh.messages import Blocks, Chunk, Generate, Model, NodeStatus
from pdmesh.mesh.publisher import Publisher, subscriber_address
from pdmesh.mesh.service import Ports, Service
from pdmesh.mesh.target import Target
from pdmesh.tasks import Tasks, to_the_end

if TYPE_CHECKING:
    from pdmesh.connector.connector import Connector
    from pdmesh.engine.engine import Engine
    from pdmesh.mesh.decode import Decoder
    from pdmesh.mesh.peers import Peers

Progress = Callable[[str], None]


class NodeService(Service):
    engine: "Engine"
    connector: "Connector"
    _decoder: "Decoder"
    _peers: "Peers"
    _model: Model

    def __init__(self, config: Config, progress: Progress) -> None:
        if config.node.role == "router":
            raise ConfigError("a node's node.role is prefill, decode or both, not router")
        self._config = config
        self._progress = progress
        self._routers = [Target(router) for router in config.node.routers]
        self._subscriber = subscriber_address(config.events.endpoint) if config.events.endpoint else None
        self._identity = NodeStatus(config.node.id or "", config.node.role, "loading", os.getpid(), "")

    @asynccontextmanager
    async def running(self, http: Address) -> AsyncIterator[None]:
        config, node = self._config, self._config.node
        self._update(id=node.id or f"{node.role}@{http}", http=str(http), state="loading")
        await to_the_end(asyncio.to_thread(self._load))

        from pdmesh.connector.connector import Connector, endpoint_of
        from pdmesh.mesh.decode import Decoder
        from pdmesh.mesh.peers import LEND, Peers
        from pdmesh.mesh.prefill import PREFILL, Prefiller

        ports = Ports.of(node)
        self.connector = Connector(
            self.engine.pool,
            listen=str(Address.parse(node.host, 0)._replace(port=ports.control)),
            advertise=node.advertise,
            data_port=ports.data,
            insecure=node.insecure,
            model_id=self.engine.model_id,
            **msgspec.structs.asdict(config.transfer),
        )
        self.engine.after_step = self.connector.flush
        self._peers = Peers(self.engine, self.connector, config.routing.peer_wait_seconds)
        self._decoder = Decoder(config, self.engine, self.connector, self._peers)
        endpoint, tasks = endpoint_of(self.connector), Tasks()
        self.answer_on(endpoint.server)
        endpoint.server.stream(PREFILL, Prefiller(self.engine, self.connector, self._peers).serve)
        endpoint.server.stream(LEND, self._peers.lend)
        async with self._publishing(endpoint.server), self.engine, self.connector, AsyncExitStack() as stack:
            stack.push_async_callback(self._decoder.close)
            stack.push_async_callback(tasks.close)
            self.address = Address.parse(self.connector.address)
            self._update(state="ready")
            registration = Registration(self._identity, str(self.address), self._model)
            for router in self._routers:
                tasks.spawn(stay_registered(endpoint, router, registration))
            try:
                yield
            finally:
                self.address = None
                self._update(state="stopped")

    @asynccontextmanager
    async def _publishing(self, server: Server) -> AsyncIterator[None]:
        """Pass the cache's events, from whichever thread, to the subscribers on this loop."""
        events, loop = self._config.events, asyncio.get_running_loop()
        sinks = [Feed(server, self.engine.cached_hashes, events.backlog).publish]

        def on_events(batch: list[Event]) -> None:
            for sink in sinks:
                loop.call_soon_threadsafe(sink, batch)

        async with AsyncExitStack() as stack:
            if self._subscriber:
                topic = events.topic or f"kv@{self._identity.http}@{self._model.name}"
                publisher = Publisher(self._subscriber, topic, self._config.cache.block_size)
                sinks.append((await stack.enter_async_context(publisher)).publish)
            self.engine.on_cache_event = on_events
            try:
                yield
            finally:
                self.engine.on_cache_event = None

    def check_ready(self) -> None:
        if not self.address:
            raise Unavailable(f"the node is {self._identity.state}")

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        self.check_ready()
        async with aclosing(self._decoder.stream(request)) as batches:
            async for batch in batches:
                yield batch

    async def nodes(self) -> list[NodeStatus]:
        if not self.address:
            return [self._identity]
        stats = self.engine.stats()
        status = msgspec.structs.replace(
            self._identity,
            blocks=Blocks(stats.total, stats.free, stats.cached, stats.held),
            leases=self.connector.leases,
            running=stats.running,
            kv_bytes_read=dict(self.connector.bytes_read),
            requests=dict(self._decoder.outcomes),
            tiers={name: counts._asdict() for name, counts in self.engine.tier_stats().items()},
            peer_fetches=dict(self._peers.fetches),
        )
        return [status]

    def models(self) -> list[Model]:
        return [self._model] if self.address else []

    def _update(self, **fields: str) -> None:
        self._identity = msgspec.structs.replace(self._identity, **fields)

    def _load(self) -> None:
        """On a thread, imports included: torch alone would hold up the loop, and so `/live`, for seconds."""
        self._progress("Importing torch")
        import_module("pdmesh.mesh.decode")
        from pdmesh.engine.engine import Engine

        model = self._config.model
        self.engine = Engine.load(self._config, self._progress)
        try:
            chat = bool(self.engine.tokenizer.encode_chat([{"role": "user", "content": "Hello"}]))
        except InvalidRequest:
            chat = False
        self._model = Model("sim" if model.engine == "sim" else model.name, self.engine.max_length, chat)
