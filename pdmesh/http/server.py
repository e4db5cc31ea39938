"""The HTTP server, on aiohttp: authentication, the probes, and the table of routes."""

import hmac
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.errors import ConfigError, Unauthorized
from pdmesh.http import exposition, native, sim
from pdmesh.http.api import OpenAIRoutes
from pdmesh.http.bodies import MAX_BODY_BYTES, json_response
from pdmesh.http.context import ID_HEADER, request_id
from pdmesh.http.errors import ErrorResponse
from pdmesh.mesh.node.service import NodeService
from pdmesh.mesh.protocol.discovery import Live
from pdmesh.mesh.protocol.http import checked_key
from pdmesh.mesh.service import Service

PROBES = ("/live", "/health")
SHUTDOWN_SECONDS = 0.5  # the service has stopped by then, so handlers only have an error left to write


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out invalid HTTP requests, which aiohttp would log by quoting them, with their key or prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log = logging.getLogger(__name__)
log.addFilter(_is_server_error)


@asynccontextmanager
async def serving(service: Service, listen: Address, config: Config) -> AsyncIterator[Address]:
    """Serve on a numeric address that is already checked, and yield it with the port that it got."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
    if config.security.api_key is not None:
        app.middlewares.append(_require_api_key(service, checked_key(config.security.api_key)))
    app.on_response_prepare.append(_add_request_id)
    app.add_routes([*_probes(service), *OpenAIRoutes(service).routes(), *native.routes(service)])
    app.add_routes(exposition.routes(service, config))
    if config.model.engine == "sim" and isinstance(service, NodeService):
        app.add_routes(sim.routes(service))
    # Only with handler_cancellation does a client's disconnect abort its request.
    runner = web.AppRunner(
        app, handler_cancellation=True, logger=log, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS
    )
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


def _probes(service: Service) -> list[web.RouteDef]:
    async def live(request: web.Request) -> web.Response:
        return json_response(Live(service.address.port if service.address else None))

    async def health(request: web.Request) -> web.Response:
        service.check_ready()
        return json_response({"state": "ready"})

    async def status(request: web.Request) -> web.Response:
        return json_response({"nodes": await service.nodes()})

    return [web.get("/live", live), web.get("/health", health), web.get("/status", status)]


def _require_api_key(service: Service, api_key: str) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in PROBES:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), api_key.encode())
            if not (matches and scheme.lower() == "bearer"):
                service.metrics.unauthorized += 1
                raise Unauthorized("the API key is missing or wrong: send it as Authorization: Bearer KEY")
        return await handler(request)

    return guard


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return ErrorResponse(404, f"there is no route {request.path!r}", "not_found").response()
    except Exception as error:
        return ErrorResponse.of(error).response()


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[ID_HEADER] = request_id(request)
