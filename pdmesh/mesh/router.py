"""The router: it chooses a pair of nodes for each request, and passes the answer on. It needs no torch."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.server import Session
from pdmesh.errors import Error, Unavailable
from pdmesh.mesh.membership import REGISTER, Member, Members, Registration
from pdmesh.mesh.messages import (
    GENERATE,
    STATUS,
    Chunk,
    Generate,
    Model,
    NodeStatus,
    Nothing,
)
from pdmesh.mesh.service import Ports, Service

log = logging.getLogger(__name__)

STATUS_SECONDS = 2.0


class RouterService(Service):
    """It serves nothing until `expected` nodes have joined; after that, any node that can decode will do."""

    bound: Address
    _endpoint: Endpoint

    def __init__(self, config: Config, expected: int = 0) -> None:
        self.complete = asyncio.Event()
        self._config = config
        self._expected = expected
        self._members = Members()

    @asynccontextmanager
    async def running(self, http: Address) -> AsyncIterator[None]:
        node = self._config.node
        listen = Address.parse(node.host, 0)._replace(port=Ports.of(node).control)
        async with Endpoint(silence_seconds=self._config.transfer.silence_seconds) as self._endpoint:
            server = self._endpoint.server
            self.answer_on(server)
            server.answer(REGISTER, self._register)
            self.bound = server.listen(await listen.for_listening(insecure=node.insecure))
            self.address = self.bound.advertised(node.advertise)
            try:
                yield
            finally:
                self.address = None

    def check_ready(self) -> None:
        if not self.address:
            raise Unavailable("the router is not running")
        if self._expected and not self.complete.is_set():
            raise Unavailable(f"{len(self._members.all())} of {self._expected} nodes are ready")
        self._members.check_ready()

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        self.check_ready()
        decode, prefill = self._members.place()
        request = replace(request, prefill=str(prefill.address) if prefill else None)
        with _counted(decode), ExitStack() as until_first_token:
            if prefill:
                until_first_token.enter_context(_counted(prefill))
            peer = await self._endpoint.connect(decode.address)
            with peer.open(GENERATE, request) as replies:
                async for batch in replies:
                    until_first_token.close()
                    yield batch

    async def nodes(self) -> list[NodeStatus]:
        members = sorted(self._members.all(), key=lambda member: member.node.id)
        return await asyncio.gather(*map(self._ask, members))

    def models(self) -> list[Model]:
        answering = (member for member in self._members.all() if member.node.role != "prefill")
        return list({member.model.name: member.model for member in answering}.values())

    async def _ask(self, member: Member) -> NodeStatus:
        try:
            async with asyncio.timeout(STATUS_SECONDS):
                peer = await self._endpoint.connect(member.address)
                return (await peer.call(STATUS, Nothing()))[0]
        except (Error, TimeoutError, IndexError):
            node = member.node
            return NodeStatus(node.id, node.role, "unreachable", node.pid, node.http)

    def _register(self, session: Session, registration: Registration) -> None:
        member = Member(Address.parse(registration.address), registration.node, registration.model)

        def leave() -> None:
            if self._members.remove(member):
                log.info("the node %r left", member.node.id)

        self._members.add(member)
        session.on_end.callback(leave)
        log.info("the %s node %r joined from %s", member.node.role, member.node.id, member.address)
        if len(self._members.all()) >= self._expected:
            self.complete.set()


@contextmanager
def _counted(member: Member) -> Iterator[None]:
    member.running += 1
    try:
        yield
    finally:
        member.running -= 1
