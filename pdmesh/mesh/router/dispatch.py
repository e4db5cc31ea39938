"""One request's way through a router: to the nodes chosen for it, and on to others when those fail."""

import asyncio
import itertools
import logging
from array import array
from collections.abc import AsyncGenerator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from pdmesh.cache.hashes import block_hashes, root_hash
from pdmesh.config.schema import RoutingConfig
from pdmesh.control.peer import Backlogs, Replies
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
from pdmesh.mesh.protocol.messages import GENERATE, Chunk, Generate
from pdmesh.mesh.protocol.token_lists import encoded_sent
from pdmesh.mesh.router.placement import POLICIES, Choice
from pdmesh.mesh.router.registry import Identity, Member, ModelGroup, Registry
from pdmesh.pacing import Pacer, off_loop_if_long
from pdmesh.request import Sent
from pdmesh.text.tokenizer import tokenize
from pdmesh.tracing import Trace

log = logging.getLogger(__name__)

CLIENT_ERRORS = (InvalidRequest, NotFound, Unauthorized)  # every node would say the same
POLL_SECONDS = 0.05  # while no node can answer
CHARACTERS_PER_TOKEN = 4  # a guess, for text that the router does not tokenise


class PreparedPrompt(NamedTuple):
    """A request as the nodes of one model group get it, and what placement needs to know of its prompt."""

    request: Generate
    tokens: int  # how many; an estimate, if the router has no tokenizer
    hashes: list[bytes]  # of its full blocks; none, unless the policy uses them


