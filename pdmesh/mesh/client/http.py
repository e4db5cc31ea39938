"""A Client's calls over the HTTP port, which needs no secret, and the route that only it uses."""

import io
import os
from asyncio import IncompleteReadError
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from pdmesh.control.messages import MAX_FRAME_BYTES, decode
from pdmesh.errors import (
    Error,
    InvalidRequest,
    Timeout,
    Unavailable,
    with_context,
)
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS, Live
from pdmesh.mesh.protocol.http import (
    FRAME_LENGTH,
    FRAMES_TYPE,
    GENERATE_PATH,
    STATUSES,
    Frame,
    ModelCard,
)
from pdmesh.mesh.protocol.messages import Chunk, Generate, Model, NodeStatus

T = TypeVar("T")

SILENCE_SECONDS = 30.0


class _Cards(Struct):
    data: list[ModelCard]


class _Nodes(Struct):
    nodes: list[NodeStatus]


class _Cause(Struct):
    message: str


class _Refusal(Struct):
    error: _Cause


class HttpPort:
    """Its calls share connections, until its block ends."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._frames = msgspec.msgpack.Decoder(Frame)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(connect=REPLY_SECONDS, sock_read=SILENCE_SECONDS),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()

    async def is_there(self) -> bool:
        try:
            await self._get("/live", Live)
        except Error:
            return False
        return True

    async def models(self) -> list[Model]:
        cards = (await self._get("/v1/models", _Cards)).data
        return [Model(card.id, card.max_model_len, card.has_chat_template) for card in cards]

    async def nodes(self) -> list[NodeStatus]:
        return (await self._get("/status", _Nodes)).nodes

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        asked = {"messages": request.messages} if request.messages else {"prompt": request.prompt}
        body = msgspec.json.encode({**asked, "sampling": request.sampling})
        headers = {"traceparent": request.traceparent} if request.traceparent else {}
        async with self._asking(GENERATE_PATH, data=io.BytesIO(body), headers=headers) as response:
            if response.content_type != FRAMES_TYPE:
                raise self._stranger()
            while True:
                (length,) = FRAME_LENGTH.unpack(await response.content.readexactly(FRAME_LENGTH.size))
                if length > MAX_FRAME_BYTES:
                    raise self._stranger()
                frame = decode(self._frames, await response.content.readexactly(length))
                if frame.failure:
                    raise with_context(frame.failure.error(), self._url, "generate")
                if frame.chunks:
                    yield frame.chunks
                    if frame.chunks[-1].usage:
                        await self._rest(response)  # which frees the connection for the next call
                        return

    async def _get(self, path: str, kind: type[T]) -> T:
        async with self._asking(path) as response:
            return await self._parsed(response, kind)

    @asynccontextmanager
    async def _asking(self, path: str, **posted: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response of status 200. Whatever goes wrong, also while it is read, becomes a pdmesh.Error."""
        stage, begun = path.rpartition("/")[2], False
        try:
            async with self._session.request(
                "POST" if posted else "GET", self._url + path, allow_redirects=False, **posted
            ) as response:
                begun = True
                if response.status != 200:
                    kinds = {status: kind for kind, status in STATUSES.items()} | {413: InvalidRequest}
                    message = (await self._parsed(response, _Refusal)).error.message
                    raise with_context(kinds.get(response.status, Error)(message), self._url, stage)
                yield response
        except aiohttp.SocketTimeoutError:
            raise with_context(
                Timeout(f"it was silent for {SILENCE_SECONDS:g} s"), self._url, stage
            ) from None
        except (aiohttp.ClientError, IncompleteReadError) as error:
            if begun:
                raise with_context(
                    Unavailable("the connection broke in mid-answer"), self._url, stage
                ) from None
            number = error.errno if isinstance(error, OSError) else None  # negative if the look-up failed
            cause = os.strerror(number) if number and number > 0 else str(error) or "no answer"
            raise Unavailable(f"cannot reach {self._url}: {cause}") from None

    async def _parsed(self, response: aiohttp.ClientResponse, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._rest(response), type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise self._stranger(f": it answered {response.status}") from None

    async def _rest(self, response: aiohttp.ClientResponse) -> bytearray:
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            if len(data) > MAX_FRAME_BYTES:
                raise self._stranger()
        return data

    def _stranger(self, detail: str = "") -> Unavailable:
        return Unavailable(f"{self._url} is not a pdmesh daemon{detail}")
