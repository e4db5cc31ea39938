"""One request's tokens, on their way to its client as chunks of text."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from msgspec import msgpack
from msgspec.structs import replace

from pdmesh.errors import Error, InvalidRequest, Overloaded
from pdmesh.mesh.protocol.messages import Chunk, Logprob, Summary, Ticket, Usage
from pdmesh.pacing import Pacer
from pdmesh.request import Sampling, Sent, Token
from pdmesh.text.detokenizer import Detokenizer
from pdmesh.text.tokenizer import Tokenizer

MAX_BACKLOG = 65536  # chunks
BATCH_ENTRIES = 512  # tokens and their alternatives: no later stage then spends long on one batch


class OutputStream:
    """The queue of one request's chunks, between the engine and the client.

    Adding never waits for the client, so one that stops reading keeps no blocks from the others. It ends
    exactly once: the first `close` or `fail` counts.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> None:
        self.ticket: Ticket | None = None  # for the last chunk
        self.taken = asyncio.Event()  # the client has the last chunk
        self._tokenizer = tokenizer
        self._prompt_tokens = len(prompt)
        self._completion_tokens = 0
        detokenizer = Detokenizer(tokenizer, prompt, sampling)
        self._unfinished = {index: detokenizer.fork() for index in range(sampling.n)}
        self._resumed: set[int] = set()
        self._batch_size = BATCH_ENTRIES // (1 + (sampling.logprobs or 0))
        self._full_batches: deque[bytes] = deque()  # as msgpack, which takes a quarter of the memory
        self._batch: list[Chunk] = []  # the chunks after those
        self._last: Chunk | None = None  # kept back for `close`
        self._ended = False
        self._error: Error | None = None
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        """Whether every choice has had its last token."""
        return not self._unfinished

    async def resume(self, sent: tuple[Sent, ...]) -> None:
        """Catch up with what the client has, so that text that was held back still comes."""
        pacer = Pacer()
        for index, choice in enumerate(sent):
            self._completion_tokens += len(choice.token_ids)
            if choice.token_ids:
                self._resumed.add(index)
            if choice.finished:
                del self._unfinished[index]
                continue
            for id in choice.token_ids:
                if self._unfinished[index].push(Token(id))[1]:
                    raise InvalidRequest(f"sent[{index}] is not finished, but has a stop string")
                await pacer.pace()

    def add_first(self, tokens: list[Token]) -> list[Token]:
        """`add` another node's first tokens, but for those of resumed choices."""
        return [token if token.index in self._resumed else self.add(token) for token in tokens]

    def add(self, token: Token) -> Token:
        """Queue a token's chunk. The token comes back, ended if it completed a stop string."""
        if len(self._full_batches) * self._batch_size + len(self._batch) >= MAX_BACKLOG:
            raise Overloaded(f"the client left {MAX_BACKLOG} tokens unread")
        text, stopped = self._unfinished[token.index].push(token)
        if stopped:
            token = replace(token, finish_reason="stop")
        if token.finish_reason:
            del self._unfinished[token.index]
        self._completion_tokens += 1
        chunk = Chunk([token.id], text, token.index, token.finish_reason, self._logprobs(token))
        if self.finished:
            self._last = chunk
        else:
            if len(self._batch) == self._batch_size:
                self._full_batches.append(msgpack.encode(self._batch))
                self._batch = []
            self._batch.append(chunk)
            self._changed.set()
        return token

    def close(self, handoff: Summary, cached_tokens: int) -> None:
        """Send the last chunk, if the answer is finished."""
        if self._last and not self._ended:
            cached_tokens = min(cached_tokens, self._prompt_tokens)  # it may be another node's word
            usage = Usage(self._prompt_tokens, self._completion_tokens, cached_tokens)
            self._batch.append(replace(self._last, usage=usage, handoff=handoff, ticket=self.ticket))
            self._ended = True
            self._changed.set()

    def fail(self, error: Error) -> None:
        if not self._ended:
            self._ended = True
            self._error = error
            self._changed.set()

    async def batches(self) -> AsyncGenerator[list[Chunk], None]:
        pacer = Pacer()
        while self._batch or not self._ended:
            if self._full_batches:
                yield msgpack.decode(self._full_batches.popleft(), type=list[Chunk])
                await pacer.pace()
            elif self._batch:
                batch, self._batch = self._batch, []
                if batch[-1].usage:
                    self.taken.set()
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error

    def _logprobs(self, token: Token) -> list[Logprob] | None:
        if not token.logprobs:
            return None
        text = self._tokenizer.token_text
        top = tuple(Logprob(id, text(id), logprob) for id, logprob in token.logprobs.top)
        return [Logprob(token.id, text(token.id), token.logprobs.logprob, top)]
