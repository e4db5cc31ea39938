"""The node's half of the stream of KV events. protocol/kv_events.py has the messages and their rules."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal

from pdmesh.cache.events import Event, Stored
from pdmesh.control.server import Server, Session
from pdmesh.errors import InvalidRequest, Overloaded
from pdmesh.mesh.protocol.kv_events import APPLIED, EVENTS, Change, Changes, Subscription

BATCH_HASHES = 8192  # a reply takes changes until it has so many
MAX_SUBSCRIBERS = 256

Snapshot = Callable[[], Mapping[str, Iterable[bytes]]]


class _Backlog:
    """The changes that one subscriber has not been sent. Once over its limit, it keeps nothing."""

    def __init__(self, sequence: int, limit: int) -> None:
        self.sequence = sequence
        self.applied = True  # whether the subscriber is done with the last reply
        self.changed = asyncio.Event()
        self._limit = limit
        self._changes: deque[Change] = deque()
        self._hashes = 0

    def add(self, change: Change) -> None:
        self._hashes += len(change.hashes)
        self._changes.append(change)
        if self._hashes > self._limit:
            self._changes.clear()
        self.changed.set()

    async def wait_for_turn(self, *, with_changes: bool) -> None:
        """Wait until a reply may be sent. Only one is ever in flight, so no queue on the way can grow."""
        while self._hashes <= self._limit:
            if self.applied and (self._changes or not with_changes):
                self.applied = False
                return
            self.changed.clear()
            await self.changed.wait()
        raise Overloaded(f"the subscriber is over {self._limit} hashes behind (events.backlog): start again")

    def take(self) -> Changes:
        reply = Changes(self.sequence, [])
        left = self._hashes - BATCH_HASHES
        while self._changes and self._hashes > left:
            reply.changes.append(self._changes.popleft())
            self._hashes -= len(reply.changes[-1].hashes)
        self.sequence += len(reply.changes)
        return reply


class EventFeed:
    """The server of a node's KV events, on its event loop.

    `snapshot` gives the hashes in each medium, and is called on another thread.
    """

    def __init__(self, server: Server, snapshot: Snapshot, limit: int) -> None:
        self._snapshot = snapshot
        self._limit = limit
        self._sequence = 0
        self._backlogs: dict[tuple[Session, str], _Backlog] = {}
        server.stream(EVENTS, self._serve)
        server.answer(APPLIED, self._applied)

    def publish(self, events: Sequence[Event]) -> None:
        for event in events:
            kind: Literal["stored", "removed"] = "stored" if isinstance(event, Stored) else "removed"
            for start in range(0, len(event.hashes), BATCH_HASHES):  # a router applies a change at one go
                change = Change(kind, event.medium, list(event.hashes[start : start + BATCH_HASHES]))
                self._sequence += 1
                for backlog in self._backlogs.values():
                    backlog.add(change)

    async def _serve(self, session: Session, subscription: Subscription) -> AsyncGenerator[Changes, None]:
        key = (session, subscription.id)
        if key in self._backlogs:
            raise InvalidRequest("that subscription is already open")
        if len(self._backlogs) >= MAX_SUBSCRIBERS:
            raise Overloaded(f"the node already has {MAX_SUBSCRIBERS} subscribers")
        # Before the snapshot is taken, so that no change falls between the two.
        backlog = self._backlogs[key] = _Backlog(self._sequence, self._limit)
        try:
            for part in _parts(await asyncio.to_thread(self._snapshot)):
                await backlog.wait_for_turn(with_changes=False)
                yield Changes(backlog.sequence, [part], snapshot=True)
            await backlog.wait_for_turn(
                with_changes=False
            )  # even an empty reply says that the snapshot is whole
            while True:
                yield backlog.take()
                await backlog.wait_for_turn(with_changes=True)
        finally:
            del self._backlogs[key]

    def _applied(self, session: Session, subscription: Subscription) -> None:
        if backlog := self._backlogs.get((session, subscription.id)):
            backlog.applied = True
            backlog.changed.set()


def _parts(snapshot: Mapping[str, Iterable[bytes]]) -> Iterator[Change]:
    for medium, hashes in snapshot.items():
        left = iter(hashes)
        while part := list(islice(left, BATCH_HASHES)):
            yield Change("stored", medium, part)
