"""The rules of the owner's staging: which part of which lease is in which staging blocks. It does no I/O.

Staging is a cache of windows. A window is a run of one lease's positions, in a run of staging blocks. A load
reads one window at a time, and pins it until the load reports that it is past it. That report is the only
proof that no read is in flight, since the owner cannot see a one-sided read. Any other window may be evicted,
because the lease holds its blocks in the pool and they can be copied again.

Most of staging is shared, and windows there are as long as room allows. Stalled readers can pin all of that,
so the rest is cut into short, equal reserves, which are rationed by reader.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pdmesh.data.plan import Blocks
from pdmesh.data.staging.free_runs import FreeRuns
from pdmesh.errors import Error

RESERVES = 12
RESERVE_FRACTION = 32  # each is this fraction of staging


class LoadKey(NamedTuple):
    """The name of one load of a lease."""

    reader: str  # the reading process
    load: str


@dataclass(eq=False)
class StagedLease:
    """One lease's state in staging. Other threads may look up its windows, and those of its loads."""

    blocks: Blocks
    written: list[int]  # by layer: how many leading blocks the engine has marked ready
    on_change: Callable[[], None]  # a load may have more to read
    on_error: Callable[[Error], None]
    prefetch: bool  # stage what is written before a reader comes, if there is room
    readers: int = 1  # how many are expected
    heads: range | None = None  # stage only these, page after page from the start of each ring
    windows: tuple["Window", ...] = ()  # they never overlap, so a TCP read's positions name its blocks
    loads: dict[LoadKey, "StagedLoad"] = field(default_factory=dict)
    frontier: int = 0  # from here on, no position has had a window or been skipped
    removed: bool = False

    def window_at(self, position: int) -> "Window | None":
        return next((window for window in self.windows if position in window.positions), None)


@dataclass(eq=False)
class Window:
    """A run of a lease's positions in staging. Position p is in block `ring[p % len(ring)]`."""

    lease: StagedLease
    positions: range
    ring: range  # as long as `positions`
    reserve: range | None  # the reserve that holds the ring, unless that is in the shared part
    copied: list[int]  # by layer: the position up to which it is filled. Replaced, and never changed
    pins: int = 0
    served: int = 0  # loads that have pinned it so far


@dataclass(eq=False)
class StagedLoad:
    """One load's progress through a lease."""

    lease: StagedLease
    key: LoadKey
    position: int = 0  # it needs nothing below this
    streams: int = 0  # of notices. A load that reconnects may have two for a while
    window: Window | None = None  # the one that it pins


class WindowCopy(NamedTuple):
    """An instruction to copy some pages from the pool into a window."""

    window: Window
    layers: range
    positions: range


