"""The report of a run of requests: latencies, throughput, and goodput under an SLO."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

from pdmesh.bench.driver import RequestRecord
from pdmesh.planner.slo import Slo, Spread

LATE_MS = 100.0
MAX_ERRORS = 10  # kinds that are told apart
OTHER_ERRORS = "other errors"


@dataclass(frozen=True)
class LoadReport:
    """The figures of one run. Its fields are those that `--json` prints."""

    requests: int
    failed: int
    errors: dict[str, int]  # by the first message of each kind
    seconds: float
    prompt_tokens: int
    cached_tokens: int | None  # None if the endpoint never said
    output_tokens: int
    ttft_ms: Spread | None
    gap_ms: Spread | None
    requests_per_second: float
    output_tokens_per_second: float
    slo: Slo
    met_slo: int
    goodput_per_second: float
    lag_ms: Spread | None  # how long after their times the requests left
    late: int  # those that lagged by more than LATE_MS


class LoadTally:
    """The running totals of a run. It keeps no record, and rounds times to four digits to bound memory."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self._sums: Counter[str] = Counter()
        self._ttfts: Counter[float] = Counter()
        self._gaps: Counter[float] = Counter()
        self._lags: Counter[float] = Counter()
        self._examples: dict[str, str] = {}
        self._errors: Counter[str] = Counter()

    def add(self, record: RequestRecord) -> bool:
        """Count a request, and return whether it is the first to fail with its kind of error.

        A failed request counts against goodput, and toward nothing else.
        """
        self._lags[_rounded(record.lag * 1000)] += 1
        if record.error:
            return self._add_error(record.error)
        ttft = (record.arrivals[0] - record.sent) * 1000
        gaps = [(late - early) * 1000 for early, late in itertools.pairwise(record.arrivals)]
        self._ttfts[_rounded(ttft)] += 1
        self._gaps.update(map(_rounded, gaps))
        met = self._slo.met(ttft, len(gaps), sum(gap > self._slo.gap_ms for gap in gaps))
        self._sums.update(met=int(met), prompt=record.prompt_tokens, output=record.output_tokens)
        if record.cached_tokens is not None:
            self._sums["cached"] += record.cached_tokens
        return False

    def report(self, seconds: float) -> LoadReport:
        sums = self._sums
        return LoadReport(
            requests=self._lags.total(),
            failed=self._errors.total(),
            errors=dict(self._errors.most_common()),
            seconds=seconds,
            prompt_tokens=sums["prompt"],
            cached_tokens=sums.get("cached"),
            output_tokens=sums["output"],
            ttft_ms=Spread.of_counts(self._ttfts),
            gap_ms=Spread.of_counts(self._gaps),
            requests_per_second=self._ttfts.total() / seconds,
            output_tokens_per_second=sums["output"] / seconds,
            slo=self._slo,
            met_slo=sums["met"],
            goodput_per_second=sums["met"] / seconds,
            lag_ms=Spread.of_counts(self._lags),
            late=sum(count for lag, count in self._lags.items() if lag > LATE_MS),
        )

    def _add_error(self, error: str) -> bool:
        """Messages that differ only in their numbers, such as a prompt's length, are of one kind."""
        status, _, detail = error.partition(":")
        kind = status + re.sub(r"\w*\d[\w,.]*", "", detail)
        is_new = kind not in self._examples and len(self._examples) < MAX_ERRORS
        if is_new:
            self._examples[kind] = error
        self._errors[self._examples.get(kind, OTHER_ERRORS)] += 1
        return is_new


def _rounded(milliseconds: float) -> float:
    return float(f"{milliseconds:.4g}")
