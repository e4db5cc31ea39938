"""The reader's end of the TCP transport."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable, Iterator

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data import iovec
from pdmesh.data.plan import runs
from pdmesh.data.tcp.sockets import configure, interrupt
from pdmesh.data.tcp.wire import (
    BY_KEY,
    CHALLENGE_BYTES,
    CONFIRM,
    ENTRY_HEADER,
    GROUP_BYTES,
    LOST,
    OK,
    REQUEST,
    TcpHandshakeReply,
)
from pdmesh.data.transport import Confirmation, Cutoff, Read, ThreadedLink, Verdict
from pdmesh.errors import LeaseLost, ProtocolError, TransferError, Unavailable


class TcpLink(ThreadedLink):
    """A pool of connections to one owner's data port. Each read has one to itself, and leaves it for the
    next.
    """

    def __init__(self, address: Address, reply: TcpHandshakeReply, config: TransferConfig) -> None:
        super().__init__("tcp", config.streams)
        self.confirms = self.reads_by_key = reply.slots
        self._address = address
        self._reply = reply
        self._orders = reply.orders
        self._silence_seconds = config.silence_seconds
        self._sockets: set[socket.socket] = set()  # each is closed only when no thread can be using it
        self._idle: list[socket.socket] = []

    async def open_first_connection(self) -> None:
        try:
            await asyncio.wrap_future(self._small.submit(self._add_connection))
        except (OSError, RuntimeError) as error:  # the second, if no thread can be had
            raise Unavailable(f"cannot reach the data port at {self._address}: {error}") from None

    def _add_connection(self) -> None:
        self._idle.append(self._connect(Cutoff()))

    def _connect(self, cutoff: Cutoff) -> socket.socket:
        sock = socket.socket(self._address.family)
        with self._lock:
            self._sockets.add(sock)
        with self._using(sock, cutoff):
            sock.settimeout(self._silence_seconds)
            sock.connect(self._address)
            if self.broken or cutoff.fired:  # that came too early to interrupt this socket
                raise ConnectionAbortedError("the link was closed")
            configure(sock, self._silence_seconds / iovec.PATIENCE)
            challenge = _receive(sock, CHALLENGE_BYTES)
            sock.sendall(self._reply.admission(challenge))
            _receive(sock, 1)
        return sock

    async def confirm(self, confirmation: Confirmation) -> Verdict:
        return await self._on_thread(lambda cutoff: self._confirm(confirmation, cutoff), 0)

    async def read_and_confirm(self, read: Read, confirmation: Confirmation) -> Verdict:
        return await self._fetch_and_confirm(read.lease.encode(), read, lambda _: confirmation)

    async def read_by_key(
        self, read: Read, key: bytes, on_entry: Callable[[bytes], Confirmation | None]
    ) -> Verdict:
        try:
            return await self._fetch_and_confirm(BY_KEY + key, read, on_entry)
        except LeaseLost:
            return Verdict.UNKNOWN

    def _read(self, read: Read, cutoff: Cutoff) -> None:
        self._fetch(self._page_request(read.lease.encode(), read), read, cutoff)

    async def _fetch_and_confirm(
        self, name: bytes, read: Read, on_entry: Callable[[bytes], Confirmation | None]
    ) -> Verdict:
        """Both in one job. On an idle link the owner is asked first, and works while the thread wakes."""
        request = self._page_request(name, read)
        asked = self._ask_if_idle(request)
        confirmation = None

        def job(cutoff: Cutoff) -> Verdict:
            nonlocal confirmation
            confirmation = on_entry(self._fetch(request, read, cutoff, asked.pop() if asked else None))
            return self._confirm(confirmation, cutoff) if confirmation else Verdict.UNKNOWN

        try:
            return await self._on_thread(job, read.into.nbytes)
        except TransferError:
            if not confirmation:
                raise
            return Verdict.UNKNOWN  # the release may have been delivered, so reading again could be too late
        finally:
            if asked:  # the job never ran, and the answer is not for the next read to find
                self._discard(asked.pop())

    def _ask_if_idle(self, request: bytes) -> list[socket.socket]:
        """Send a request from the event loop, if the link is idle. Gives its connection, or nothing."""
        if self.broken or len(self._idle) < len(self._sockets):
            return []
        try:
            sock = self._idle.pop()
        except IndexError:
            return []
        try:
            iovec.send_brief(sock, request)
        except OSError:  # its reading thread will fail too, and break the link
            interrupt(sock)
        return [sock]

    def _page_request(self, name: bytes, read: Read) -> bytes:
        layers, positions, heads = read.layers, read.positions, read.heads
        bounds = (layers.start, layers.stop, positions.start, positions.stop, heads.start, heads.stop)
        if read.group >= len(self._orders):
            raise ProtocolError("the owner has no such group")
        return self._request(name, bounds, read.group)

    def _fetch(self, request: bytes, read: Read, cutoff: Cutoff, asked: socket.socket | None = None) -> bytes:
        """Fill `read.into`. For a key, returns its entry."""
        entry = b""
        sock = asked or self._take_connection(cutoff)
        with self._using(sock, cutoff):
            if not asked:
                iovec.send_brief(sock, request)
            into = runs(read.into, self._orders[read.group])  # while the owner plans its side
            status = _receive(sock, 1)
            if status == OK:
                if request.startswith(BY_KEY):
                    entry = _receive(sock, *ENTRY_HEADER.unpack(_receive(sock, ENTRY_HEADER.size)))
                iovec.receive(sock, into)
        self._idle.append(sock)
        if status == LOST:
            raise LeaseLost("the lease is no longer open")
        if status != OK:
            raise ProtocolError("the owner refused the read: those pages are not ready, or not in the lease")
        return entry

    def _confirm(self, confirmation: Confirmation, cutoff: Cutoff) -> Verdict:
        """Ask once the bytes are here. Until then, the kernel may yet take spliced ones from the pool."""
        token, release = confirmation
        sock = self._take_connection(cutoff)
        with self._using(sock, cutoff):
            iovec.send_brief(sock, self._request(CONFIRM + token, (len(release), 0, 0, 0, 0, 0), 0) + release)
            status = _receive(sock, 1)
        self._idle.append(sock)
        return Verdict.RELEASED if status == OK else Verdict.UNKNOWN

    def _request(self, name: bytes, integers: tuple[int, ...], group: int) -> bytes:
        return REQUEST.pack(name, *integers) + (group.to_bytes(GROUP_BYTES) if len(self._orders) > 1 else b"")

    def _take_connection(self, cutoff: Cutoff) -> socket.socket:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect(cutoff)

    @contextlib.contextmanager
    def _using(self, sock: socket.socket, cutoff: Cutoff) -> Iterator[None]:
        """Block on `sock`. If `cutoff` fires, that connection alone is closed, and this raises OSError."""
        try:
            if self.broken:
                raise ConnectionAbortedError("the link was closed")
            with cutoff.by(lambda: interrupt(sock)):
                yield
        except (BlockingIOError, TimeoutError):
            raise TimeoutError(f"no byte came for {self._silence_seconds:g} s") from None
        finally:
            if cutoff.fired:
                self._discard(sock)
                raise ConnectionAbortedError("the read was cancelled")

    def _discard(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.remove(sock)
            sock.close()
        if not self.broken:
            self._small.try_submit(self._replace_connection)

    def _replace_connection(self) -> None:
        """No load waits for this. So a silent port is noticed even if every load gives up before then."""
        try:
            self._add_connection()
        except OSError as error:
            self._fail(error)

    def _wake_threads(self) -> None:
        for sock in self._sockets:
            interrupt(sock)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            for sock in self._sockets:
                sock.close()


def _receive(sock: socket.socket, nbytes: int) -> bytes:
    received = b""
    while len(received) < nbytes:
        more = iovec.patiently(functools.partial(sock.recv, nbytes - len(received)))
        if not more:
            raise ConnectionError("the peer closed the connection")
        received += more
    return received
