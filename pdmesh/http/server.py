"""The routes, on aiohttp."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.errors import ConfigError, Error
from pdmesh.http import sim
from pdmesh.http.bodies import STALL_SECONDS, json_response, read_object
from pdmesh.http.replies import ChatCompletion, Completion, Reply, error_body, status_of
from pdmesh.http.requests import read_call
from pdmesh.mesh.messages import Chunk
from pdmesh.mesh.node import NodeService
from pdmesh.mesh.service import Service
from pdmesh.mesh.target import Live

MAX_BODY_BYTES = 16 << 20
SHUTDOWN_SECONDS = 0.5  # the service has stopped by then, so handlers only have an error left to write


@asynccontextmanager
async def serving(service: Service, listen: Address, config: Config | None = None) -> AsyncIterator[Address]:
    """Serve on a numeric address that is already checked, and yield it with the port that it got."""
    routes = _Routes(service)
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
    app.router.add_get("/live", routes.live)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/status", routes.status)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_post("/v1/completions", routes.complete)
    app.router.add_post("/v1/chat/completions", routes.complete)
    if config and config.model.engine == "sim" and isinstance(service, NodeService):
        app.add_routes(sim.routes(service))
    # Only with handler_cancellation does a client's disconnect abort its request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, listen.host, listen.port, backlog=4096).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise ConfigError(f"cannot open the HTTP port at {listen}: {cause}") from None
        yield listen._replace(port=runner.addresses[0][1])
    finally:
        await runner.cleanup()


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def live(self, request: web.Request) -> web.Response:
        address = self._service.address
        return json_response(Live(address.port if address else None))

    async def health(self, request: web.Request) -> web.Response:
        self._service.check_ready()
        return json_response({"state": "ready"})

    async def status(self, request: web.Request) -> web.Response:
        return json_response({"nodes": await self._service.nodes()})

    async def models(self, request: web.Request) -> web.Response:
        common = {"object": "model", "created": self._started, "owned_by": "pdmesh"}
        models = [
            {"id": each.name, **common, "max_model_len": each.max_length} for each in self._service.models()
        ]
        return json_response({"object": "list", "data": models})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        chat = request.path == "/v1/chat/completions"
        call = read_call(await read_object(request), chat=chat)
        self._service.check_ready()
        reply = (ChatCompletion if chat else Completion)(self._service.models()[0].name)
        async with aclosing(self._service.serve(call.request)) as batches:
            if call.stream:
                return await _send_events(request, _events(batches, reply, call.include_usage))
            return json_response(reply.whole([chunk async for batch in batches for chunk in batch]))


async def _events(
    batches: AsyncIterator[list[Chunk]], reply: Reply, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    """A failure before the first token is raised, and so gets its own status. A later one is an event."""
    begun = False
    try:
        async for batch in batches:
            begun = True
            yield b"".join(_event(each) for chunk in batch for each in reply.events(chunk, include_usage))
    except Error as error:
        if not begun:
            raise
        yield _event(error_body(status_of(error), str(error), type(error).__name__))
    yield b"data: [DONE]\n\n"


async def _send_events(request: web.Request, events: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    async with aclosing(events):
        async for data in events:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await response.prepare(request)
                    await response.write(data)
            except (TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()
                break
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Error as error:
        status, message, code = status_of(error), str(error), type(error).__name__
        headers = {"Retry-After": "1"} if status in (429, 503) else {}
    except web.HTTPError as error:
        status, message, code = error.status, error.text or error.reason, error.reason.replace(" ", "")
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
    return json_response(error_body(status, message, code), status, headers)


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
