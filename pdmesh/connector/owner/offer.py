"""One lease's blocks at their owner: which are ready, where a reader finds them, and when they are free."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from pdmesh.connector import protocol
from pdmesh.connector.block_list import pack
from pdmesh.connector.gathering import Gathering
from pdmesh.connector.owner.ending import Ending
from pdmesh.connector.owner.gathered_load import GatheredLoad, ready_in
from pdmesh.connector.owner.lease_table import LeaseRecord, Outcome
from pdmesh.connector.owner.offered_group import OfferedGroup
from pdmesh.connector.protocol import Ready
from pdmesh.connector.ranks import TpRank
from pdmesh.control.messages import Hello
from pdmesh.data.device import After, check_after, event_for
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool
from pdmesh.data.staging.copier import Copier, CopyQueue
from pdmesh.data.staging.send import SendStaging
from pdmesh.data.staging.windows import LoadKey, StagedLease, WindowTable
from pdmesh.errors import Error, InvalidRequest, LeaseLost, ProtocolError
from pdmesh.threads import shared_future

log = logging.getLogger(__name__)

# A notice waits until it is worth a read of its own or covers every layer, but only so long.
NOTICE_BYTES = 1 << 20
NOTICE_SECONDS = 0.02


@dataclass(frozen=True)
class OwnerContext:
    """The state that all the offers of one connector share."""

    pools: Mapping[str, KVPool]
    copier: Copier | None  # if the pools are staged, or on a GPU, where a mark must wait for its kernels
    send_staging: Sequence[SendStaging]  # one for each pool, or none
    gathering: Gathering
    always_staged: Callable[[], bool]  # whether readers need staging, so that copying need not wait for one
    sync_staging: bool
    collect_releases: Callable[[], None]  # delivers those that have come over a link, and wait for the loop

    @property
    def wait_for_copies(self) -> bool:
        """Whether marking blocks ready returns only once they are staged."""
        return self.sync_staging and self.always_staged()


class Offer:
    """The blocks behind one lease: how much of them is written and staged, and the readers that follow that.

    It has every group of its connector, if only with no blocks. `mark_ready`, `extend`, `attach` and `seal`
    may be called from any thread; all else belongs to the event loop.
    """

    def __init__(
        self,
        record: LeaseRecord,
        blocks: Mapping[str, Blocks],
        context: OwnerContext,
        revoke: Callable[[], None],
        *,
        growing: bool,
        attachment: bytes | None,
    ) -> None:
        self.record = record
        self.context = context
        self.revoke = revoke
        self.growing = growing
        self.sealed = not growing  # from then on its block lists and its attachment stay as they are
        self.attachment = attachment
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.on_complete: Callable[[], None] | None = None  # called by a mark, on any thread
        self.freed = Ending()
        self.groups: dict[str, OfferedGroup] = {}
        for index, (name, pool) in enumerate(context.pools.items()):
            ready = [0] * pool.layout.layers
            staged = StagedLease(
                blocks[name],
                ready,
                self._notify,
                self._on_error,
                bool(context.send_staging) and context.always_staged(),
                record.readers or 1,
            )
            staging = context.send_staging[index] if context.send_staging else None
            self.groups[name] = OfferedGroup(pool.layout, staged, staging)

        self._device = next(iter(context.pools.values())).device
        self._copies = CopyQueue(context.copier, self._on_fault) if context.copier else None
        self._digest: int | None = None
        self._failure: Error | None = None
        self._followers: set[asyncio.Event] = set()
        self._first_reader: Future[bool] | None = None  # made only if someone waits for it
        self._lock = threading.Lock()
        self._closed = False

    @property
    def complete(self) -> bool:
        return self.sealed and all(group.complete for group in self.groups.values())

    def group(self, name: str) -> OfferedGroup:
        """The group that a reader names."""
        if name not in self.groups:
            raise ProtocolError("the lease has no such group")
        return self.groups[name]

    def digest(self) -> int:
        """Of its block lists. The offer must be sealed."""
        if self._digest is None:
            self._digest = protocol.digest({name: group.blocks for name, group in self.groups.items()})
        return self._digest

    def mark_ready(
        self, marks: Mapping[str, tuple[int, int]] | None = None, *, after: After
    ) -> Future[None] | None:
        """Record that so many layers of so many blocks of each group are written; by default, all.

        Returns the copy that this starts, if any.
        """
        check_after(after, self._device)
        if marks is None:
            marks = {name: (group.layout.layers, len(group.blocks)) for name, group in self.groups.items()}

        def mark() -> None:
            if self._failure:  # this mark's kernels, or an earlier one's, may not have ended well
                return
            for name, (layers, blocks) in marks.items():
                self.groups[name].mark(layers, blocks)
            self._notify()
            if self.on_complete and self.complete:
                self.on_complete()
            for name in marks:
                self.groups[name].stage()

        with self._lock:
            return None if self._closed else self._after_marks(mark, after)

    def extend(self, blocks: Mapping[str, Blocks]) -> None:
        with self._lock:
            self._check_unsealed("extend")
            for name, more in blocks.items():
                self.groups[name].extend(more)
        self._notify()

    def attach(self, attachment: bytes) -> None:
        with self._lock:
            self._check_unsealed("attach")
            if self.attachment is not None:
                raise InvalidRequest("the lease already has an attachment")
            self.attachment = attachment

    def seal(self, after: After) -> Future[None] | None:
        if not self.growing:
            raise InvalidRequest("seal needs a lease that was offered with growing=True")
        check_after(after, self._device)
        with self._lock:
            self.sealed = True
        return self.mark_ready(after=after)

    def first_reader(self) -> Future[bool]:
        """True once a reader has arrived, or False once the lease has ended with none. Any thread may ask."""
        with self._lock:
            future = self._first_reader = self._first_reader or shared_future()
        self.announce_arrival()
        return future

    def announce_arrival(self) -> None:
        """End the wait for the first reader, if its answer is known. Any thread may call it."""
        if self._first_reader and (self._closed or self.record.arrived):
            with contextlib.suppress(InvalidStateError):
                self._first_reader.set_result(bool(self.record.arrived))

    async def growth(self, known: Mapping[str, int]) -> AsyncGenerator[protocol.Named, None]:
        """Yield each group's blocks beyond those that are `known`, as they are named, until the seal."""
        sent = {name: known.get(name, 0) for name in self.groups}
        with self._following() as changed:
            while True:
                changed.clear()
                self._check_open("sealed")
                sealed = self.sealed  # before the lists are read, since another thread extends them
                named = {name: group.blocks[sent[name] :] for name, group in self.groups.items()}
                if named := {name: blocks for name, blocks in named.items() if len(blocks)}:
                    sent |= {name: sent[name] + len(blocks) for name, blocks in named.items()}
                    yield {name: pack(blocks) for name, blocks in named.items()}
                if sealed:
                    return
                await changed.wait()

    def notices(self, group: OfferedGroup) -> AsyncGenerator[Ready, None]:
        """Yield what is ready in the group's pool itself, until all of it is."""
        return self._coalesced(group, lambda: Ready(group.ready))

    async def staged_notices(
        self, group: OfferedGroup, reader: Hello, load: str, start: int
    ) -> AsyncGenerator[Ready, None]:
        """Yield what one load can read of the group in staging, from `start` on, until that is all."""
        if not group.staging:
            raise ProtocolError("this pool is not staged")
        if self.sealed and start >= len(group.blocks):
            return
        key = LoadKey(reader.epoch, load)
        neighbours = TpRank(group.layout.tp_rank, group.layout.tp_size).overlapping(reader.ranks)
        group.staged.readers = self.record.readers or len(neighbours)
        self._tell_staging(group, lambda table: table.follow(group.staged, key, start))
        try:
            async with contextlib.aclosing(
                self._coalesced(group, lambda: ready_in(group.staged, key))
            ) as notices:
                async for notice in notices:
                    yield notice
        finally:
            self._tell_staging(group, lambda table: table.unfollow(group.staged, key))

    async def gathered_notices(
        self, group: OfferedGroup, reader: Hello, follow: protocol.Follow, heads: range
    ) -> AsyncGenerator[Ready, None]:
        """The same for a load that has these heads gathered for it alone."""
        path = self.context.gathering.path
        if not path or not heads or heads.stop > len(group.layout.heads):
            raise ProtocolError("there is no gathered link, or there are no such heads")
        self._check_open("gathered")
        if self.sealed and follow.start >= len(group.blocks):
            return
        key = LoadKey(reader.epoch, follow.load)
        if key not in group.gathered:
            staging = path.send[follow.group]
            group.gathered[key] = GatheredLoad(
                key, heads, group.blocks, group.layout.layers, staging, path.copier, self._notify
            )
        load = group.gathered[key]
        if load.heads != heads:
            raise ProtocolError("this load has asked for other heads before")
        load.follow(follow.start)
        try:
            notices = self._coalesced(group, lambda: load.progress(group.ready, group.blocks))
            async with contextlib.aclosing(notices):
                async for notice in notices:
                    yield notice
        finally:
            load.unfollow()

    def consume(self, group: OfferedGroup, reader: Hello, load: str, position: int) -> None:
        """Tell staging that a load needs nothing of the group below `position`."""
        key = LoadKey(reader.epoch, load)
        self._tell_staging(group, lambda table: table.consume(group.staged, key, position))
        if key in group.gathered:
            group.gathered[key].consume(position)

    def close(self, outcome: Outcome) -> None:
        """End the offer with its lease. The blocks are free once the copies that read them have ended."""
        if self.timer:
            self.timer.cancel()
        self._wake()
        gathering = None  # its copies are made in order, so the last one stands for all
        for group in self.groups.values():
            self._tell_staging(group, group.leave)
            for load in group.gathered.values():
                gathering = load.close()
        with self._lock:
            self._closed = True
        self.announce_arrival()
        self._free_after([self._after_marks(lambda: None), gathering], outcome)

    def _free_after(self, copies: Sequence[Future[None] | None], outcome: Outcome) -> None:
        if running := next((copy for copy in copies if copy and not copy.done()), None):
            running.add_done_callback(lambda _: self._free_after(copies, outcome))
        else:
            self.freed.set(outcome)

    async def _coalesced(
        self, group: OfferedGroup, progress: Callable[[], Ready]
    ) -> AsyncGenerator[Ready, None]:
        """Yield `progress()` as it grows, but for small steps, until it covers the group."""
        sent = 0  # pages
        due = None  # when the pages that are held back must be announced
        with self._following() as changed:
            while not self.sealed or sent < len(group.blocks) * group.layout.layers:
                changed.clear()
                self._check_open("ready")
                notice = progress()
                new_pages = sum(notice.blocks) - sent
                if new_pages > 0:
                    due = due or self.loop.time() + NOTICE_SECONDS
                    large = new_pages * group.layout.page_bytes >= NOTICE_BYTES
                    all_layers = notice.blocks[0] == notice.blocks[-1]
                    if large or all_layers or self.loop.time() >= due:
                        sent += new_pages
                        due = None
                        yield notice
                        continue
                else:
                    due = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()

    @contextlib.contextmanager
    def _following(self) -> Iterator[asyncio.Event]:
        """An event that is set whenever there may be news for a reader."""
        changed = asyncio.Event()
        self._followers.add(changed)
        try:
            yield changed
        finally:
            self._followers.discard(changed)

    def _check_open(self, awaited: str) -> None:
        if self.record.outcome:
            raise self._failure or LeaseLost(f"the lease was {self.record.outcome} before it was {awaited}")

    def _check_unsealed(self, call: str) -> None:
        if not self.growing:
            raise InvalidRequest(f"{call} needs a lease that was offered with growing=True")
        if self.sealed:
            raise InvalidRequest(f"{call} comes too late: the lease is sealed")

    def _after_marks(self, job: Callable[[], None], after: After = None) -> Future[None] | None:
        """Run `job` after the marks so far and their copies; without a copy engine, now. A fault revokes."""
        if not self._copies:
            job()
            return None
        try:
            return self._copies.submit(job, after=event_for(after, self._device))
        except RuntimeError as error:
            self._on_fault(error)
            return None

    def _tell_staging(self, group: OfferedGroup, event: Callable[[WindowTable], None]) -> None:
        """Queue an event that need not wait for any kernel."""
        staging = group.staging
        if staging and self._copies and not self._closed:
            self._copies.submit_first(lambda: staging.apply(event))

    def _on_fault(self, error: Exception) -> None:
        self._on_error(LeaseLost(f"the copy engine failed: {error}"))

    def _on_error(self, error: Error) -> None:
        if self._closed or self._failure:
            return
        log.error("revoking a lease: %s", error)
        self._failure = error
        self.record.cause = error.message
        self.loop.call_soon_threadsafe(self.revoke)

    def _notify(self) -> None:
        if self._followers:  # a follower that joins later checks what is ready before it waits
            self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for changed in self._followers:
            changed.set()
