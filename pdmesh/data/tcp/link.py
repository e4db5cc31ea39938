"""The reader's end of the TCP transport."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data import iovec
from pdmesh.data.plan import runs
from pdmesh.data.tcp.sockets import configure, interrupt
from pdmesh.data.tcp.wire import (
    CHALLENGE_BYTES,
    GROUP_BYTES,
    LOST,
    OK,
    REQUEST,
    TcpHandshakeReply,
)
from pdmesh.data.transport import Cutoff, Read, ThreadedLink
from pdmesh.errors import LeaseLost, ProtocolError, Unavailable


class TcpLink(ThreadedLink):
    """A pool of connections to one owner's data port. Each read has one to itself, and leaves it for the
    next.
    """

    def __init__(self, address: Address, reply: TcpHandshakeReply, config: TransferConfig) -> None:
        super().__init__("tcp", config.streams)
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
            challenge = b"".join(_receive_byte(sock) for _ in range(CHALLENGE_BYTES))
            sock.sendall(self._reply.admission(challenge))
            _receive_byte(sock)
        return sock

    def _read(self, read: Read, cutoff: Cutoff) -> None:
        layers, positions, heads = read.layers, read.positions, read.heads
        bounds = (layers.start, layers.stop, positions.start, positions.stop, heads.start, heads.stop)
        if read.group >= len(self._orders):
            raise ProtocolError("the owner has no such group")
        group = read.group.to_bytes(GROUP_BYTES) if len(self._orders) > 1 else b""
        try:
            sock = self._idle.pop()
        except IndexError:
            sock = self._connect(cutoff)
        with self._using(sock, cutoff):
            sock.sendall(REQUEST.pack(read.lease.encode(), *bounds) + group)
            into = runs(read.into, self._orders[read.group])  # while the owner plans its side
            status = _receive_byte(sock)
            if status == OK:
                iovec.receive(sock, into)
        self._idle.append(sock)
        if status == LOST:
            raise LeaseLost("the lease is no longer open")
        if status != OK:
            raise ProtocolError("the owner refused the read: those pages are not ready, or not in the lease")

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
                with self._lock:
                    self._sockets.remove(sock)
                    sock.close()
                self._small.try_submit(self._replace_connection)
                raise ConnectionAbortedError("the read was cancelled")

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


def _receive_byte(sock: socket.socket) -> bytes:
    if byte := iovec.patiently(lambda: sock.recv(1)):
        return byte
    raise ConnectionError("the peer closed the connection")
