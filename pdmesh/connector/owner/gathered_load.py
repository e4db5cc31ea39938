"""The owner's end of a load that has asked for its pieces to be gathered."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from pdmesh.connector.protocol import Ready
from pdmesh.data.plan import Blocks
from pdmesh.data.staging.copier import Copier, CopyQueue
from pdmesh.data.staging.send import SendStaging
from pdmesh.data.staging.windows import LoadKey, StagedLease, WindowTable
from pdmesh.errors import Unavailable

MAX_WAIT_SECONDS = 0.25  # for room. Windows turn over far sooner, unless their readers have stalled


class GatheredLoad:
    """One load's heads of one group, as a lease of its own in the staging for small pieces.

    The load could also read the pool. So nothing that goes wrong here harms the lease: `progress` raises
    Unavailable, and the reader goes on directly. Its methods belong to the event loop.
    """

    def __init__(
        self,
        key: LoadKey,
        heads: range,
        blocks: Blocks,
        layers: int,
        staging: SendStaging,
        copier: Copier,
        notify: Callable[[], None],
    ) -> None:
        self.heads = heads
        self._key = key
        self._staging = staging
        self._notify = notify
        self._written = [0] * layers
        self._lease = StagedLease(blocks, self._written, notify, self._give_up, prefetch=False, heads=heads)
        self._copies = CopyQueue(copier, self._give_up)
        self._loop = asyncio.get_running_loop()
        self._failure = ""
        self._closed = False

    def follow(self, start: int) -> None:
        self._tell(lambda table: table.follow(self._lease, self._key, start))

    def unfollow(self) -> None:
        self._tell(lambda table: table.unfollow(self._lease, self._key))

    def consume(self, position: int) -> None:
        self._tell(lambda table: table.consume(self._lease, self._key, position))

    def close(self) -> Future[None]:
        """Free its windows. The lease must have ended. The future ends once no copy reads its blocks."""
        self._closed = True
        return self._copies.submit_first(lambda: self._staging.apply(lambda table: table.remove(self._lease)))

    def progress(self, written: list[int], blocks: Blocks) -> Ready:
        """Gather what has been written since the last call, and say what the load can read by now."""
        if self._failure:
            raise Unavailable(f"the owner cannot gather: {self._failure}")
        if written != self._written:
            self._written = written

            def mark(table: WindowTable) -> None:
                self._lease.blocks = blocks
                table.mark(self._lease, written)

            self._tell(mark)
        return ready_in(self._lease, self._key)

    def _tell(self, event: Callable[[WindowTable], None]) -> None:
        def apply_and_watch(table: WindowTable) -> None:
            event(table)
            if (load := self._lease.loads.get(self._key)) and table.is_waiting(load):
                later = (MAX_WAIT_SECONDS, self._give_up_if_waiting, load.position)
                self._loop.call_soon_threadsafe(self._loop.call_later, *later)

        if not self._closed:
            self._copies.submit_first(lambda: self._staging.apply(apply_and_watch))

    def _give_up_if_waiting(self, position: int) -> None:
        load = self._lease.loads.get(self._key)
        if load and not load.window and load.position == position:
            self._give_up("its staging is full")

    def _give_up(self, reason: object) -> None:
        self._failure = str(reason)
        self._notify()


def ready_in(lease: StagedLease, key: LoadKey) -> Ready:
    """What one load can read in staging now.

    A load reports its progress whenever there may be another window. And it gets that one only then, with
    no read of the last in flight.
    """
    load = lease.loads.get(key)
    window = load.window if load else None
    return Ready(window.copied, (window.ring.start, window.ring.stop)) if window else Ready([])
