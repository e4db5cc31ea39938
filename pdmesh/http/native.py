"""The route behind `Client.generate`: chunks and errors as they are, with pings while none come."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiohttp import web

from pdmesh.control.messages import Failure
from pdmesh.http.bodies import CLAIM, read_object, send_stream
from pdmesh.http.context import with_context
from pdmesh.http.errors import as_pdmesh_error
from pdmesh.http.openai.requests import prompt_bytes
from pdmesh.mesh.protocol.http import FRAMES_TYPE, GENERATE_PATH, PING_SECONDS, Frame
from pdmesh.mesh.protocol.messages import Generate
from pdmesh.mesh.protocol.validation import checked, make_request
from pdmesh.mesh.service import Service
from pdmesh.tasks import Tasks


def routes(service: Service) -> list[web.RouteDef]:
    async def generate(request: web.Request) -> web.StreamResponse:
        with service.metrics.counting_errors():
            parsed = with_context(await read_object(request, _parse), request)
            request[CLAIM].resize(prompt_bytes(parsed))
        return await send_stream(request, FRAMES_TYPE, _frames(service, parsed))

    return [web.post(GENERATE_PATH, generate)]


def _parse(body: dict[str, Any]) -> Generate:
    # Not decoded as a Generate, whose other fields would have a node dial where the client likes.
    options = checked("sampling", body.get("sampling") or {}, dict[str, Any])
    return make_request(body.get("prompt"), body.get("messages"), options)


async def _frames(service: Service, request: Generate) -> AsyncGenerator[bytes, None]:
    frames: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def answer() -> None:
        try:
            async with aclosing(service.serve(request)) as batches:
                async for batch in batches:
                    await frames.put(Frame(batch).to_bytes())
        except Exception as error:
            await frames.put(Frame(failure=Failure.of(0, as_pdmesh_error(error))).to_bytes())
        await frames.put(b"")

    async def ping() -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await frames.put(Frame().to_bytes())

    tasks = Tasks()
    tasks.spawn(answer())
    tasks.spawn(ping())
    try:
        while frame := await frames.get():
            yield frame
    finally:
        await tasks.close()
