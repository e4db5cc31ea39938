"""The router: it chooses nodes for each request, and passes the answer on. It needs no torch and no model."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.config.secrets import secrets_of
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.server import Session
from pdmesh.errors import Error, InvalidRequest, Unavailable
from pdmesh.mesh.drain import PARENT_WORK
from pdmesh.mesh.protocol.messages import (
    SET_ROLE,
    STATUS,
    Chunk,
    Generate,
    Model,
    NodeStatus,
    Nothing,
    SetRole,
)
from pdmesh.mesh.router.dispatch import CLIENT_ERRORS, POLL_SECONDS, RoutedRequest
from pdmesh.mesh.router.registry import Member, Registry
from pdmesh.mesh.router.watcher import NodeWatcher
from pdmesh.mesh.service import Ports, Service
from pdmesh.seeds import DefaultSeeds
from pdmesh.text.tokenizer import Tokenizer
from pdmesh.tracing import Trace

STATUS_SECONDS = 2.0


class RouterService(Service):
    """It serves nothing until `expected` nodes have joined; after that, any node that can decode will do."""

    bound: Address
    _endpoint: Endpoint
    _roster: NodeWatcher

    def __init__(self, config: Config, expected: int = 0) -> None:
        self.complete = asyncio.Event()
        self._config = config
        self._expected = expected
        self._members = Registry(config.routing)
        self._seeds = DefaultSeeds(config)
        self._journeys: set[RoutedRequest] = set()
        self._admitted: set[object] = set()
        self._idle = asyncio.Event()
        self._draining = False
        self._counts = dict.fromkeys(("placed", "retried", "resumed", "failed", "resyncs", "rejected"), 0)

    @asynccontextmanager
    async def running(self, http: Address) -> AsyncIterator[None]:
        config, node, secrets = self._config, self._config.node, secrets_of(self._config.security)
        listen = Address.parse(node.host, 0)._replace(port=Ports.of(node).control)
        listen = await listen.for_listening(insecure=node.insecure or bool(secrets))
        async with (
            Endpoint(secret=secrets, silence_seconds=config.transfer.silence_seconds) as self._endpoint,
            NodeWatcher(
                self._endpoint, config.routing, self._members, self._expected, self.complete
            ) as self._roster,
        ):
            self.answer_on(self._endpoint.server)
            self._endpoint.server.answer(SET_ROLE, self._end_drain)
            self.bound = self._endpoint.server.listen(listen)
            self.address, self._draining = self.bound.advertised(node.advertise), False
            try:
                yield
            finally:
                self.address = None
                self._cut("the router is shutting down")

    def check_ready(self) -> None:
        self._check_open()
        if not self._members.can_answer():
            raise self._members.shortage()

    async def wait_ready(self) -> None:
        """Waits only while a node is likely to come: after the router's start, or when all were just lost."""
        self._check_open()
        deadline = self._members.hope
        while not self._members.can_answer():
            if self._members.now >= deadline:
                raise self._members.shortage()
            await asyncio.sleep(POLL_SECONDS)
            self._check_open()

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        self._check_open()
        PARENT_WORK.set(whole := object())
        self._admitted.add(whole)
        self._idle.clear()
        try:
            yield
        finally:
            self._admitted.discard(whole)
            self._settle()

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        self._check_open()
        request = replace(request, sampling=self._seeds.fill(request.sampling))
        trace = Trace("route", request.traceparent, request.request_id)
        journey = RoutedRequest(request, trace, self._members, self._config.routing, self._counts)
        self._journeys.add(journey)
        self._idle.clear()
        try:
            with trace:
                async with aclosing(journey.batches()) as batches:
                    async for batch in batches:
                        yield batch
        except Error as error:
            self._counts["failed"] += not isinstance(error, CLIENT_ERRORS)
            raise
        finally:
            self._journeys.discard(journey)
            self._settle()

    async def drain(self, seconds: float | None) -> int:
        self._draining = True
        if self._journeys or self._admitted:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._config.node.drain_seconds if seconds is None else seconds):
                    await self._idle.wait()
        return self._cut("the router was drained before the answer ended") if self._draining else 0

    async def nodes(self) -> list[NodeStatus]:
        members, refusals = sorted(self._members, key=lambda member: member.node.id), self._members.refusals()
        statuses = await asyncio.gather(*map(_status_of, members))
        return [replace(status, refused=refusals.get(m)) for m, status in zip(members, statuses, strict=True)]

    def models(self) -> list[Model]:
        return self._members.models()

    async def tokenizer(self) -> Tokenizer:
        if len({cohort.identity.tokenizer for cohort in self._members.cohorts()}) > 1:
            raise Unavailable("the nodes have unlike tokenizers, so ask one of them for token ids")
        member = next((member for member in self._members if member.node.role != "prefill"), None)
        if not member:
            raise self._members.shortage()
        if not (tokenizer := await self._roster.tokenizer(member.cohort)):
            raise Unavailable(f"the router has no copy of the tokenizer: ask the node at {member.node.http}")
        return tokenizer

    def counts(self) -> dict[str, int]:
        if self.address:
            self._counts.update(resyncs=self._roster.resyncs, rejected=self._endpoint.server.rejected)
        return dict(self._counts)

    def _end_drain(self, session: Session, request: SetRole) -> None:
        if request.role:
            raise InvalidRequest("a router cannot take a node's role")
        self._draining = False

    def _check_open(self) -> None:
        if not self.address:
            raise Unavailable("the router is not running")
        if self._draining and PARENT_WORK.get() not in self._admitted:
            raise Unavailable("the router is draining")
        if self._expected and not self.complete.is_set():
            joined = sum(bool(member.peer) for member in self._members)
            raise Unavailable(f"{joined} of {self._expected} nodes are ready")

    def _settle(self) -> None:
        if not (self._journeys or self._admitted):
            self._idle.set()

    def _cut(self, reason: str) -> int:
        self._admitted.clear()
        journeys, self._journeys = self._journeys, set()
        for journey in journeys:
            journey.cut(Unavailable(reason))
        self._idle.set()
        return len(journeys)


async def _status_of(member: Member) -> NodeStatus:
    if member.peer:
        with suppress(Error, IndexError):
            return (await member.peer.call(STATUS, Nothing(), STATUS_SECONDS))[0]
    node = member.node
    return NodeStatus(node.id, node.role, "unreachable", node.pid, node.http, node.address, node.version)
