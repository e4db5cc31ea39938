"""Request and response bodies, with limits on their size, depth and stalls."""

import asyncio
import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import web

from pdmesh.errors import InvalidRequest

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
STALL_SECONDS = 60.0  # for a client to send its body, or to make room for more of its stream


async def read_object(request: web.Request) -> dict[str, Any]:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            data = await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive in {STALL_SECONDS:g} s") from None
    except web.RequestPayloadError:
        raise web.HTTPBadRequest(text="the body does not match its length or its encoding") from None
    try:
        body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
            _check_depth(body)
    except RecursionError:
        raise InvalidRequest(f"the body is nested too deeply: the limit is {MAX_DEPTH} levels") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body is not a JSON object: {error}") from None
    return body


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for group in groups for item in group if isinstance(item, (dict, list))]
        if not level:
            return
    raise RecursionError


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


async def send_stream(
    request: web.Request, content_type: str, pieces: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    """Stream a response. The status waits for the first piece, so an earlier failure gets its own status."""
    headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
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
    return response
