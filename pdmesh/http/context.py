"""A request's context, from its headers: its id, and the trace that it belongs to."""

import re

from aiohttp import web
from msgspec.structs import replace

from pdmesh.mesh.protocol.messages import Generate
from pdmesh.mesh.service import new_request_id

ID_HEADER = "X-Request-Id"
MAX_ID = 256  # characters; vllm-router's name two addresses
_ID = web.RequestKey("id", str)


def request_id(request: web.Request) -> str:
    """The client's own, made fit for a log or a header, or else a new one."""
    if _ID not in request:
        given = re.sub(r"[^\w.:/@=+-]", "_", request.headers.get(ID_HEADER, "")[:MAX_ID], flags=re.A)
        request[_ID] = given or new_request_id()
    return request[_ID]


def traceparent(request: web.Request) -> str | None:
    """One that is not in W3C's form is ignored, as the standard asks."""
    parent = request.headers.get("traceparent", "")
    valid = re.fullmatch(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,256})?", parent)
    return parent if valid else None


def with_context(generation: Generate, request: web.Request) -> Generate:
    """Add the id and trace."""
    return replace(generation, request_id=request_id(request), traceparent=traceparent(request))
