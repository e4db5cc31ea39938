"""The decode role: take a request, get its prompt's KV from a prefill node or compute it, and answer."""

import asyncio
import logging
import secrets
import typing
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.connector.connector import Connector, endpoint_of
from pdmesh.connector.manifest import Manifest
from pdmesh.engine.engine import Engine
from pdmesh.engine.job import Job
from pdmesh.errors import Error, InvalidRequest, ProtocolError, Unavailable
from pdmesh.mesh.answer import Answer
from pdmesh.mesh.handoff import HandOff
from pdmesh.mesh.messages import Chunk, Generate, Outcome, Summary
from pdmesh.mesh.peers import Peers
from pdmesh.mesh.prefill import PREFILL, First, Offer, Prefill
from pdmesh.request import Token
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

LONGEST_TOKEN = 256  # characters: a text of more than this for each token that fits is refused untokenised


class Decoder:
    """Each request is a task of its own, which may outlast its answer until nothing touches its blocks."""

    def __init__(self, config: Config, engine: Engine, connector: Connector, peers: Peers) -> None:
        self.outcomes = dict.fromkeys(typing.get_args(Outcome), 0)
        self._config = config
        self._engine = engine
        self._connector = connector
        self._peers = peers
        self._tasks = Tasks()
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()

    async def stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        prefill = Address.parse(request.prefill) if request.prefill else None
        prompt = await self._tokenize(request)
        sampling = request.sampling
        if sampling.seed is None:  # both nodes must draw the same numbers
            sampling = replace(sampling, seed=secrets.randbits(63))
        stopping = Unavailable("the node is shutting down")
        job = self._engine.submit(prompt, sampling, sent=request.sent)
        answer = Answer(self._engine.tokenizer, prompt, sampling)
        if request.sent:
            await asyncio.to_thread(answer.resume, request.sent)
        if self._closed:
            raise stopping
        task = self._tasks.spawn(self._answer(job, answer, Prefill(prompt, sampling, request.peer), prefill))
        task.add_done_callback(lambda _: answer.fail(stopping))
        try:
            async with aclosing(answer.batches()) as batches:
                async for batch in batches:
                    yield batch
        finally:
            task.cancel()

    async def _tokenize(self, request: Generate) -> list[int]:
        tokenizer, prompt, messages = self._engine.tokenizer, request.prompt, request.messages
        if messages:
            if not all(turn.keys() >= {"role", "content"} for turn in messages):
                raise InvalidRequest("every message needs a role and a content")
            length = sum(len(text) for turn in messages for text in turn.values())
            encode = partial(tokenizer.encode_chat, messages)
        elif isinstance(prompt, str):
            length, encode = len(prompt), partial(tokenizer.encode, prompt)
        else:
            return prompt
        if length > LONGEST_TOKEN * self._engine.max_length:
            raise InvalidRequest(
                f"a prompt of {length} characters exceeds the model's maximum length "
                f"of {self._engine.max_length} tokens"
            )
        return await asyncio.to_thread(encode)

    async def _answer(self, job: Job, answer: Answer, ask: Prefill, prefill: Address | None) -> None:
        try:
            async with job:
                summary, first, loaded, cached_there = Summary(), None, False, 0
                if prefill:
                    blocks = await job.reserve() if ask.needs_kv else []
                    if blocks and job.cached:
                        ask = replace(ask, have=job.cached, caller=self._connector.address)
                    fetch = _Fetch(self._config, self._connector, prefill, ask, blocks)
                    try:
                        first = await fetch.settle(answer)
                        summary, loaded = fetch.handoff.summary(), fetch.handoff.loaded
                        cached_there = fetch.handoff.cached_tokens
                        self._count(summary)
                        if answer.finished:  # it does not wait for the read to stop
                            answer.close(summary, max(cached_there, job.cached_tokens))
                    finally:
                        await fetch.close()
                else:
                    self._count(summary)
                if not answer.finished:
                    if ask.peer and not loaded:
                        await self._peers.fetch(ask.peer, job, ask.prompt, ask.sampling.cache_salt)
                    async for token in job.run(first, loaded):
                        if answer.add(token).finish_reason and not token.finish_reason:
                            job.stop(token.index)
            # Both nodes' hits are prefixes of one prompt, so the longer one contains the other.
            answer.close(summary, max(cached_there, job.cached_tokens))
        except Error as error:
            answer.fail(error)
        except Exception as error:
            answer.fail(Error(f"internal error ({type(error).__name__}): see the node's log"))
            raise

    def _count(self, summary: Summary) -> None:
        self.outcomes[summary.outcome] += 1
        if summary.reason:
            log.warning("a hand-off failed, so this node computes the prompt: %r", summary.reason)


