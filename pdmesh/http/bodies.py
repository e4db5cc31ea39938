"""Request and response bodies, with limits on their size, their stalls, and the memory that all take."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pdmesh.host_memory import MemoryBudget, MemoryClaim
from pdmesh.http.json_text import SLICE_BYTES, Census, decode_object, encode_in_pieces
from pdmesh.pacing import Lanes, Pacer, SharedPacer

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
SMALL_BODY_BYTES = 16 << 10  # never waits for another body
PIECE_BYTES = 1 << 20
STALL_SECONDS = 60.0  # for a client to send its body, or to make room for more of its reply
LINGER_SECONDS = 10.0  # for a refused client to finish sending, so that it gets to read the refusal

CLAIM = web.RequestKey("claim", MemoryClaim)
_LANES = web.RequestKey("lanes", Lanes)
_PACER = web.RequestKey("pacer", SharedPacer)


def sharing(budget: MemoryBudget) -> Middleware:
    """The middleware that gives each request its CLAIM on `budget`, and its turns to read a body."""
    lanes = Lanes()
    pacer = SharedPacer()

    @web.middleware
    async def share(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[_LANES] = lanes
        request[_PACER] = pacer
        with budget.claim() as request[CLAIM]:
            response = await handler(request)
        if "Content-Encoding" in request.headers and not request.content.is_eof():
            await _discard_rest(request, response)
        return response

    return share


async def _discard_rest(request: web.Request, response: web.StreamResponse) -> None:
    """Reply, and drop the rest of a compressed body. aiohttp would inflate it all without a pause."""
    left = 2 * MAX_BODY_BYTES
    response.force_close()
    with suppress(TimeoutError, ConnectionError, web.RequestPayloadError):
        async with asyncio.timeout(LINGER_SECONDS):
            await response.prepare(request)
            await response.write_eof()
            while left > 0 and (piece := await request.content.read(SLICE_BYTES)):
                left -= len(piece)
                await request[_PACER].pace()
    if not request.content.is_eof():
        request.protocol.force_close()


async def read_object(
    request: web.Request, parse: Callable[[dict[str, Any]], T], max_bytes: int = MAX_BODY_BYTES
) -> T:
    """What `parse` makes of the body. It may run on a thread, and all that it does not return is freed."""
    return await parse_body(request, await read_body(request, max_bytes), parse)


async def read_body(request: web.Request, max_bytes: int = MAX_BODY_BYTES) -> list[bytearray]:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await _read(request, max_bytes)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive in {STALL_SECONDS:g} s") from None
    except web.RequestPayloadError:
        raise web.HTTPBadRequest(text="the body does not match its length or its encoding") from None


async def parse_body(
    request: web.Request, pieces: list[bytearray], parse: Callable[[dict[str, Any]], T]
) -> T:
    def decode() -> T:
        return parse(decode_object(b"".join(pieces).removeprefix(codecs.BOM_UTF8)))

    nbytes = sum(map(len, pieces))
    return decode() if nbytes <= SLICE_BYTES else await request[_LANES].run(nbytes, decode)


async def _read(request: web.Request, max_bytes: int) -> list[bytearray]:
    """The body, inflated. It is refused at the first slice that passes a limit."""
    pieces = [bytearray()]  # many bodies that each grew in one buffer would fragment the heap
    nbytes = 0
    census = Census()
    while piece := await request.content.read(SLICE_BYTES):
        nbytes += len(piece)
        if nbytes > max_bytes:
            raise web.HTTPRequestEntityTooLarge(max_bytes, nbytes)
        if nbytes > SMALL_BODY_BYTES:
            await request[_PACER].pace()
        request[CLAIM].resize(nbytes)
        census.add(piece)
        if len(pieces[-1]) >= PIECE_BYTES:
            pieces.append(bytearray())
        pieces[-1] += piece
    return pieces


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


async def send_json(request: web.Request, body: object) -> web.StreamResponse:
    """Send a body that has GrowingJson in it. A long one goes out in slices, as the client takes them."""
    pacer = Pacer()
    pieces = []
    for piece in encode_in_pieces(body):
        pieces.append(piece)
        if len(pieces) % 1024 == 0:
            await pacer.pace()
    length = sum(map(len, pieces))
    if length <= SLICE_BYTES:
        return web.Response(body=b"".join(pieces), content_type="application/json")
    headers = {"Content-Type": "application/json", "Content-Length": str(length)}
    return await _send(request, headers, _slices(pieces))


async def _slices(pieces: Iterable[bytes | bytearray]) -> AsyncGenerator[bytes, None]:
    waiting = b""
    for piece in pieces:
        for start in range(0, len(piece), SLICE_BYTES):
            waiting += piece[start : start + SLICE_BYTES]
            if len(waiting) >= SLICE_BYTES:
                yield waiting
                waiting = b""
    yield waiting


async def send_stream(
    request: web.Request, content_type: str, pieces: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    """Stream a response. The status waits for the first piece, so an earlier failure gets its own status."""
    headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return await _send(request, headers, pieces)


async def _send(
    request: web.Request, headers: dict[str, str], pieces: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=headers)
    pacer = Pacer()  # a write waits only for a client that is slower than this end
    async with aclosing(pieces):
        async for piece in pieces:
            try:
                if not response.prepared:
                    await response.prepare(request)
                async with asyncio.timeout(STALL_SECONDS):
                    await response.write(piece)
            except (TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()
                break
            await pacer.pace()
    return response
