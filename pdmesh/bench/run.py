"""A timed run of requests against an endpoint, as `pdmesh bench serve` and `pdmesh replay` make."""

import math
import time
from collections.abc import Callable, Iterable

from pdmesh.bench.driver import LoadDriver, RequestRecord, TimedRequest
from pdmesh.bench.report import LoadReport, LoadTally
from pdmesh.planner.slo import Slo


class LoadRun:
    """One run, timed from the first request sent to the last one ended.

    It outlives `drive`, so a run that is cancelled or fails still reports the requests that had ended.
    """

    def __init__(self, slo: Slo) -> None:
        self._tally = LoadTally(slo)
        self._first_sent = math.inf
        self._last_ended: float | None = None

    async def drive(
        self,
        driver: LoadDriver,
        requests: Iterable[TimedRequest],
        concurrency: int | None,
        *,
        on_end: Callable[[], None],
        on_new_error: Callable[[str], None],
    ) -> None:
        """Send the requests. `on_end` follows each, and `on_new_error` gets the first error of each kind."""

        def count(record: RequestRecord) -> None:
            self._first_sent = min(self._first_sent, record.sent)
            self._last_ended = time.perf_counter()
            is_new_error = self._tally.add(record)
            if is_new_error:
                on_new_error(str(record.error))
            on_end()

        await driver.drive(requests, count, concurrency)

    def report(self) -> LoadReport | None:
        """The report so far, or None if no request has ended."""
        if self._last_ended is None:
            return None
        return self._tally.report(self._last_ended - self._first_sent)
