"""An allocator of runs of neighbouring blocks."""

import bisect


class FreeRuns:
    """The free runs of a range of blocks. It allocates by best fit, and joins neighbours as they return."""

    def __init__(self, blocks: range) -> None:
        self._by_length: list[tuple[int, int]] = []  # (length, start), sorted
        self._by_start: dict[int, range] = {}
        self._by_stop: dict[int, range] = {}
        self._add(blocks)

    @property
    def longest(self) -> int:
        return self._by_length[-1][0] if self._by_length else 0

    def take(self, length: int) -> range:
        """Allocate a run, which must be no longer than `longest`."""
        _, start = self._by_length[bisect.bisect_left(self._by_length, (length, 0))]
        run = self._remove(self._by_start[start])
        self._add(run[length:])
        return run[:length]

    def give_back(self, run: range) -> None:
        if before := self._by_stop.get(run.start):
            run = range(self._remove(before).start, run.stop)
        if after := self._by_start.get(run.stop):
            run = range(run.start, self._remove(after).stop)
        self._add(run)

    def _add(self, run: range) -> None:
        if run:
            bisect.insort(self._by_length, (len(run), run.start))
            self._by_start[run.start] = self._by_stop[run.stop] = run

    def _remove(self, run: range) -> range:
        del self._by_length[bisect.bisect_left(self._by_length, (len(run), run.start))]
        del self._by_start[run.start], self._by_stop[run.stop]
        return run