class RoutedRequest:
    """One request inside a router.

    It records the token ids already sent, so that another node can resume it.
    """

    def __init__(
        self,
        request: Generate,
        trace: Trace,
        registry: Registry,
        routing: RoutingConfig,
        counts: dict[str, int],
        backlogs: Backlogs,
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
        self._registry = registry
        self._routing = routing
        self._counts = counts
        self._backlogs = backlogs
        self._prompts: dict[Identity, PreparedPrompt] = {}
        self._sent = [array("i") for _ in range(request.sampling.n)]
        self._finished: set[int] = set()
        self._started_on: Identity | None = None  # of the nodes that sent the first token
        self._ended = False
        self._tried: set[Member] = set()  # since the last token
        self._failures = 0  # since the last token
        self._backoff = retry_backoff()
        self._most_cached: int | None = None  # a failed attempt leaves the prompt cached, and that is no hit
        self._replies: Replies[list[Chunk]] | None = None
        self._cut_error: Error | None = None

    def cut(self, error: Error) -> None:
        """End it with `error`, and try no other node."""
        self._cut_error = error
        if self._replies:
            self._replies.cancel(error)

    async def batches(self) -> AsyncGenerator[list[Chunk], None]:
        """Yield the answer, from as many nodes in turn as that takes."""
        failure = None
        for attempt in itertools.count(1):
            sent = await self._encode_sent() if self._started_on else ()
            group, prompt, choice = await self._place(failure)
            if not failure:
                self._counts["placed"] += 1
            else:
                self._counts["resumed" if self._started_on else "retried"] += 1
            prefill = choice.prefill.node.id if choice.prefill else None
            self._trace.set(decode=choice.decode.node.id, prefill=prefill, attempts=attempt)
            try:
                with self._send(prompt.request, choice, sent) as self._replies:
                    async for batch in self._replies:
                        group.placement.first_token(choice)
                        yield self._record(batch, group)
                raise with_context(
                    ProtocolError("the answer ended early"), choice.decode.address, GENERATE.name
                )
            except Error as error:
                if self._ended:
                    return
                failure = error
                self._on_failure(error, choice)
            finally:
                group.placement.finish(choice)

    async def _encode_sent(self) -> tuple[Sent, ...]:
        pacer = Pacer()
        sent = []
        for index, ids in enumerate(self._sent):
            sent.append(encoded_sent(ids, index in self._finished))
            await pacer.pace()
        return tuple(sent)

    def _send(
        self, request: Generate, choice: Choice[Member], sent: tuple[Sent, ...]
    ) -> Replies[list[Chunk]]:
        request = replace(
            request,
            prefill=_address_of(choice.prefill),
            spare_prefill=_address_of(choice.spare_prefill),
            peer=request.peer or _address_of(choice.peer),
            peer_tokens=choice.cached_tokens if choice.peer and not request.peer else 0,
            sent=sent,
            links_down=choice.links_down,
        )
        assert choice.decode.peer  # only a node that has been reached is chosen
        return choice.decode.peer.open(GENERATE, request).within(self._backlogs)

    def _record(self, batch: list[Chunk], group: ModelGroup) -> list[Chunk]:
        """Note a batch as sent, and return it as the client is to see it."""
        if not batch or any(not 0 <= chunk.index < len(self._sent) for chunk in batch):
            raise ProtocolError("a node sent no chunk, or one of a choice that was not asked for")
        for chunk in batch:
            self._sent[chunk.index].extend(chunk.token_ids)
            if chunk.finish_reason:
                self._finished.add(chunk.index)
        self._started_on = group.identity
        if self._failures:
            self._failures = 0
            self._tried.clear()
            self._backoff.reset()
        usage = batch[-1].usage
        if usage:
            self._ended = True
            self._trace.end()  # a caller may stop at this batch
            if self._most_cached is not None and usage.cached_tokens > self._most_cached:
                batch[-1] = replace(batch[-1], usage=replace(usage, cached_tokens=self._most_cached))
        return batch

    def _on_failure(self, error: Error, choice: Choice[Member]) -> None:
        """Raise `error`, unless another attempt is due."""
        self._failures += 1
        if self._cut_error or isinstance(error, CLIENT_ERRORS) or self._failures > self._routing.retries:
            raise error
        self._tried.add(choice.decode)
        if self._most_cached is None and (self._started_on or not isinstance(error, Overloaded)):
            self._most_cached = choice.cached_tokens
        level = logging.DEBUG if isinstance(error, Overloaded) else logging.INFO
        log.log(level, "a request leaves %r: %r", choice.decode.node.id, str(error), extra=self._trace.extra)

    async def _place(self, failure: Error | None) -> tuple[ModelGroup, PreparedPrompt, Choice[Member]]:
        """Choose the nodes for the next attempt. If there are none, wait while one is likely to come."""
        registry = self._registry
        deadline = registry.rejoin_deadline() if failure else registry.wait_until
        # An open-ended answer needs room to go on from what was sent, or from a prefill node's first token.
        answer_tokens = self._request.sampling.max_tokens or max(2, *(len(ids) + 1 for ids in self._sent))
        while not self._cut_error:
            group = registry.choose(self._eligible_groups(), self._tried)
            if group:
                if group.identity not in self._prompts:
                    self._prompts[group.identity] = await self._prepare(group)
                prompt = self._prompts[group.identity]
                if self._cut_error:
                    break
                choice = group.placement.place(
                    prompt.tokens, prompt.hashes, registry.now, self._tried, answer_tokens
                )
                if choice:
                    return group, prompt, choice
            elif failure and not self._is_transient(failure):
                raise failure
            elif registry.now >= deadline:
                raise failure or registry.no_node_error()
            elif self._tried:  # there is no other, so these get another chance
                await asyncio.sleep(self._backoff.next())
                self._tried.clear()
            else:
                await asyncio.sleep(POLL_SECONDS)
        raise self._cut_error

    def _is_transient(self, failure: Error) -> bool:
        """Whether it is worth waiting for a node after `failure`."""
        if isinstance(failure, Overloaded):  # a client that has no token yet is better off with a quick 429
            return self._started_on is not None
        return isinstance(failure, Unavailable | Timeout)

    def _eligible_groups(self) -> list[ModelGroup]:
        groups = self._registry.groups()
        name = self._request.model
        if self._started_on:
            return [group for group in groups if group.identity.can_resume(self._started_on)]
        named = [group for group in groups if name is None or name in group.names]
        if not named and not self._failures and self._registry.can_decode():
            raise NotFound(f"no node serves the model {name!r}")
        return named

    async def _prepare(self, group: ModelGroup) -> PreparedPrompt:
        """Tokenise the prompt and hash its blocks, as far as the router can and the policy needs."""
        request = self._request
        prompt = request.prompt
        messages = request.messages
        if group.tokenizer:
            prompt = await tokenize(group.tokenizer, prompt, messages, group.max_length)
            request = replace(request, prompt=prompt, messages=None)
        elif messages or isinstance(prompt, str):
            length = (
                sum(len(text) for message in messages for text in message.values())
                if messages
                else len(prompt)
            )
            return PreparedPrompt(request, length // CHARACTERS_PER_TOKEN + 1, [])
        if len(prompt) > group.max_length:  # a node would say so too, after decoding it all
            raise InvalidRequest(
                f"a prompt of {len(prompt)} tokens exceeds the model's maximum length of {group.max_length}"
            )
        if not POLICIES[self._routing.policy].uses_caches:
            return PreparedPrompt(request, len(prompt), [])
        model_id, layout, _ = group.identity
        root = root_hash(model_id, layout, request.sampling.cache_salt)
        hashes = await off_loop_if_long(len(prompt), partial(block_hashes, root, prompt, layout.block_size))
        return PreparedPrompt(request, len(prompt), hashes)


def _address_of(member: Member | None) -> str | None:
    return str(member.address) if member else None
