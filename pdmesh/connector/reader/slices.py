"""The arithmetic of a load: which pages it reads next. It does no I/O."""

import sys
from typing import NamedTuple


class Slice(NamedTuple):
    """The pages of one read: these layers of these positions in the lease's block list."""

    layers: range
    positions: range


class SliceSchedule:
    """The order of a load's reads. It cuts what is ready of `positions` into slices, earliest layer first."""

    def __init__(self, layers: int, positions: range) -> None:
        self.ready = [0] * layers  # for each layer, the position up to which the owner has written it
        self.in_flight: set[Slice] = set()
        self._stop = positions.stop
        self._posted = [positions.start] * layers  # and up to which reads have been taken

    @property
    def consumed(self) -> int:
        """The position below which every layer has arrived."""
        return min([*self._posted, *(pending.positions.start for pending in self.in_flight)])

    @property
    def finished(self) -> bool:
        return not self.in_flight and min(self._posted) == self._stop

    def backlog(self, named: int) -> int:
        """How many pages among the first `named` positions are ready, and not yet taken."""
        stop = min(self._stop, named)
        pairs = zip(self.ready, self._posted, strict=True)
        return sum(max(0, min(ready, stop) - posted) for ready, posted in pairs)

    def take(self, max_pages: int, named: int = sys.maxsize) -> Slice | None:
        """The next slice to read among the first `named` positions, or None until more is ready."""
        posted, ready, stop = self._posted, self.ready, min(self._stop, named)
        for first, start in enumerate(posted):
            if start < stop and start < ready[first]:
                break
        else:
            return None
        positions = range(start, min(ready[first], stop, start + max_pages))
        # Add the following layers that need the same positions, while they fit.
        end = first + 1
        limit = min(len(posted), first + max_pages // len(positions))
        while end < limit and posted[end] == start and ready[end] >= positions.stop:
            end += 1
        self._posted[first:end] = [positions.stop] * (end - first)
        taken = Slice(range(first, end), positions)
        self.in_flight.add(taken)
        return taken

    def arrived(self, taken: Slice) -> None:
        self.in_flight.remove(taken)

    def rewind(self) -> None:
        """Start over on another link: read again what did not arrive, once that link says it is ready."""
        for layers, positions in self.in_flight:
            for layer in layers:
                self._posted[layer] = min(self._posted[layer], positions.start)
        self.in_flight.clear()
        self.ready = [0] * len(self.ready)
