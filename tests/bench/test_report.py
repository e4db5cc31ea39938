"""A run's report."""

from pdmesh.bench.driver import RequestRecord
from pdmesh.bench.report import LoadTally, Slo, Spread


def test_goodput_counts_only_requests_that_meet_both_bounds():
    records = [
        RequestRecord(0, [1, 1.25, 1.5], output_tokens=3),
        RequestRecord(0, [3, 3.25], output_tokens=2),
        RequestRecord(0, [1, 1.25, 3.25], output_tokens=3),
        RequestRecord(0, [0.5], error="HTTP 429"),
    ]
    tally = LoadTally(Slo(ttft_ms=2000, gap_ms=500))
    for record in records:
        tally.add(record)
    result = tally.report(seconds=4)
    assert (result.failed, result.met_slo, result.goodput_per_second) == (1, 1, 0.25)
    assert (result.ttft_ms, result.gap_ms) == (Spread(1000, 3000, 3000), Spread(250, 2000, 2000))
    assert result.output_tokens_per_second == 2
