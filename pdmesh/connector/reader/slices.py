"""The arithmetic of a load: which pages it reads next, and from which rank. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from pdmesh.errors import Mismatch
from pdmesh.layout import KVLayout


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

    def take(self, max_pages: int) -> Slice | None:
        """The next slice to read, or None until more is ready."""
        posted, ready = self._posted, self.ready
        for first, start in enumerate(posted):
            if start < self._stop and start < ready[first]:
                break
        else:
            return None
        positions = range(start, min(ready[first], self._stop, start + max_pages))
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


def assign_heads(ours: KVLayout, theirs: Sequence[KVLayout]) -> dict[int, range]:
    """The model's heads to read from each of `theirs`, by index. Readers spread over replicas by rank."""
    shares = {}
    head = ours.heads.start
    while head < ours.heads.stop:
        holders = [index for index, layout in enumerate(theirs) if head in layout.heads]
        if not holders:
            given = ", ".join(f"{layout.tp_rank} of {layout.tp_size}" for layout in theirs)
            raise Mismatch(
                f"tp_rank differs: rank {ours.tp_rank} of {ours.tp_size} here needs KV head {head}, "
                f"which none of the manifests holds (they are from rank {given})"
            )
        index = holders[ours.tp_rank % len(holders)]
        shares[index] = range(head, min(ours.heads.stop, theirs[index].heads.stop))
        head = shares[index].stop
    return shares
