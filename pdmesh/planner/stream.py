"""The timing of an answer's tokens. Gaps are counted, not kept, so memory does not grow with tokens."""

from collections import Counter

from pdmesh.planner.slo import Slo


def rounded_ms(seconds: float) -> float:
    """To four digits, which bounds how many different values a count can have."""
    return float(f"{seconds * 1000:.4g}")


class Stream:
    """One answer as its client sees it: the time to its first token, and the gaps after that."""

    def __init__(self, began: float, slo: Slo, gaps_ms: Counter[float]) -> None:
        self.tokens = 0
        self.ttft_ms = 0.0
        self._last = began
        self._slow = 0
        self._slo = slo
        self._gaps_ms = gaps_ms  # the whole fleet's

    @property
    def met(self) -> bool:
        return self._slo.met(self.ttft_ms, self.tokens - 1, self._slow)

    def add(self, at: float, count: int = 1) -> None:
        """Record tokens that came evenly since the one before, the last of them at this time."""
        ms = rounded_ms((at - self._last) / count)
        if not self.tokens:
            self.ttft_ms = ms
        else:
            self._gaps_ms[ms] += count
            if ms > self._slo.gap_ms:
                self._slow += count
        self.tokens += count
        self._last = at
