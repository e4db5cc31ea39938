"""JSON in and out, within limits."""

import asyncio
import codecs
from typing import Any

import msgspec
from aiohttp import web

from pdmesh.errors import InvalidRequest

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
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except RecursionError:
        raise InvalidRequest("the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body is not a JSON object: {error}") from None


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")
