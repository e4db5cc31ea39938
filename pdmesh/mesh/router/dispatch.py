"""One request's way through a router: to the nodes chosen for it, and on to others when those fail."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator
from typing import NamedTuple

from msgspec.structs import replace

from pdmesh.cache.hashes import block_hashes, root_hash
from pdmesh.config.schema import RoutingConfig
from pdmesh.control.peer import Replies
from pdmesh.errors import (
    Error,
    InvalidRequest,
    NotFound,
    Overloaded,
    ProtocolError,
    Timeout,
    Unauthorized,
    Unavailable,
    with_context,
)
from pdmesh.mesh.protocol.membership import retry_backoff
from pdmesh.mesh.protocol.messages import GENERATE, Chunk, Generate, Sent
from pdmesh.mesh.router import registry
from pdmesh.mesh.router.placement import Choice
from pdmesh.mesh.router.registry import Identity, Member, ModelGroup, Registry
from pdmesh.text.tokenizer import tokenize
from pdmesh.tracing import Trace

log = logging.getLogger(__name__)

CLIENT_ERRORS = (InvalidRequest, NotFound, Unauthorized)  # every node would say the same
POLL_SECONDS = 0.05  # while no node can answer
INLINE_TOKENS = 4096  # hashing so many takes about as long as a hop to a thread
CHARACTERS_PER_TOKEN = 4  # a guess, for text that the router does not tokenise


class Prompt(NamedTuple):
    """A request as one cohort reads it."""

    request: Generate
    tokens: int
    hashes: list[bytes]


class RoutedRequest:
    """It keeps the ids that it has passed on, which is all that another node needs to go on from there."""

    def __init__(
        self,
        request: Generate,
        trace: Trace,
        members: Registry,
        routing: RoutingConfig,
        counts: dict[str, int],
    ) -> None:
        self._request = replace(
            request,
            min_split_tokens=routing.min_split_tokens,
            ticket=None,
            remote_decode=False,
            request_id=trace.request_id,
            traceparent=trace.traceparent,
        )
        self._trace = trace
        self._members = members
        self._routing = routing
        self._counts = counts
        self._prompts: dict[Identity, Prompt] = {}
        self._sent: list[list[int]] = [[] for _ in range(request.sampling.n)]
        self._finished: set[int] = set()
        self._begun: Identity | None = None  # of the nodes that sent the first token
        self._ended = False
        self._tried: set[Member] = set()  # since the last token
        self._failures = 0  # likewise
        self._backoff = retry_backoff()
        self._most_cached: int | None = None  # a failed attempt leaves the prompt cached, and that is no hit
        self._replies: Replies[list[Chunk]] | None = None
        self._cut: Error | None = None

    def cut(self, error: Error) -> None:
        """End it with `error`, and try no other node."""
        self._cut = error
        if self._replies:
            self._replies.cancel(error)

    async def batches(self) -> AsyncGenerator[list[Chunk], None]:
        failure = None
        for attempt in itertools.count(1):
            cohort, prompt, choice = await self._place(failure)
            self._counts["placed" if not failure else "resumed" if self._begun else "retried"] += 1
            prefill = choice.prefill.node.id if choice.prefill else None
            self._trace.set(decode=choice.decode.node.id, prefill=prefill, attempts=attempt)
            try:
                with self._send(prompt.request, choice) as self._replies:
                    async for batch in self._replies:
                        cohort.placement.first_token(choice)
                        yield self._record(batch, cohort)
                raise with_context(
                    ProtocolError("the answer ended early"), choice.decode.address, GENERATE.name
                )
            except Error as error:
                if self._ended:
                    return
                failure = error
                self._on_failure(error, choice)
            finally:
                cohort.placement.finish(choice)

    def _send(self, request: Generate, choice: Choice[Member]) -> Replies[list[Chunk]]:
        prefill, spare, peer = (
            str(member.address) if member else None
            for member in (choice.prefill, choice.spare_prefill, choice.peer)
        )
        sent = tuple(
            Sent(ids, index in self._finished) for index, ids in enumerate(self._sent) if self._begun
        )
        request = replace(request, prefill=prefill, spare_prefill=spare, peer=request.peer or peer, sent=sent)
        assert choice.decode.peer  # only a node that has been reached is chosen
        return choice.decode.peer.open(GENERATE, request)

    def _record(self, batch: list[Chunk], cohort: ModelGroup) -> list[Chunk]:
        if not batch or any(not 0 <= chunk.index < len(self._sent) for chunk in batch):
            raise ProtocolError("a node sent no chunk, or one of a choice that was not asked for")
        for chunk in batch:
            self._sent[chunk.index] += chunk.token_ids
            if chunk.finish_reason:
                self._finished.add(chunk.index)
        self._begun = cohort.identity
        if self._failures:
            self._failures = 0
            self._tried.clear()
            self._backoff.reset()
        if usage := batch[-1].usage:
            self._ended = True
            self._trace.end()  # a caller may stop at this batch
            if self._most_cached is not None and usage.cached_tokens > self._most_cached:
                batch[-1] = replace(batch[-1], usage=replace(usage, cached_tokens=self._most_cached))
        return batch

    def _on_failure(self, error: Error, choice: Choice[Member]) -> None:
        """Raise `error`, unless another attempt is due."""
        self._failures += 1
        if self._cut or isinstance(error, CLIENT_ERRORS) or self._failures > self._routing.retries:
            raise error
        self._tried.add(choice.decode)
        if self._most_cached is None and (self._begun or not isinstance(error, Overloaded)):
            self._most_cached = choice.cached_tokens
        level = logging.DEBUG if isinstance(error, Overloaded) else logging.INFO
        log.log(level, "a request leaves %r: %r", choice.decode.node.id, str(error), extra=self._trace.extra)

    async def _place(self, failure: Error | None) -> tuple[ModelGroup, Prompt, Choice[Member]]:
        members = self._members
        deadline = members.now + registry.JOIN_SECONDS if failure else members.hope
        answer = self._request.sampling.max_tokens or max(2, *(len(ids) + 1 for ids in self._sent))
        while not self._cut:
            if cohort := members.choose(self._cohorts(), self._tried):
                if not (prompt := self._prompts.get(cohort.identity)):
                    prompt = self._prompts[cohort.identity] = await self._read(cohort)
                if not self._cut and (
                    choice := cohort.placement.place(
                        prompt.tokens, prompt.hashes, members.now, self._tried, answer
                    )
                ):
                    return cohort, prompt, choice
            elif failure and not self._may_pass(failure):
                raise failure
            elif members.now >= deadline:
                raise failure or members.shortage()
            elif self._tried:  # there is no other, so these get another chance
                await asyncio.sleep(self._backoff.next())
                self._tried.clear()
            else:
                await asyncio.sleep(POLL_SECONDS)
        raise self._cut

    def _may_pass(self, failure: Error) -> bool:
        """A client that has no token yet is better off with a quick 429."""
        return isinstance(failure, Unavailable | Timeout) or bool(
            self._begun and isinstance(failure, Overloaded)
        )

    def _cohorts(self) -> list[ModelGroup]:
        cohorts, name = self._members.cohorts(), self._request.model
        if self._begun:
            return [cohort for cohort in cohorts if cohort.identity.continues(self._begun)]
        named = [cohort for cohort in cohorts if name is None or name in cohort.names]
        if not named and not self._failures and self._members.can_answer():
            raise NotFound(f"no node serves the model {name!r}")
        return named

    async def _read(self, cohort: ModelGroup) -> Prompt:
        request = self._request
        prompt, turns = request.prompt, request.messages
        if cohort.tokenizer:
            prompt = await tokenize(cohort.tokenizer, prompt, turns, cohort.max_length)
            request = replace(request, prompt=prompt, messages=None)
        elif turns or isinstance(prompt, str):
            length = sum(len(text) for turn in turns for text in turn.values()) if turns else len(prompt)
            return Prompt(request, length // CHARACTERS_PER_TOKEN + 1, [])
        if self._routing.policy != "cache_aware" or len(prompt) > cohort.max_length:
            return Prompt(request, len(prompt), [])
        model_id, layout, _ = cohort.identity
        root = root_hash(model_id, layout, request.sampling.cache_salt)
        if len(prompt) <= INLINE_TOKENS:
            return Prompt(request, len(prompt), block_hashes(root, prompt, layout.block_size))
        return Prompt(
            request, len(prompt), await asyncio.to_thread(block_hashes, root, prompt, layout.block_size)
        )
