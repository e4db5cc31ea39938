"""The decode role: take a request, get its prompt's KV from a prefill node or compute it, and answer."""

import asyncio
import logging
import typing
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.connector.core import ConnectorCore
from pdmesh.control.endpoint import Endpoint
from pdmesh.engine.engine import Engine
from pdmesh.errors import ConfigError, Error, InvalidRequest, Timeout, Unavailable, with_context
from pdmesh.mesh.drain import Lifecycle
from pdmesh.mesh.node.handoff import HandOff
from pdmesh.mesh.node.output import OutputStream
from pdmesh.mesh.node.prefix_fetch import PrefixFetcher
from pdmesh.mesh.node.request import RequestState
from pdmesh.mesh.node.two_leg import TwoLeg
from pdmesh.mesh.protocol.kv_transfer import PrefillRequest
from pdmesh.mesh.protocol.messages import Chunk, Generate, Outcome
from pdmesh.request import Sampling
from pdmesh.seeds import DefaultSeeds
from pdmesh.tasks import Tasks
from pdmesh.text.tokenizer import tokenize
from pdmesh.tracing import Trace

log = logging.getLogger(__name__)

REDIALS = 30  # of a silent prefill node. After so many it may be gone for good, and is forgotten


class DecodeRole:
    """Each request is a task of its own, which may outlast its answer until nothing touches its blocks."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        endpoint: Endpoint,
        connector: ConnectorCore,
        gate: Lifecycle,
        peers: PrefixFetcher,
        tickets: TwoLeg,
    ) -> None:
        self.outcomes = dict.fromkeys(typing.get_args(Outcome), 0)
        self.spare_prefills = 0
        self._config = config
        self._engine = engine
        self._endpoint = endpoint
        self._connector = connector
        self._gate = gate
        self._peers = peers
        self._tickets = tickets
        self._seeds = DefaultSeeds(config)
        self._answers: set[OutputStream] = set()
        self._silent: set[Address] = set()  # prefill nodes that are passed over
        self._tasks = Tasks()

    def give_up(self, error: Error) -> None:
        """End every open answer now, though its blocks stay held for as long as a step touches them."""
        for answer in self._answers:
            answer.fail(with_context(error, self._connector.address, "decode"))

    async def close(self) -> None:
        await self._tasks.close()

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        with Trace("generate", request.traceparent, request.request_id) as trace:
            try:
                prefills, work = _prefills(request), await self._accept(request, trace)
            except BaseException:
                if request.ticket:
                    self._tickets.decline(request.ticket)
                raise
            answer, task = work.answer, self._tasks.spawn(self._serve(request, prefills, work))
            self._answers.add(answer)
            task.add_done_callback(lambda _: self._after(request, work))
            try:
                async with aclosing(answer.batches()) as batches:
                    async for batch in batches:
                        _note(batch[-1], trace)
                        yield batch
            finally:
                if not answer.taken.is_set():
                    task.cancel()

    async def _accept(self, request: Generate, trace: Trace) -> RequestState:
        engine = self._engine
        self._gate.check()
        if engine.simulation:
            engine.simulation.admit()
        prompt = await tokenize(engine.tokenizer, request.prompt, request.messages, engine.max_length)
        sampling = self._sampling(request)
        trace.set(prompt_tokens=len(prompt), resumed=bool(request.sent) or None)
        job = engine.submit(prompt, sampling, prefill_only=request.remote_decode, sent=request.sent)
        answer = OutputStream(engine.tokenizer, prompt, sampling)
        if request.sent:
            await asyncio.to_thread(answer.resume, request.sent)
        self._gate.check()
        return RequestState(prompt, sampling, job, answer, trace)

    def _sampling(self, request: Generate) -> Sampling:
        sampling = request.sampling
        if request.remote_decode:
            if request.ticket or request.sent:
                raise InvalidRequest("a request for remote decode can neither bring a ticket nor be resumed")
            sampling = replace(sampling, max_tokens=1, min_tokens=min(sampling.min_tokens, 1))
        return self._seeds.fill(sampling)

    async def _serve(self, request: Generate, prefills: list[Address], work: RequestState) -> None:
        try:
            async with self._gate.task():
                async with work.job:
                    work.trace.stage("queue")
                    if request.remote_decode:
                        await self._tickets.issue(work)
                    else:
                        await self._obtain(request, prefills, work)
                        await self._decode(request, work)
                work.close()
                await work.answer.taken.wait()  # a drain also waits for a slow client
        except Error as error:
            work.answer.fail(error)
        except Exception as error:
            work.answer.fail(Error(f"internal error ({type(error).__name__}): see the node's log"))
            raise

    def _after(self, request: Generate, work: RequestState) -> None:
        """The task has ended, perhaps before it began."""
        self._answers.remove(work.answer)
        work.answer.fail(Unavailable("the node is shutting down"))
        if request.ticket and work.summary.outcome == "local":
            self._tickets.decline(request.ticket)

    async def _obtain(self, request: Generate, prefills: list[Address], work: RequestState) -> None:
        """Get the prompt's KV from another node, if the request names one and that is worth it."""
        if request.ticket:
            await self._tickets.redeem(request.ticket, work)
        elif prefills:
            await self._split(request, prefills, work)
        self.outcomes[work.summary.outcome] += 1
        if reason := work.summary.reason:
            log.warning(
                "a hand-off failed, so this node computes the prompt: %r", reason, extra=work.trace.extra
            )

    async def _split(self, request: Generate, prefills: list[Address], work: RequestState) -> None:
        job, trace = work.job, work.trace
        least = max(request.min_split_tokens, self._config.routing.min_split_tokens)
        if len(work.prompt) < least:
            return
        ask = PrefillRequest(
            work.prompt, work.sampling, request.peer, 0, None, trace.request_id, trace.traceparent
        )
        blocks = await job.reserve() if ask.needs_kv or least else []
        if len(work.prompt) - job.cached * self._engine.pool.layout.block_size < least:
            return
        if job.cached:
            ask = replace(ask, have=job.cached, caller=self._connector.address)
        trace.stage("handoff")
        for prefill in prefills:
            if prefill in self._silent:
                continue
            if reason := work.summary.reason:
                self.spare_prefills += 1
                log.warning("a hand-off failed, so %s is asked: %r", prefill, reason, extra=trace.extra)
            pull = HandOff(
                self._config,
                self._endpoint,
                self._connector,
                self._engine.simulation,
                prefill,
                ask,
                blocks,
                work,
            )
            try:
                await pull.settle()
            finally:
                await pull.close()
            if not work.summary.reason:
                return
            if pull.timed_out and prefill not in self._silent:
                self._silent.add(prefill)
                self._tasks.spawn(self._listen_for(prefill))

    async def _listen_for(self, prefill: Address) -> None:
        """A router that reaches both nodes keeps pairing them, so requests must not each wait it out."""
        try:
            with suppress(Error):
                for _ in range(REDIALS):
                    with suppress(Timeout):
                        await self._endpoint.connect(prefill)
                        return
        finally:
            self._silent.remove(prefill)

    async def _decode(self, request: Generate, work: RequestState) -> None:
        job, answer, trace = work.job, work.answer, work.trace
        if answer.finished:
            return
        if request.peer and not work.loaded:
            await self._peers.fetch(request.peer, job, work.prompt, work.sampling.cache_salt, trace)
        begin = partial(trace.stage, "decode" if work.loaded else "prefill")
        async for token in job.run(work.first, work.loaded, begin):
            trace.stage("decode")
            if answer.add(token).finish_reason and not token.finish_reason:
                job.stop(token.index)


def _note(chunk: Chunk, trace: Trace) -> None:
    """The last chunk ends the trace, since a client need not ask for another."""
    if (usage := chunk.usage) and (summary := chunk.handoff):
        trace.set(completion_tokens=usage.completion_tokens, cached_tokens=usage.cached_tokens)
        trace.set(outcome=summary.outcome, transport=summary.transport)
        trace.end()


def _prefills(request: Generate) -> list[Address]:
    try:
        named = [Address.parse(each) for each in (request.prefill, request.spare_prefill) if each]
    except ConfigError as error:
        raise InvalidRequest(f"prefill must be a node's control address, and {error}") from None
    return list(dict.fromkeys(named))
