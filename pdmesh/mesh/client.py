"""Calling a daemon over the control plane."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.mesh.caller import Caller
from pdmesh.mesh.messages import GENERATE, MODELS, STATUS, Chunk, Generate, Model, NodeStatus, Nothing
from pdmesh.mesh.target import ASK_SECONDS, Target


class Client(Caller):
    """A client of a router or a node. In `async with`, calls share a connection; else each makes its own."""

    def __init__(self, address: str) -> None:
        self._target = Target(address)
        self._endpoint: Endpoint | None = None
        self._peer: Peer | None = None

    async def __aenter__(self) -> Self:
        self._endpoint = Endpoint()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            await endpoint.close()

    async def models(self) -> list[Model]:
        async with self._connected() as peer:
            return await peer.call(MODELS, Nothing(), ASK_SECONDS)

    async def _nodes(self) -> list[NodeStatus]:
        async with self._connected() as peer:
            return await peer.call(STATUS, Nothing(), ASK_SECONDS)

    async def _stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        async with self._connected() as peer:
            with peer.open(GENERATE, request) as replies:
                async for batch in replies:
                    yield batch

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Peer]:
        async with AsyncExitStack() as stack:
            if not self._endpoint:
                yield await self._target.connect(await stack.enter_async_context(Endpoint()))
                return
            if not self._peer or self._peer.failure:
                self._peer = await self._target.connect(self._endpoint)
            yield self._peer
