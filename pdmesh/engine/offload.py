"""The glue between the scheduler and the cache tiers: it starts copies, and reports their ends."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from pdmesh.cache.events import Event, Removed, Stored
from pdmesh.cache.tiers.prefetch import Prefetch
from pdmesh.cache.tiers.stack import Tiers
from pdmesh.engine.model_thread import ModelThread
from pdmesh.engine.scheduler.sequence import Sequence


class Offload:
    """The `OffloadBackend` over real tiers. The scheduler calls it under the model thread's lock.

    Answers go by way of the event loop, so no thread of the tiers ever waits for that lock.
    """

    def __init__(self, tiers: Tiers, model_thread: ModelThread, loop: asyncio.AbstractEventLoop) -> None:
        self.tiers = tiers
        self._model_thread = model_thread
        self._loop = loop
        self._prefetches: dict[Sequence, Prefetch] = {}

    def prefetch(self, sequence: Sequence, hashes: list[bytes]) -> None:
        prefetch = self.tiers.prefetch(hashes)
        self.drop(sequence)
        self._prefetches[sequence] = prefetch
        self._when_done(prefetch.done, partial(self._prefetched, sequence, prefetch))

    def load(self, sequence: Sequence, start: int, blocks: list[int]) -> None:
        load = self._prefetches[sequence].load(start, blocks)
        self._model_thread.loads[sequence] = load
        self.drop(sequence)
        self._when_done(load.done, partial(self._model_thread.on_load, sequence))

    def drop(self, sequence: Sequence) -> None:
        if prefetch := self._prefetches.pop(sequence, None):
            prefetch.close()

    def save(self, hashes: list[bytes], blocks: list[int]) -> None:
        self._when_done(self.tiers.save(hashes, blocks), partial(self._saved, blocks))

    def _when_done(self, future: Future[None], callback: Callable[[], None]) -> None:
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(callback))

    def _prefetched(self, sequence: Sequence, prefetch: Prefetch) -> None:
        with self._model_thread.scheduler() as scheduler:
            if self._prefetches.get(sequence) is prefetch:
                scheduler.prefetched(sequence, prefetch.take())

    def _saved(self, blocks: list[int]) -> None:
        with self._model_thread.scheduler() as scheduler:
            scheduler.saved(blocks)


class TierContents:
    """The block hashes that each tier has reported. It publishes each report as KV events."""

    def __init__(self, publish: Callable[[list[Event]], None]) -> None:
        self._publish = publish
        self._lock = threading.Lock()
        self._hashes: defaultdict[str, set[bytes]] = defaultdict(set)

    def update(self, medium: str, stored: list[bytes], removed: list[bytes]) -> None:
        events: list[Event] = [Stored(stored, None, [], medium)] if stored else []
        events += [Removed(removed, medium)] if removed else []
        with self._lock:
            self._hashes[medium].update(stored)
            self._hashes[medium].difference_update(removed)
            if events:
                self._publish(events)

    def snapshot(self) -> dict[str, list[bytes]]:
        with self._lock:
            return {medium: list(hashes) for medium, hashes in self._hashes.items()}
