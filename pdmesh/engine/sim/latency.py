"""The sim engine's latency model. It only does sums: the runner sleeps, and the planner skips ahead."""

import random
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pdmesh.config import Config
from pdmesh.engine.scheduler.sequence import Sequence, Step
from pdmesh.seeds import random_stream


class PrefillTime(NamedTuple):
    """Seconds for a prompt. Prompts in one step spend `fixed` side by side, and `compute` in turn."""

    fixed: float
    compute: float


class Latency:
    """llm-d's latency model, in seconds. `sim` may be replaced at any time, from any thread."""

    def __init__(self, config: Config, *, jitter: bool = True) -> None:
        self.sim = config.sim
        self._jitters = jitter
        self._max_running = config.scheduler.max_running
        self._prefills = random_stream(config, "prefill")
        self._gaps = random_stream(config, "gap")
        self._transfers = random_stream(config, "transfer")
        self._rates: WeakKeyDictionary[Sequence, PrefillTime] = WeakKeyDictionary()  # for each token left

    def prefill(self, uncached: int) -> PrefillTime:
        """A draw for one prompt, on a node with nothing else to do."""
        sim = self.sim
        if sim.time_to_first_token:
            fixed = sim.time_to_first_token
            compute = 0.0
            deviation = sim.time_to_first_token_std_dev
        else:
            fixed = sim.prefill_overhead or 0.0
            compute = uncached * (sim.prefill_time_per_token or 0.0)
            deviation = sim.prefill_time_std_dev
        scale = self._jitter(self._prefills, fixed + compute, deviation) / 1000
        return PrefillTime(fixed * scale, compute * scale)

    def gap(self) -> float:
        """A draw for one decode step of one stream."""
        sim = self.sim
        mean = sim.inter_token_latency or 0.0
        return mean * self._jitter(self._gaps, mean, sim.inter_token_latency_std_dev) / 1000

    def transfer(self, tokens: int) -> float:
        """A draw for moving the KV of this many tokens. Load does not slow it."""
        sim = self.sim
        if sim.kv_cache_transfer_latency:
            mean = sim.kv_cache_transfer_latency
            deviation = sim.kv_cache_transfer_latency_std_dev
        else:
            mean = tokens * (sim.kv_cache_transfer_time_per_token or 0.0)
            deviation = sim.kv_cache_transfer_time_std_dev
        return mean * self._jitter(self._transfers, mean, deviation) / 1000

    def load_factor(self, running: int) -> float:
        """From 1 for one sequence, in a straight line to `time_factor_under_load` for a full node."""
        sim = self.sim
        full = sim.max_num_seqs or self._max_running
        if running <= 1 or full == 1:
            return 1.0
        return 1 + (sim.time_factor_under_load - 1) * (min(running, full) - 1) / (full - 1)

    def step(self, step: Step) -> float:
        """A draw for one step. Its streams share one gap, and wait for its prompts as well.

        A prompt's time is drawn once and spread over its chunks, so chunking does not change it.
        """
        fixed = compute = 0.0
        streaming = False
        for at, (sequence, count) in enumerate(zip(step.sequences, step.counts, strict=True)):
            if at < step.decodes and sequence.generated:
                streaming = True
                continue
            left = len(sequence.tokens) - sequence.computed
            rate = self._rates.pop(sequence, None)
            if not rate:
                if not sequence.generated and sequence.computed > sequence.request.cached_tokens:
                    continue  # its KV was handed over, and the transfer's time stands in for the prompt's
                whole = self.prefill(left)
                rate = PrefillTime(whole.fixed / left, whole.compute / left)
            if count < left:
                self._rates[sequence] = rate
            fixed = max(fixed, rate.fixed * count)
            compute += rate.compute * count
        return (fixed + compute + (self.gap() if streaming else 0)) * self.load_factor(len(step.sequences))

    def _jitter(self, generator: random.Random, mean: float, deviation: float | None) -> float:
        """What to multiply the mean by."""
        if self._jitters and mean and deviation:
            return min(1.7, max(0.3, generator.gauss(1, deviation / mean)))
        return 1.0
