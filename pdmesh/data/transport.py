"""The interface between the connector and a transport, which is one way to move KV between two processes.

docs/develop/code-map.md lists the steps to add one.
"""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import torch

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import HOST, Region
from pdmesh.data.plan import Blocks, Geometry, Pages
from pdmesh.data.slots import (
    BUCKET_BYTES,
    ENTRY_BYTES,
    LeaseSlots,
    bucket_offset,
    entry_contents,
    entry_offset,
)
from pdmesh.errors import ProtocolError, TransferError
from pdmesh.tasks import uninterruptible
from pdmesh.threads import Executor, in_thread

SLICE_BYTES = 8 << 20  # a link's `slice_bytes`, unless it says otherwise
SMALL_BYTES = 1 << 20  # a read of up to this much never queues behind a larger one
GRACE_SECONDS = 1.0  # for a cancelled read to end by itself, before it is cut off

T = TypeVar("T")
RequestT = TypeVar("RequestT")  # the handshake's request, from the reader
ReplyT = TypeVar("ReplyT")  # the owner's reply to it
Disconnect = Callable[[], None]  # frees what the owner holds for one reader


@dataclass(frozen=True)
class TransportContext:
    """The memory, address and settings that a connector lends to a transport."""

    # Each group's memory, which peers read. Unless the transport `reaches_gpu`, these two may be empty until
    # just before its first `accept` or `connect`, since staging is allocated only once it is needed.
    sources: Sequence[Geometry]
    regions: Sequence[Region]  # all that is read from or into; none overlap, and they outlive the transport
    listen: Address  # numeric, and already checked
    config: TransferConfig
    # The blocks at these positions of a lease, if it is open and they are ready in these layers; otherwise
    # LeaseLost or ProtocolError. Any thread may call it.
    leased: Callable[[str, int, range, range], Blocks]  # (lease, group, layers, positions)
    slots: LeaseSlots = field(default_factory=LeaseSlots)  # for peers to read; not among `regions`
    device: torch.device = HOST  # of the pools, also when the memory above is their staging


class Read(NamedTuple):
    """One slice of a load. It is never empty."""

    lease: str
    layers: range  # as the owner's pool numbers them
    positions: range  # in the lease's block list for this group
    blocks: Blocks  # the owner's blocks at those positions
    heads: range  # as the owner's pool numbers them
    into: Pages
    group: int = 0  # an index into the owner's groups

    def source(self, geometries: Sequence[Geometry]) -> Pages:
        """These pages in the owner's pools. Pages of another shape could overrun `into`, and are refused."""
        if self.group >= len(geometries):
            raise ProtocolError("the owner has no such group")
        geometry = geometries[self.group]
        if (
            self.layers.stop > len(geometry.bases)
            or self.heads.stop > geometry.shape[0]
            or geometry.head_form != self.into.geometry.head_form
        ):
            raise ProtocolError("the owner has no such pages")
        return Pages(geometry, self.layers, self.blocks, self.heads)


class Confirmation(NamedTuple):
    """A reader's question, once it has the bytes, whether their lease still holds."""

    token: bytes  # to look for in the owner's slots
    release: bytes  # a message for the owner, to be delivered only if the token is there


class Verdict(Enum):
    """A link's answer to a Confirmation."""

    UNKNOWN = 0  # the token was not found, so only the owner's control port can tell
    INTACT = 1  # the lease held, and the release is left to the caller
    RELEASED = 2  # the lease held, and the release is on its way


class Breakage(NamedTuple):
    """Why a link is broken. "closed" is this end's own doing, and says nothing about the path."""

    kind: Literal["error", "silence", "closed"]
    reason: str


