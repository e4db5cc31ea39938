"""The HTTP client of a node's server. Whatever goes wrong there becomes a pdmesh.Error."""

import io
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from pdmesh.errors import (
    ConfigError,
    EngineError,
    Error,
    Overloaded,
    ProtocolError,
    Timeout,
    Unauthorized,
    Unavailable,
)
from pdmesh.mesh.protocol.http import checked_key

T = TypeVar("T")

MAX_REPLY_BYTES = 48 << 20  # of a whole reply or one event, which must fit a frame of the control plane
KEEPALIVE_SECONDS = 3.0  # both engines close a connection that is idle for 5
STAGE = "upstream"


def failure_of(status: int) -> Error | None:
    """The error that an HTTP status stands for, unless it is a success or blames the request."""
    if status == 401:
        return Unavailable("the server refused the node's key: set PDMESH_UPSTREAM_API_KEY", stage=STAGE)
    if status == 429:
        return Overloaded("the server's queue is full", stage=STAGE)
    if status in (502, 503, 504):
        return Unavailable(f"the server answered {status}", stage=STAGE)
    if status >= 500 or 300 <= status < 400:
        return EngineError(f"the server answered {status}: see its log", stage=STAGE)
    return None


class UpstreamServer:
    """One server's HTTP port, which can be called inside `async with`."""

    _session: aiohttp.ClientSession

    def __init__(self, url: str | None, api_key: str | None, silence_seconds: float) -> None:
        self.url, self.host = _parse(url)
        self._headers = {"Authorization": f"Bearer {checked_key(api_key)}"} if api_key else {}
        self._silence_seconds = silence_seconds

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={**self._headers, "Content-Type": "application/json", "Accept-Encoding": "identity"},
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `body`, or with none GET. Leaving early hangs up, which aborts the request."""
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._session.request(
                "GET" if data is None else "POST",
                self.url + path,
                data=io.BytesIO(data) if data and len(data) > 1 << 20 else data,  # a long one goes in pieces
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(timeout, sock_connect=self._silence_seconds),
            ) as response:
                yield response
        except Error:
            raise
        except TimeoutError:
            seconds = timeout or self._silence_seconds
            raise Timeout(f"the server did not answer {path} in {seconds:g} s", stage=STAGE) from None
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error.strerror if isinstance(error, aiohttp.ClientSSLError) else None
            raise Unavailable(
                f"cannot connect to the server: {cause or 'is it running?'}", stage=STAGE
            ) from None
        except aiohttp.ClientError:
            raise Unavailable("the connection to the server broke", stage=STAGE) from None

    async def fetch(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> bytes:
        """The reply to a call of the node's own, which must succeed: by default, without a long silence."""
        async with self.open(path, body, headers, timeout or self._silence_seconds) as response:
            if response.status == 401:
                raise Unauthorized("the server refused the node's key: set PDMESH_UPSTREAM_API_KEY")
            if response.status != 200:
                refusal = ProtocolError(f"the server answered {path} with {response.status}", stage=STAGE)
                raise failure_of(response.status) or refusal
            return await read_whole(response)

    async def call(
        self,
        path: str,
        reply_type: type[T],
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> T:
        return parse(await self.fetch(path, body, headers, timeout), reply_type, path)


def parse(data: bytes | str | msgspec.Raw, reply_type: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(data, type=reply_type)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ProtocolError(f"the server's reply to {path} makes no sense: {error}", stage=STAGE) from None


async def read_whole(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        _check_size(data)
    return bytes(data)


async def read_events(response: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes], None]:
    """Server-sent events, without the blank line after each, in the batches in which they arrive."""
    waiting = bytearray()
    async for piece in response.content.iter_any():
        searched = max(len(waiting) - 1, 0)
        waiting += piece
        _check_size(waiting)
        if (end := waiting.rfind(b"\n\n", searched)) >= 0:
            events = bytes(waiting[:end]).split(b"\n\n")
            del waiting[: end + 2]
            yield events


def data_of(event: bytes) -> bytes:
    """An event's data, which both engines put on its last line. A comment has none."""
    line = event.rpartition(b"\n")[2]
    return line[5:].strip() if line.startswith(b"data:") else b""


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_REPLY_BYTES:
        raise EngineError(f"the server's reply is over {MAX_REPLY_BYTES >> 20} MiB: stream it", stage=STAGE)


def _parse(url: str | None) -> tuple[str, str]:
    """The URL without a final `/v1`, which OpenAI's clients have, and its host."""
    if not url:
        raise ConfigError("a node beside vLLM or SGLang needs that server's URL: give --upstream")
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        valid = False
    if "@" in url:
        raise ConfigError("model.upstream cannot hold a password: give the key in PDMESH_UPSTREAM_API_KEY")
    if not (valid and parts.hostname):
        raise ConfigError(f"model.upstream must be a URL like http://127.0.0.1:8200, not {url!r}")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}", parts.hostname
