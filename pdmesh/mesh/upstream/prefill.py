"""The prefill role beside a server: prefill's leg of a request, and the loan of a cached prefix."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from functools import partial

import msgspec

from pdmesh.control.server import Session
from pdmesh.errors import Error, InvalidRequest, Overloaded
from pdmesh.layout import check_equal
from pdmesh.mesh.protocol.relay import BORROW, Leg, LegReply, Relay
from pdmesh.mesh.upstream.answer import whole_part
from pdmesh.mesh.upstream.context import UpstreamContext
from pdmesh.mesh.upstream.server.body import ClientBody, Json
from pdmesh.mesh.upstream.server.client import failure_of, parse, read_whole
from pdmesh.tracing import Trace

log = logging.getLogger(__name__)


class UpstreamPrefill:
    """The server of `leg` and `borrow` on a node."""

    def __init__(self, context: UpstreamContext) -> None:
        self.borrowed: dict[str, int] = dict.fromkeys(("hits", "misses", "errors"), 0)
        self._context = context

    def serve(self, session: Session, leg: Leg) -> AsyncGenerator[LegReply, None]:
        """A caller that cancels, leaves or times out aborts the leg."""
        return self._context.calls.run(partial(self._run_leg, leg))

    def lend(self, session: Session, request: Relay) -> AsyncGenerator[bytes, None]:
        context = self._context

        async def lend(emit: Callable[[bytes], None]) -> None:
            if not (context.monitor.info.lends and 0 < request.peer_tokens < len(request.prompt)):
                raise InvalidRequest("this server cannot lend that prefix")
            if context.monitor.load.unallocated:  # the loan would wait in that queue too
                raise Overloaded("the server is full")
            fields = await context.dialect.lend(request, context.config.routing.peer_wait_seconds)
            emit(msgspec.json.encode(fields))

        return context.calls.run(lend)

    async def borrow(self, request: Relay, trace: Trace) -> Json:
        """The fields with which this node's server loads a prefix from the request's peer, if it has one."""
        context = self._context
        if not (request.peer and context.monitor.info.lends) or request.peer == str(context.address):
            return {}
        loan = Relay(
            request.path,
            b"",
            request.model,
            request.cache_salt,
            prompt=request.prompt[: request.peer_tokens + 1],
            peer_tokens=request.peer_tokens,
        )
        trace.stage("fetch")
        try:
            async with asyncio.timeout(context.config.routing.peer_wait_seconds):
                peer = await context.connect(request.peer)
                fields = parse(await peer.call(BORROW, loan), Json, BORROW.name)
        except (Error, TimeoutError) as error:
            log.debug("a prefix is computed, and not borrowed: %r", str(error), extra=trace.extra)
            self.borrowed["errors"] += 1
            return {}
        self.borrowed["hits" if fields else "misses"] += 1
        return fields

    async def _run_leg(self, leg: Leg, emit: Callable[[LegReply], None]) -> None:
        context, request = self._context, leg.request
        with Trace("remote_prefill", request.traceparent, request.request_id) as trace:
            info, admission = context.monitor.info, context.admission
            for fact in sorted(info.kv.keys() | leg.kv.keys()):
                check_equal(fact, info.kv.get(fact), leg.kv.get(fact))
            if not request.resume:
                admission.check_room()
                admission.check_wait(request.uncached_tokens)
            with admission.waiting(request.uncached_tokens) as prompt:
                body = ClientBody(msgspec.structs.replace(request, traceparent=trace.traceparent))
                plan = context.dialect.plan_leg(
                    info, body, context.address, await self.borrow(request, trace)
                )
                if plan.for_decode is not None:
                    emit(LegReply(msgspec.json.encode(plan.for_decode)))
                trace.stage("prefill")
                async with context.server.open(request.path, plan.body, plan.headers) as response:
                    if failure := failure_of(response.status):
                        raise failure
                    reply = await read_whole(response)
                if response.status != 200:
                    emit(LegReply(refusal=whole_part(response, reply)))
                    return
                admission.computed(prompt)
            context.monitor.heard()
            if plan.for_decode is None:
                emit(LegReply(msgspec.json.encode(context.dialect.for_decode(reply))))
            emit(LegReply())
        await asyncio.Future()  # until decode has the KV, which the caller says by leaving