class Link(ABC):
    """A reader's pooled connection to one owner. It carries many reads at once, of any group.

    A read that fails with TransferError leaves the link broken for good, and the connector makes another.
    """

    breakage: Breakage | None = None
    on_break: Callable[[], None] | None = None  # called on the event loop
    # A load looks at these two before each read, so a link may change them as it goes.
    slice_bytes: int = SLICE_BYTES  # the most that one read carries, unless a single page is larger
    window: int = 4  # how many reads one group of a load keeps in flight
    geometries: Sequence[Geometry] = ()  # of the owner's groups; needed if there is a `min_piece_bytes`
    confirms: bool = False  # it reaches the owner's slots, which an owner of protocol 1 does not have
    reads_by_key: bool = False  # it has `read_by_key`

    @property
    def broken(self) -> bool:
        return self.breakage is not None

    @abstractmethod
    async def read(self, read: Read) -> None:
        """Fill `read.into`. However this ends, cancellation included, nothing writes there afterwards.

        So a cancelled read waits. After GRACE_SECONDS it is cut off: alone if the transport can do that, and
        otherwise by `abort`. A read that makes no progress for `silence_seconds` fails.
        """

    async def read_slots(self, offset: int, nbytes: int) -> bytes | None:
        """These bytes of the owner's slots, as they are now; or None, if this link cannot read them.

        A one-sided link that `confirms` need implement only this. It fails as `read` does.
        """
        return None

    async def confirm(self, confirmation: Confirmation) -> Verdict:
        """Look for the token. Call it only once every read of that lease has returned."""
        bucket = await self.read_slots(bucket_offset(confirmation.token), BUCKET_BYTES)
        return Verdict.INTACT if bucket and confirmation.token in bucket else Verdict.UNKNOWN

    async def read_and_confirm(self, read: Read, confirmation: Confirmation) -> Verdict:
        """The whole of a one-slice load. A link may do it in one step, but looks for the token last."""
        await self.read(read)
        return await self.confirm(confirmation)

    async def find(self, key: bytes) -> bytes | None:
        """The entry with this key's hash in the owner's slots, if this link can read them and it is there."""
        entry = await self.read_slots(entry_offset(key), ENTRY_BYTES)
        return entry_contents(key, entry) if entry else None

    async def read_by_key(
        self, read: Read, key: bytes, on_entry: Callable[[bytes], Confirmation | None]
    ) -> Verdict:
        """`find`, and if there is an entry, `read_and_confirm` of its lease, all in one exchange.

        It is for a link whose owner picks the blocks, so `read` need name no lease and no blocks. Once the
        pages have come, `on_entry` is called on any thread, and says what to confirm.
        """
        raise NotImplementedError

    @abstractmethod
    def abort(self) -> None:
        """Break the link: the reads on it fail promptly with TransferError, and so do later ones."""

    @abstractmethod
    async def close(self) -> None:
        """Abort, wait until every read has ended, and free what the link holds. It may be called twice."""

    def _raise_if_broken(self) -> None:
        if self.breakage:
            raise TransferError(self.breakage.reason)


class Transport(ABC, Generic[RequestT, ReplyT]):
    """Both ends of one way to move KV: it serves these pools to readers, and links to other owners.

    A link begins with a handshake over the control plane. The reader sends a `request_type`, and the owner's
    `accept` returns a `reply_type`. The field names of those two dataclasses are part of the wire protocol.
    A field of the reply that is None is not sent.
    """

    name: ClassVar[str]
    reaches_gpu: ClassVar[bool] = False
    min_piece_bytes: ClassVar[int] = 0  # of a one-sided transport: smaller pieces are gathered at the owner
    request_type: ClassVar[type[Any]]
    reply_type: ClassVar[type[Any]]
    rejected = 0  # unauthenticated connections and invalid requests so far

    @classmethod
    @abstractmethod
    async def open(cls, context: TransportContext) -> Self:
        """Start serving `context`. Raises Unavailable, saying what is missing and how to get it."""

    @abstractmethod
    def accept(self, request: RequestT) -> tuple[ReplyT, Disconnect]:
        """Admit a reader, or raise Unavailable. Returns the reply, and a callback for when the reader is
        gone, which is called exactly once.
        """

    def deliver_releases(self, reply: ReplyT, deliver: Callable[[bytes], None]) -> None:
        """If links carry releases, pass those of the reader that got `reply` to `deliver`, on the loop."""

    def collect_releases(self) -> None:
        """Deliver now the releases that have arrived, and that the loop has yet to come to."""

    @abstractmethod
    async def connect(self, host: str, handshake: Callable[[RequestT], Awaitable[ReplyT]]) -> Link:
        """Link to the owner at the numeric `host`, and prove that it works; or raise Unavailable."""

    @abstractmethod
    async def close(self) -> None:
        """Stop serving. The connector has closed every link and disconnected every reader before."""


