"""The interface between the connector and a transport, which is one way to move KV between two processes.

docs/develop/code-map.md lists the steps to add one.
"""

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

RequestT = TypeVar("RequestT")  # the handshake's request, from the reader
ReplyT = TypeVar("ReplyT")  # the owner's reply to it
Disconnect = Callable[[], None]  # frees what the owner holds for one reader


@dataclass(frozen=True)
class TransportContext:
    """The memory, address and settings that a connector lends to a transport."""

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
        """These pages in the owner's pool. Pages of another shape could overrun `into`, and are refused."""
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


class Transport(ABC, Generic[RequestT, ReplyT]):
    """Both ends of one way to move KV: it serves this pool to readers, and links to other owners.

    A link begins with a handshake over the control plane. The reader sends a `request_type`, and the owner's
    `accept` returns a `reply_type`. The field names of those two dataclasses are part of the wire protocol.
    """

    name: ClassVar[str]
    reaches_gpu: ClassVar[bool] = False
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

    @abstractmethod
    async def connect(self, host: str, handshake: Callable[[RequestT], Awaitable[ReplyT]]) -> Link:
        """Link to the owner at the numeric `host`, and prove that it works; or raise Unavailable."""

    @abstractmethod
    async def close(self) -> None:
        """Stop serving. The connector has closed every link and disconnected every reader before."""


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
        self._raise_if_broken()
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        executor = self._small if read.into.nbytes <= SMALL_BYTES else self._large
        work = executor.submit(lambda: self._run(read))
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not work.cancel():
                await uninterruptible(ended.wait())
            raise
        work.result()

    def _run(self, read: Read) -> None:
        self._raise_if_broken()
        try:
            self._read(read)
        except OSError as error:
            self.abort()
            raise TransferError(f"the read failed: {error}") from None

    def _raise_if_broken(self) -> None:
        if self.broken:
            raise TransferError("the link is broken")

    def abort(self) -> None:
        self.broken = True

    async def close(self) -> None:
        self.abort()
        await in_thread(self._join_threads)

    def _join_threads(self) -> None:
        self._small.close()
        self._large.close()
