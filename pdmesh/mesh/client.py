"""Calling a daemon over the control plane."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Annotated, Self

import aiohttp
import msgspec

from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import ConfigError, ProtocolError, Unavailable
from pdmesh.mesh.caller import Caller
from pdmesh.mesh.messages import GENERATE, MODELS, STATUS, Chunk, Generate, Model, NodeStatus, Nothing

ASK_SECONDS = 10.0


class Live(msgspec.Struct, frozen=True):
    """The body of `GET /live`."""

    control_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None  # None while the daemon starts


class Target:
    """A daemon, named by its control address `host:port` or by its URL `http://host:port`."""

    def __init__(self, text: str) -> None:
        scheme, is_url, rest = text.strip().rpartition("://")
        if is_url and scheme.lower() != "http":
            raise ConfigError(f"{text!r} is neither a control address host:port nor an http:// URL")
        self._is_url = bool(is_url)
        self._address = Address.parse(rest.partition("/")[0], 80) if is_url else Address.parse(rest)

    def __str__(self) -> str:
        return f"http://{self._address}" if self._is_url else str(self._address)

    async def connect(self, endpoint: Endpoint) -> Peer:
        if self._is_url:
            return await endpoint.connect(await self._look_up())
        try:
            return await endpoint.connect(self._address)
        except (Unavailable, ProtocolError):
            with suppress(Unavailable):  # it may be a URL that lacks its http://
                return await endpoint.connect(await self._look_up())
            raise

    async def _look_up(self) -> Address:
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=ASK_SECONDS)) as session,
                session.get(f"http://{self._address}/live", allow_redirects=False) as response,
            ):
                is_small = response.status == 200 and (response.content_length or 0) in range(1, 4096)
                body = await response.read() if is_small else b""
            port = msgspec.json.decode(body, type=Live).control_port
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach {self}: {str(error) or 'no answer'}") from None
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise Unavailable(f"{self} is not a pdmesh daemon") from None
        if port is None:
            raise Unavailable(f"{self} is still starting")
        return self._address._replace(port=port)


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