class Cutoff:
    """The event loop's way to end one read that is blocked on a worker thread."""

    def __init__(self) -> None:
        self.fired = False
        self._lock = threading.Lock()
        self._wake: Callable[[], None] | None = None

    def fire(self) -> None:
        with self._lock:
            self.fired = True
            if self._wake:
                self._wake()

    @contextlib.contextmanager
    def by(self, wake: Callable[[], None]) -> Iterator[None]:
        """Let `fire` call `wake` inside the block, and never after it."""
        with self._lock:
            if self.fired:
                raise ConnectionAbortedError("the read was cancelled")
            self._wake = wake
        try:
            yield
        finally:
            with self._lock:
                self._wake = None


class ThreadedLink(Link):
    """A link whose reads are blocking calls. Its threads are its own, so a stalled peer delays no other.

    Reads of up to SMALL_BYTES, those of up to SLICE_BYTES, and larger ones each have `streams` threads. One
    that ends a read takes the next from its queue at once, without a turn of the event loop.
    """

    slice_bytes = 64 << 20  # each read waits a few times for the GIL

    def __init__(self, name: str, streams: int) -> None:
        self.window = 2 * streams  # so that each stream has its next slice waiting
        self._small = Executor(name, streams)
        self._medium = Executor(name, streams)
        self._large = Executor(name, streams)
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()

    @abstractmethod
    def _read(self, read: Read, cutoff: Cutoff) -> None:
        """Runs on a worker thread. An OSError breaks the link, unless `cutoff` has fired."""

    async def read(self, read: Read) -> None:
        await self._on_thread(lambda cutoff: self._read(read, cutoff), read.into.nbytes)

    async def _on_thread(self, job: Callable[[Cutoff], T], nbytes: int) -> T:
        """Run a job that moves `nbytes`, by the rules of `read` and `_read`."""
        self._raise_if_broken()
        ended = asyncio.Event()
        cutoff = Cutoff()
        executor = (
            self._small if nbytes <= SMALL_BYTES else self._medium if nbytes <= SLICE_BYTES else self._large
        )
        try:
            work = executor.submit(lambda: self._run(job, cutoff))
        except RuntimeError as error:  # no thread can be had. As "closed", a load would retry without end
            self._break(Breakage("error", str(error)))
            raise TransferError(str(error)) from None
        work.add_done_callback(lambda _: self._loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not work.cancel():
                overdue = self._loop.call_later(GRACE_SECONDS, cutoff.fire)
                work.add_done_callback(lambda _: self._loop.call_soon_threadsafe(overdue.cancel))
                await uninterruptible(ended.wait())
            raise
        return work.result()

    def _run(self, job: Callable[[Cutoff], T], cutoff: Cutoff) -> T:
        self._raise_if_broken()
        try:
            return job(cutoff)
        except OSError as error:
            if not cutoff.fired:
                self._fail(error)
                self._raise_if_broken()
            raise  # to nobody, since the read was cancelled

    def _fail(self, error: OSError) -> None:
        """Break the link because of `error`. Any thread may call it."""
        if isinstance(error, TimeoutError):
            self._break(Breakage("silence", str(error)))
        else:
            self._break(Breakage("error", f"the read failed: {error}"))

    def abort(self) -> None:
        self._break(Breakage("closed", "the link was closed"))

    def _break(self, breakage: Breakage) -> None:
        with self._lock:
            if self.breakage:
                return
            self.breakage = breakage
            self._wake_threads()
        if self.on_break:
            self._loop.call_soon_threadsafe(self.on_break)

    def _wake_threads(self) -> None:
        """End the calls that the threads are blocked in, if they can block. The lock is held."""

    async def close(self) -> None:
        self.abort()
        await in_thread(self._join_threads)

    def _join_threads(self) -> None:
        for executor in (self._small, self._medium, self._large):
            executor.close()
