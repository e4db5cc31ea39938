"""The measured speed at which a node computes prompts. The time is an argument."""

from collections import deque
from typing import NamedTuple

SAMPLES = 8  # the most recent steps that the rate is taken from
LONG_STEP_TOKENS = 512  # with fewer prompt tokens, a step's fixed cost may be most of its time
FIRST_STEP_TOKENS = 32  # with fewer, a step is not even a first estimate


class Measurement(NamedTuple):
    """The prompt tokens that one step computed, and the seconds that it took."""

    tokens: int
    seconds: float


class PrefillMeter:
    """Prompt tokens a second, over recent steps. Cached tokens are in no step, so they never count.

    The slowest of those steps is left out, since it may have paid for a warm-up or a pause.
    """

    def __init__(self, token_budget: int) -> None:
        self.rate: float | None = None
        self._long = min(LONG_STEP_TOKENS, token_budget)
        self._least = min(FIRST_STEP_TOKENS, token_budget // 2)
        self._recent: deque[Measurement] = deque(maxlen=SAMPLES)
        self._tokens = 0  # of prompts, in the step that is being computed
        self._began = 0.0

    def begin(self, tokens: int, now: float) -> None:
        """Note the start of a step with so many prompt tokens."""
        self._tokens = tokens
        self._began = now

    def end(self, now: float) -> None:
        """Measure the step that has just run to its end."""
        step = Measurement(self._tokens, now - self._began)
        self.cancel()
        if step.tokens and step.seconds > 0 and self._is_informative(step):
            self._recent.append(step)
            by_speed = sorted(self._recent, key=lambda each: each.tokens / each.seconds)
            kept = by_speed[1:] or by_speed
            self.rate = sum(each.tokens for each in kept) / sum(each.seconds for each in kept)

    def cancel(self) -> None:
        """Forget the step, whose time says nothing of the model's speed."""
        self._tokens = 0

    def seconds_for(self, tokens: int, now: float) -> float | None:
        """How long so many tokens will take, if those of the step in flight are among them."""
        if not self.rate:
            return None
        done = min(self._tokens, (now - self._began) * self.rate)
        return (tokens - done) / self.rate

    def _is_informative(self, step: Measurement) -> bool:
        """A short step only bounds the rate: a long one would be no less efficient, and end no sooner."""
        if not self.rate:
            return step.tokens >= self._least
        return not step.tokens < self.rate * step.seconds < self._long
