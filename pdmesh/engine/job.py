"""One request in the engine, as its caller on the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Self

from pdmesh.engine.model_thread import ModelThread, OnReady
from pdmesh.engine.scheduler.sequence import Request
from pdmesh.errors import InvalidRequest
from pdmesh.request import Token
from pdmesh.tasks import uninterruptible


class Job:
    """Use it in `async with`. Leaving the block, even by cancellation, aborts what is left, and returns
    only once no forward pass or load writes the job's blocks, and it has let go of them.

    After `reserve`, the first `cached` blocks hold the prompt's KV. They may be shared: never write them.
    """

    def __init__(self, worker: ModelThread, request: Request, vocab_size: int, block_size: int) -> None:
        self.cached = 0
        self._worker = worker
        self._request = request
        self._lead = request.sequences[0]
        self._vocab_size = vocab_size
        self._block_size = block_size
        self._prefill_only = request.prefill_only
        self._news = asyncio.Event()
        self._stage = "submitted"

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt came from the pool, a tier or `fill`. Final once a first token is out."""
        return self._request.cached_tokens

    async def __aenter__(self) -> Self:
        self._expect("enter", "submitted")
        self._worker.open(self._request, self._news)
        self._stage = "open"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stage = "closed"
        with self._worker.scheduler() as scheduler:
            scheduler.abort(self._request)
        try:
            if self._request.sequences:
                await uninterruptible(self._until(lambda: not self._request.sequences))
        finally:
            self._news.set()
            self._worker.forget(self._request)

    async def reserve(self) -> list[int]:
        """Wait for the whole prompt's blocks, which are pinned until `run` or the job's end.

        If this is cancelled, the job keeps its place in the queue. Only for a prefill_only job may a tier
        still be writing the `cached` blocks: `prefill` overlaps with that, and makes up for a failure.
        """
        with self._worker.scheduler() as scheduler:
            self._expect("reserve", "open", "reserved")
            scheduler.reserve(self._request)
        await self._until(lambda: self._reserved or self._over)
        self._expect("reserve", "open", "reserved")
        self._stage = "reserved"
        self.cached = self._lead.computed // self._block_size
        return list(self._lead.blocks)

    def fill(self, count: int) -> None:
        """The reserved blocks from `cached` up to `count` hold confirmed KV: cache them, compute the rest.

        A block with the prompt's last token does not count, since that token is always computed.
        """
        with self._worker.scheduler() as scheduler:
            self._expect("fill", "reserved")
            scheduler.fill(self._request, self.cached, count)
            self.cached = self._lead.computed // self._block_size

    async def prefill(self, on_ready: OnReady | None = None) -> list[Token]:
        """Compute the reserved prompt, and return the first token of each choice.

        `on_ready(layers=n, blocks=m)` is called on the model thread when the first n layers of the
        first m blocks are written. A last, partial block counts when the prompt ends, its tail zeroed.
        """
        request = self._request
        with self._worker.scheduler() as scheduler:
            self._expect("prefill", "reserved")
            self._stage = "prefilling"
            if on_ready:
                self._worker.watch(request, on_ready)
            scheduler.prefill(request)
        await self._until(lambda: len(request.output) == request.sampling.n or self._over)
        self._expect("prefill", "prefilling")
        return [request.output.popleft() for _ in range(request.sampling.n)]

    async def run(
        self,
        first: list[Token] | None = None,
        loaded: bool = False,
        on_begin: Callable[[], None] | None = None,
    ) -> AsyncIterator[Token]:
        """Unpin the blocks, and yield tokens until every choice has ended.

        `first` are the choices' first tokens, already sent: they are neither sampled nor yielded.
        A resumed choice ignores its own.
        `loaded` says that the reserved blocks after `cached` hold confirmed KV; otherwise it is computed.
        `on_begin` is called once the request has left the queue.
        """
        request = self._request
        if self._prefill_only:
            raise RuntimeError("cannot run a job that was submitted with prefill_only")
        if first is not None:
            self._check_first(first)
        with self._worker.scheduler() as scheduler:
            self._expect("run", *(["reserved"] if loaded else ["open", "reserved"]))
            self._stage = "running"
            scheduler.run(request, first, loaded)
        if on_begin:
            await self._until(lambda: request.begun or self._over)
            on_begin()
        while True:
            over = self._over  # read first: the model thread adds the last token, and then ends the request
            while request.output:
                token = request.output.popleft()
                if token.index not in request.stopped:
                    yield token
            if over:
                self._expect("run", "running")
                return
            await self._until(lambda: request.output or self._over)

    def stop(self, index: int) -> None:
        """End one choice. No more of its tokens are yielded, even those already computed."""
        with self._worker.scheduler() as scheduler:
            scheduler.stop(self._request, index)

    @property
    def _reserved(self) -> bool:
        with self._worker.lock:  # the model thread may be halfway through admitting it
            return bool(self._lead.blocks) and (self._prefill_only or not self._lead.loading)

    @property
    def _over(self) -> bool:
        return bool(self._request.error) or not self._request.sequences

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._news.clear()
            await self._news.wait()

    def _expect(self, action: str, *stages: str) -> None:
        if error := self._request.error:
            raise type(error)(error.message, peer=error.peer, stage=error.stage)  # jobs share the original
        if self._stage not in stages:
            raise RuntimeError(f"cannot {action} a job that is {self._stage}")

    def _check_first(self, first: list[Token]) -> None:
        """They come from a peer, and an id beyond the vocabulary would fail a whole step."""
        request = self._request
        if sorted(token.index for token in first) != list(range(request.sampling.n)):
            raise InvalidRequest(f"expected one first token for each of {request.sampling.n} choices")
        for token in first:
            if not 0 <= token.id < self._vocab_size:
                raise InvalidRequest(f"first token {token.id} is outside the vocabulary")
            if request.sampling.max_tokens == 1 and not token.finish_reason:
                raise InvalidRequest("a first token does not end its choice, though max_tokens is 1")
