"""What every transport is to the connector. tests/data/conformance.py holds them all to it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import Region
from pdmesh.data.plan import Blocks, Geometry, Pages
from pdmesh.errors import ProtocolError, TransferError
from pdmesh.tasks import uninterruptible
from pdmesh.threads import Executor, in_thread

SLICE_BYTES = 8 << 20  # the most that one read carries, unless a single page is larger
SMALL_BYTES = 1 << 20  # a read of up to this much never queues behind a larger one

Ask = TypeVar("Ask")
Answer = TypeVar("Answer")
Disconnect = Callable[[], None]


@dataclass(frozen=True)
class TransportContext:
    """What a connector lends to a transport."""

    source: Geometry  # the memory that peers read
    regions: Sequence[Region]  # all that is read from or into; it outlives the transport
    listen: Address  # numeric, and already checked
    config: TransferConfig
    # The blocks at these positions of a lease, if it is open and they are ready in these layers; otherwise
    # LeaseLost or ProtocolError. Any thread may call it.
    leased: Callable[[str, range, range], Blocks]  # (lease, layers, positions)


class Read(NamedTuple):
    """One slice of a load. It is never empty."""

    lease: str
    layers: range
    positions: range  # in the lease's block list
    blocks: Blocks  # the owner's blocks at those positions
    heads: range  # as the owner's pool numbers them
    into: Pages

    def source(self, geometry: Geometry) -> Pages:
        """These pages at the owner. Were they of another shape, their pieces could overrun `into`."""
        if (
            self.layers.stop > len(geometry.bases)
            or self.heads.stop > geometry.shape[0]
            or geometry.shape[1:] != self.into.geometry.shape[1:]
        ):
            raise ProtocolError("the owner has no such pages")
        return Pages(geometry, self.layers, self.blocks, self.heads)


class Link(ABC):
    """A reader's pooled connection to one owner. It carries many reads at once.

    A read that fails with TransferError leaves the link `broken` for good, and the connector makes another.
    """

    broken = False

    @abstractmethod
    async def read(self, read: Read) -> None:
        """Fill `read.into`. However this ends, cancellation included, nothing writes there afterwards.

        So cancelling only waits; `abort` is what hurries it. A read that makes no progress for
        `silence_seconds` fails.
        """

    @abstractmethod
    def abort(self) -> None:
        """Break the link: the reads on it fail promptly with TransferError, and so do later ones."""

    @abstractmethod
    async def close(self) -> None:
        """Abort, wait until every read has ended, and free what the link holds. It may be called twice."""


class Transport(ABC, Generic[Ask, Answer]):
    """Both ends of one way to move KV. The handshake's two dataclasses travel over the control plane."""

    name: ClassVar[str]
    reaches_gpu: ClassVar[bool] = False
    request_type: ClassVar[type[Any]]
    reply_type: ClassVar[type[Any]]
    rejected = 0  # strangers and junk

    @classmethod
    @abstractmethod
    async def open(cls, site: TransportContext) -> Self:
        """Start serving `site`. Raises Unavailable, saying what is missing and how to get it."""

    @abstractmethod
    def accept(self, ask: Ask) -> tuple[Answer, Disconnect]:
        """Admit a reader, or raise Unavailable. The hang-up frees this end, and is called exactly once."""

    @abstractmethod
    async def connect(self, host: str, handshake: Callable[[Ask], Awaitable[Answer]]) -> Link:
        """Link to the owner at the numeric `host`, and prove that it works; or raise Unavailable."""

    @abstractmethod
    async def close(self) -> None:
        """Stop serving. The connector has closed every link and hung up on every reader before."""


class ThreadedLink(Link):
    """A link whose reads are blocking calls. Its threads are its own, so a stalled peer delays no other.

    Small and large reads each have `streams` threads. One that ends a read takes the next from its queue
    at once, without a turn of the event loop.
    """

    def __init__(self, name: str, streams: int) -> None:
        self._small = Executor(name, streams)
        self._large = Executor(name, streams)

    @abstractmethod
    def _read(self, read: Read) -> None:
        """Runs on a worker thread. An OSError breaks the link."""

    async def read(self, read: Read) -> None:
        self._check()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        work = (self._small if read.into.nbytes <= SMALL_BYTES else self._large).submit(
            lambda: self._run(read)
        )
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not work.cancel():
                await uninterruptible(ended.wait())
            raise
        work.result()

    def _run(self, read: Read) -> None:
        self._check()
        try:
            self._read(read)
        except OSError as error:
            self.abort()
            raise TransferError(f"the read failed: {error}") from None

    def _check(self) -> None:
        if self.broken:
            raise TransferError("the link is broken")

    def abort(self) -> None:
        self.broken = True

    async def close(self) -> None:
        self.abort()
        await in_thread(self._dismiss)

    def _dismiss(self) -> None:
        self._small.close()
        self._large.close()