class _Fetch:
    """The I/O of one HandOff. Its two tasks, the call and the load, report events through one queue."""

    def __init__(
        self, config: Config, connector: Connector, prefill: Address, ask: Prefill, blocks: list[int]
    ) -> None:
        self._now = asyncio.get_running_loop().time
        wait, budget = config.routing.prefill_wait_seconds, config.transfer.timeout_seconds
        self.handoff = HandOff(self._now(), needs_kv=ask.needs_kv, wait=wait, budget=budget)
        self._connector = connector
        self._prefill = prefill
        self._ask = ask
        self._blocks = blocks
        self._events: asyncio.Queue[Offer | First | Error | tuple[str, int, float]] = asyncio.Queue()
        self._tasks = Tasks()

    async def settle(self, answer: Answer) -> list[Token] | None:
        """Run the hand-off, and return the first tokens if they were added to the answer."""
        handoff, first = self.handoff, None
        self._start(self._call)
        while not handoff.settled:
            try:
                async with asyncio.timeout_at(handoff.deadline):
                    event = await self._events.get()
            except TimeoutError:
                handoff.on_time(str(self._prefill))
                break
            match event:
                case Offer() if handoff.on_manifest():
                    self._start(partial(self._load, event.manifest))
                case First() if handoff.on_first_token(self._now(), event.cached_tokens):
                    first = answer.add_first(event.tokens)
                    if answer.finished:
                        handoff.on_answer_ended()
                case tuple():
                    handoff.on_load(self._now(), *event)
                case Error():
                    handoff.on_failure(event.at(self._prefill, "prefill"))
        return first

    async def close(self) -> None:
        """End the call, which revokes a lease that is still open. Return once nothing writes the blocks."""
        await self._tasks.close()

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def report() -> None:
            try:
                await work()
            except Error as error:
                self._events.put_nowait(error)
            except Exception as error:
                self._events.put_nowait(Error(f"internal error ({type(error).__name__})"))
                raise

        self._tasks.spawn(report())

    async def _call(self) -> None:
        endpoint, choices = endpoint_of(self._connector), list(range(self._ask.sampling.n))
        peer = await endpoint.connect(self._prefill)
        endpoint.hello.check_kv(peer.hello)
        with peer.open(PREFILL, self._ask, self.handoff.ends_at - self._now()) as replies:
            for _ in range(2 if self._ask.needs_kv else 1):
                reply = await replies.one()
                if isinstance(reply, First) and [token.index for token in reply.tokens] != choices:
                    raise ProtocolError(f"expected one first token for each of {len(choices)} choices")
                self._events.put_nowait(reply)
            await anext(replies, None)  # the lease lasts only as long as the call

    async def _load(self, manifest: Manifest) -> None:
        timeout = max(self.handoff.ends_at - self._now(), 1e-3)
        have = self._ask.have  # those may be shared with other requests, and are never written
        done = await self._connector.load(manifest, self._blocks[have:], skip=have, timeout=timeout)
        self._events.put_nowait((done.transport, done.nbytes, done.seconds))