class WindowTable:
    """The windows of all leases in `capacity` staging blocks. No event's cost depends on how many are open.

    After each event, the caller carries out every `next_copy`.
    """

    def __init__(self, capacity: int) -> None:
        self.reserve_blocks = size = max(1, capacity // RESERVE_FRACTION)
        self.reserves = min(RESERVES, capacity * RESERVES // RESERVE_FRACTION)
        self.shared_blocks = capacity - self.reserves * size
        self._shared = FreeRuns(range(self.shared_blocks))
        self._free_reserves = [range(at, at + size) for at in range(self.shared_blocks, capacity, size)]
        self._evictable: dict[Window, None] = {}  # the newest goes first, as it will be read last
        self._unfilled: OrderedDict[Window, None] = OrderedDict()  # those that may have something to copy
        # The readers take turns, and so do each reader's loads.
        self._waiting: OrderedDict[str, OrderedDict[StagedLoad, None]] = OrderedDict()
        self._pins: Counter[str] = Counter()  # by reader
        self._reserve_pins: Counter[str] = Counter()

    def mark(self, lease: StagedLease, written: list[int]) -> None:
        """Record that more of a lease is written."""
        if lease.removed:
            return
        lease.written = written
        for window in lease.windows:
            if window.copied[-1] < window.positions.stop:
                self._unfilled[window] = None
        if lease.prefetch and not self._waiting and lease.frontier < written[0]:
            positions = self._wanted(lease, lease.frontier)[: self.shared_blocks]
            if len(positions) <= self._shared.longest:
                self._evictable[self._open(lease, positions)] = None
        for load in lease.loads.values():
            self._place(load)
        self._serve_waiting()

    def follow(self, lease: StagedLease, key: LoadKey, start: int) -> None:
        """Record that a load listens for notices, and needs nothing below `start`."""
        if not lease.removed:
            lease.loads.setdefault(key, StagedLoad(lease, key)).streams += 1
            self.consume(lease, key, start)

    def unfollow(self, lease: StagedLease, key: LoadKey) -> None:
        """Record that a stream of notices has ended. The load may still be reading, so its pin stays."""
        if load := lease.loads.get(key):
            load.streams -= 1
            self.consume(lease, key, load.position)

    def consume(self, lease: StagedLease, key: LoadKey, position: int) -> None:
        """Record that a load needs nothing below `position`, and has no read in flight there."""
        load = lease.loads.get(key)
        if not load:
            return
        load.position = max(load.position, position)
        lease.frontier = max(lease.frontier, load.position)
        if load.window and load.position >= load.window.positions.stop:
            self._unpin(load, load.window)
        if not load.streams and not load.window:
            del lease.loads[key]
        self._place(load)
        self._serve_waiting()

    def remove(self, lease: StagedLease) -> None:
        """Free all that a lease has. It must have ended, so that no read of it can be confirmed any more."""
        lease.removed = True
        for load in lease.loads.values():
            self._stop_waiting(load)
            if load.window:
                self._unpin(load, load.window)
        lease.loads.clear()
        for window in lease.windows:
            self._close(window)
        self._serve_waiting()

    def is_waiting(self, load: StagedLoad) -> bool:
        """Whether a load has something to read, and no room for it."""
        return load in self._waiting.get(load.key.reader, ())

    def next_copy(self, max_pages: int) -> WindowCopy | None:
        """The next copy, of as many layers as fit in `max_pages`. Its window has no more until `filled`."""
        while self._unfilled:
            window, _ = self._unfilled.popitem(last=False)
            stops = (min(written, window.positions.stop) for written in window.lease.written)
            missing = [range(start, stop) for start, stop in zip(window.copied, stops, strict=True)]
            for first, positions in enumerate(missing):
                if positions:
                    layers = missing[first : first + max(1, max_pages // len(positions))].count(positions)
                    return WindowCopy(window, range(first, first + layers), positions)
        return None

    def filled(self, copy: WindowCopy) -> None:
        """Record that a copy has ended."""
        window, layers, positions = copy
        window.copied = [positions.stop if layer in layers else n for layer, n in enumerate(window.copied)]
        self._unfilled[window] = None
        window.lease.on_change()

    def _place(self, load: StagedLoad) -> None:
        """Give a load that has something to read its next window, or a place in the queue for one."""
        lease = load.lease
        if load.window or not load.streams or load.position >= lease.written[0]:
            self._stop_waiting(load)
            return
        window = lease.window_at(load.position)
        if window and not window.reserve:
            self._pin(load, window)
        elif load.position < lease.written[-1]:
            self._waiting.setdefault(load.key.reader, OrderedDict())[load] = None
        else:
            # Its later layers are not written, and it would pin a window for as long as the engine takes.
            # So it gets only room that nobody waits for, and tries again at the next mark.
            self._stop_waiting(load)
            if not self._waiting and (window := self._open_shared(load)):
                self._pin(load, window)

    def _serve_waiting(self) -> None:
        turns = list(self._waiting)
        for reader in turns:  # it grows: a reader that was served has another turn, after all the others
            load = next(iter(self._waiting[reader]))
            if window := self._window_for(load):
                self._pin(load, window)
                if reader in self._waiting:
                    self._waiting.move_to_end(reader)
                    turns.append(reader)

    def _window_for(self, load: StagedLoad) -> Window | None:
        """The window that a waiting load may pin now, which is opened if need be."""
        lease = load.lease
        window = lease.window_at(load.position) or self._open_shared(load)
        if window and not window.reserve:
            return window
        # Half of the reserves are kept for readers that have none, however many loads another has stalled.
        if self._reserve_pins[load.key.reader] and len(self._free_reserves) <= self.reserves // 2:
            return None
        if not window and self._free_reserves:
            length = min(self.reserve_blocks, lease.written[-1] - load.position)
            return self._open(lease, self._wanted(lease, load.position)[:length], self._free_reserves.pop())
        return window

    def _open_shared(self, load: StagedLoad) -> Window | None:
        """Open a window of up to a reader's fair share, evicting for it. None if a reserve is longer."""
        readers = max(len(self._pins) + (load.key.reader not in self._pins), len(self._waiting))
        share = max(self.reserve_blocks, self.shared_blocks // readers)
        positions = self._wanted(load.lease, load.position)[:share]
        while self._shared.longest < len(positions) and self._evictable:
            self._close(self._evictable.popitem()[0])
        if self._shared.longest < min(len(positions), self.reserve_blocks):
            return None
        return self._open(load.lease, positions[: self._shared.longest])

    def _wanted(self, lease: StagedLease, start: int) -> range:
        """The positions for a window from `start`: what is written, rounded up if that is very little."""
        later = [window.positions.start for window in lease.windows if window.positions.start > start]
        return range(
            start, min(max(lease.written[0], start + self.reserve_blocks), len(lease.blocks), *later)
        )

    def _open(self, lease: StagedLease, positions: range, reserve: range | None = None) -> Window:
        ring = reserve[: len(positions)] if reserve else self._shared.take(len(positions))
        window = Window(lease, positions, ring, reserve, [positions.start] * len(lease.written))
        lease.windows = (*lease.windows, window)
        lease.frontier = max(lease.frontier, positions.stop)
        self._unfilled[window] = None
        return window

    def _close(self, window: Window) -> None:
        window.lease.windows = tuple(other for other in window.lease.windows if other is not window)
        self._evictable.pop(window, None)
        self._unfilled.pop(window, None)
        if window.reserve:
            self._free_reserves.append(window.reserve)
        else:
            self._shared.give_back(window.ring)

    def _pin(self, load: StagedLoad, window: Window) -> None:
        self._stop_waiting(load)
        self._evictable.pop(window, None)
        window.pins += 1
        window.served += 1
        self._pins[load.key.reader] += 1
        if window.reserve:
            self._reserve_pins[load.key.reader] += 1
        load.window = window
        load.lease.on_change()

    def _unpin(self, load: StagedLoad, window: Window) -> None:
        load.window = None
        window.pins -= 1
        self._pins -= Counter([load.key.reader])  # unlike a plain decrement, this forgets a count of zero
        if window.reserve:
            self._reserve_pins -= Counter([load.key.reader])
        if window.pins:
            return
        if window.reserve or window.served >= load.lease.readers:
            self._close(window)
        else:
            self._evictable[window] = None

    def _stop_waiting(self, load: StagedLoad) -> None:
        if loads := self._waiting.get(load.key.reader):
            loads.pop(load, None)
            if not loads:
                del self._waiting[load.key.reader]
