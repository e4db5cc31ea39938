"""The requests that a plan serves. Their blocks are named from the trace's ids, and no prompt is written."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pdmesh.planner.traces import Entry


class Arrival(NamedTuple):
    """One request of a workload: when it comes, and from which copy of the trace."""

    at: float
    copy: int
    entry: Entry


class Workload:
    """A trace, `copies` times over in the same span of time. Copies share no prefix.

    Each starts at a different point of the trace and wraps around, so that their bursts do not coincide.
    """

    def __init__(self, entries: Iterable[Entry], copies: int = 1) -> None:
        self._entries = list(entries)
        self._copies = copies
        self.prompt_tokens = copies * sum(entry.input_length for entry in self._entries)

    def __len__(self) -> int:
        return len(self._entries) * self._copies

    def __iter__(self) -> Iterator[Arrival]:
        return heapq.merge(*map(self._copy, range(self._copies)))

    def _copy(self, copy: int) -> Iterator[Arrival]:
        entries = self._entries
        span = entries[-1].at if entries else 0.0
        shift = span * copy / self._copies
        start = bisect_left(entries, shift, key=lambda entry: entry.at)
        for at in range(start - len(entries), start):  # the negative ones come first
            yield Arrival(entries[at].at - shift + (span if at >= 0 else 0), copy, entries[at])


def block_names(arrival: Arrival, size: int) -> list[bytes]:
    """A stand-in for the hash of each block that the prompt and its answer will fill.

    Two are equal exactly when the real hashes would be, in a replay of the trace.
    """
    entry = arrival.entry
    ids, run = entry.hash_ids, entry.run
    shared = min(len(ids) * run, entry.input_length) // size
    blocks = (entry.input_length + entry.output_length - 1) // size
    # Python's hash of a tuple of integers has 64 bits, and is the same in every process.
    names = []
    parent = arrival.copy
    for start in range(0, shared * size, size):
        parent = hash((parent, *ids[start // run : (start + size - 1) // run + 1]))
        names.append(parent)
    names += [hash((entry.line, (arrival.copy, at))) for at in range(shared, blocks)]
    return [each.to_bytes(8, signed=True) for each in names]
