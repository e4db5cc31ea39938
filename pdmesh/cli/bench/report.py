"""What a run of requests comes to: latencies, throughput, and goodput under an SLO."""

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.cli.bench.driver import Record


@dataclass(frozen=True)
class Slo:
    """A request meets it if its first token, and the 99th percentile of its own gaps, are this quick."""

    ttft_ms: float
    gap_ms: float


@dataclass(frozen=True)
class Spread:
    p50: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        """Nearest-rank percentiles, so each is a value that really occurred."""
        ordered = sorted(values)
        return cls(*(ordered[math.ceil(len(ordered) * q) - 1] for q in (0.5, 0.99, 1))) if ordered else None


@dataclass(frozen=True)
class Report:
    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    ttft_ms: Spread | None
    gap_ms: Spread | None
    requests_per_second: float
    output_tokens_per_second: float
    slo: Slo
    met_slo: int
    goodput_per_second: float


def report(records: Sequence[Record], seconds: float, slo: Slo) -> Report:
    """A failed request counts against goodput, and toward nothing else."""
    done = [record for record in records if not record.error]
    errors = collections.Counter(record.error for record in records if record.error)
    ttfts = [(record.arrivals[0] - record.sent) * 1000 for record in done]
    gaps = [[(late - early) * 1000 for early, late in itertools.pairwise(record.arrivals)] for record in done]
    met = sum(
        ttft <= slo.ttft_ms and (not own or own.p99 <= slo.gap_ms)
        for ttft, own in zip(ttfts, map(Spread.of, gaps), strict=True)
    )
    output_tokens = sum(record.output_tokens for record in done)
    return Report(
        requests=len(records),
        failed=errors.total(),
        errors=dict(errors.most_common(5)),
        seconds=seconds,
        prompt_tokens=sum(record.prompt_tokens for record in done),
        output_tokens=output_tokens,
        ttft_ms=Spread.of(ttfts),
        gap_ms=Spread.of(list(itertools.chain.from_iterable(gaps))),
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        slo=slo,
        met_slo=met,
        goodput_per_second=met / seconds,
    )
