"""A timer of an engine's steps. It runs on the event loop, so scheduling and sampling are included.

A context is reserved and declared computed, never computed: the values in its KV do not change the time.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from statistics import median

from pdmesh.config import Config
from pdmesh.engine.engine import Engine
from pdmesh.engine.job import Job
from pdmesh.errors import ConfigError
from pdmesh.planner.profile import Point
from pdmesh.request import Sampling, Token

MIN_TOKENS = 8  # tokens: the smallest chunk, and a stream's shortest context
OUTPUT_TOKENS = 24  # the most that a stream generates
DECODE_STEPS = 3  # of decodes, timed together
TRIALS = 48  # one takes at most about the time budget over this
MIN_SIZES = 3  # however slow the machine: fewer cannot tell a step's fixed cost from that of its tokens
MAX_ROUNDS = 9

Trial = Callable[[int, int], Awaitable[float]]


class StepTimer:
    """A timer of prefill and decode steps, over chunk sizes, batch sizes and context lengths.

    Sizes double until a trial takes too long. Then all are repeated in turn, so that noise falls on each.
    """

    def __init__(self, engine: Engine, config: Config, progress: Callable[[str], None]) -> None:
        self.now = time.perf_counter
        self._engine = engine
        self._limits = config.scheduler
        self._progress = progress
        self._block_size = config.cache.block_size
        self._blocks = engine.stats().total
        self._random = random.Random(0)
        self._times: defaultdict[tuple[Trial, int, int], list[float]] = defaultdict(list)

    async def measure(self, seconds: float) -> tuple[list[Point], list[Point]]:
        """The points of prefill, and of decode."""
        if not self._fits(1, MIN_TOKENS + OUTPUT_TOKENS):
            raise ConfigError(
                f"a profile needs cache.blocks and model.max_length for {MIN_TOKENS + OUTPUT_TOKENS} tokens"
            )
        self._progress("Warming up")
        await self._prefill(MIN_TOKENS, 0)
        await self._decode(1, MIN_TOKENS)
        began = self.now()
        await self._explore(seconds / TRIALS)
        round_seconds = self.now() - began
        rounds = min(MAX_ROUNDS, int(seconds / round_seconds))
        for number in range(2, rounds + 1):
            self._progress(f"Repeating them: round {number} of {rounds}")
            for key in self._times:
                await self._time(*key)
        return self._points(self._prefill), self._points(self._decode)

    async def _explore(self, longest: float) -> None:
        limits = self._limits
        self._progress("Timing chunks of prompts")
        chunks, batches = [], []
        for tokens in _doubling(MIN_TOKENS, min(limits.token_budget, self._engine.max_length - 1)):
            if self._fits(1, tokens + 1):
                chunks.append(tokens)
                if await self._time(self._prefill, tokens, 0) > longest and len(chunks) >= MIN_SIZES:
                    break
        self._progress("Timing batches of streams")
        for batch in _doubling(1, min(limits.max_running, limits.max_waiting, limits.token_budget)):
            if self._fits(batch, MIN_TOKENS + OUTPUT_TOKENS):
                batches.append(batch)
                trial = await self._time(self._decode, batch, MIN_TOKENS) * (DECODE_STEPS + 2)
                if trial > longest and len(batches) >= MIN_SIZES:
                    break
        self._progress("Timing long contexts")
        tokens = chunks[len(chunks) * 2 // 3]
        batch = batches[len(batches) // 2]
        await self._lengthen(self._prefill, tokens, 0, lambda context: self._fits(1, context + tokens + 1))
        await self._lengthen(
            self._decode, batch, MIN_TOKENS, lambda context: self._fits(batch, context + OUTPUT_TOKENS)
        )

    async def _lengthen(
        self, trial: Trial, tokens: int, base_context: int, fits: Callable[[int], bool]
    ) -> None:
        """Lengthen the context until it shows in the time, well above the noise."""
        context = math.ceil(128 / self._block_size) * self._block_size
        while fits(context):
            if await self._time(trial, tokens, context) > 1.7 * self._times[trial, tokens, base_context][0]:
                return
            context *= 4 if fits(4 * context) else 2

    async def _time(self, trial: Trial, tokens: int, context: int) -> float:
        seconds = await trial(tokens, context)
        self._times[trial, tokens, context].append(seconds)
        return seconds

    async def _prefill(self, tokens: int, context: int) -> float:
        async with self._reserved(context + tokens, prefill_only=True) as job:
            job.fill(context // self._block_size)
            began = self.now()
            await job.prefill()
            return self.now() - began

    async def _decode(self, batch: int, context: int) -> float:
        """Time a decode step, from the last stream's first token: by then all are in the batch."""
        times: list[float] = []

        async def follow(job: Job) -> None:
            async for _ in job.run([Token(0)], loaded=True):
                if job is jobs[-1]:
                    times.append(self.now())
                if len(times) > DECODE_STEPS:
                    return

        async with contextlib.AsyncExitStack() as stack:
            jobs = [await stack.enter_async_context(self._reserved(context)) for _ in range(batch)]
            await asyncio.gather(*map(follow, jobs))
        return (times[-1] - times[0]) / DECODE_STEPS

    @contextlib.asynccontextmanager
    async def _reserved(self, length: int, *, prefill_only: bool = False) -> AsyncIterator[Job]:
        prompt = self._random.choices(range(1, 50), k=length)
        sampling = Sampling(max_tokens=1 if prefill_only else OUTPUT_TOKENS, temperature=0, ignore_eos=True)
        async with self._engine.submit(prompt, sampling, prefill_only=prefill_only) as job:
            blocks, pool = await job.reserve(), self._engine.pool
            for layer in range(pool.layout.layers):  # memory that was never written is too quick to read
                pool.layer(layer)[blocks] = 0.125
            yield job

    def _fits(self, sequences: int, length: int) -> bool:
        return (
            length <= self._engine.max_length
            and sequences * math.ceil(length / self._block_size) <= self._blocks
        )

    def _points(self, kind: Trial) -> list[Point]:
        return [
            Point(tokens, context, max(1e-3, round(1000 * median(times), 3)))
            for (trial, tokens, context), times in self._times.items()
            if trial == kind
        ]


def _doubling(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= 2
    yield last
