"""Zero-copy TCP: blocking sockets on worker threads, spliced from one pool and received into the other.

A connection opens with a challenge, which the reader signs with the key from the handshake. So nothing that
is seen on this port opens another. After that each request gets one status byte and, if that is OK, the
pages. A request names a lease and positions in it, never an address.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data import iovec
from pdmesh.data.plan import Order, Pages, runs
from pdmesh.data.transport import Disconnect, Link, Read, ThreadedLink, Transport, TransportContext
from pdmesh.errors import ConfigError, LeaseLost, ProtocolError, Unavailable
from pdmesh.tasks import Tasks
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

CHALLENGE_BYTES = 16
ADMISSION = struct.Struct("!16s32s")  # the link's id, and the signed challenge
REQUEST = struct.Struct("!32s6I")  # the lease, then start and stop of the layers, positions and heads
OK, LOST, REFUSED = b"\0", b"\1", b"\2"
MAX_CONNECTIONS = 4096
MAX_UNAUTHENTICATED = 256  # beyond it the oldest goes, so that idle strangers cannot keep a reader out


@dataclass(frozen=True)
class TcpHandshakeRequest:
    pass


@dataclass(frozen=True)
class TcpHandshakeReply:
    port: int
    link: bytes
    key: bytes = field(repr=False)
    order: Order

    def admission(self, challenge: bytes) -> bytes:
        return ADMISSION.pack(self.link, hmac.digest(self.key, challenge, "sha256"))


class TcpTransport(Transport[TcpHandshakeRequest, TcpHandshakeReply]):
    name = "tcp"
    request_type = TcpHandshakeRequest
    reply_type = TcpHandshakeReply

    def __init__(self, site: TransportContext, listener: socket.socket) -> None:
        self._site = site
        self._listener = listener
        self._lock = threading.Lock()  # over both tables, and so that a socket is never shut down once closed
        self._readers: dict[bytes, tuple[TcpHandshakeReply, set[socket.socket]]] = {}  # by link
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._unproven: dict[socket.socket, None] = {}  # oldest first
        self._tasks = Tasks()
        self._tasks.spawn(self._accept_connections())

    @classmethod
    async def open(cls, site: TransportContext) -> Self:
        try:
            listener = socket.create_server(site.listen, family=site.listen.family, backlog=1024)
        except OSError as error:
            raise ConfigError(f"cannot open the data port at {site.listen}: {error.strerror}") from None
        listener.setblocking(False)
        return cls(site, listener)

    def accept(self, ask: TcpHandshakeRequest) -> tuple[TcpHandshakeReply, Disconnect]:
        port, link, key = self._listener.getsockname()[1], secrets.token_bytes(16), secrets.token_bytes(32)
        answer = TcpHandshakeReply(port, link, key, self._site.source.order)
        self._readers[link] = answer, set()

        def hang_up() -> None:
            with self._lock:
                for sock in self._readers.pop(link)[1]:
                    _interrupt(sock)

        return answer, hang_up

    async def connect(
        self, host: str, handshake: Callable[[TcpHandshakeRequest], Awaitable[TcpHandshakeReply]]
    ) -> Link:
        answer = await handshake(TcpHandshakeRequest())
        if len(set(answer.order)) != 3 or answer.port not in range(65536):
            raise ProtocolError("the peer's TCP handshake makes no sense")
        link = _TcpLink(Address(host, answer.port), answer, self._site.config)
        try:
            await link.prove()
        except BaseException:
            await link.close()
            raise
        return link

    async def close(self) -> None:
        await self._tasks.close()
        for sock in (self._listener, *self._unproven):
            sock.close()
        with self._lock:
            threads = list(self._threads.values())
            for sock in self._threads:
                _interrupt(sock)
        for thread in threads:
            await in_thread(thread.join)

    async def _accept_connections(self) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # out of descriptors, most likely
                log.warning("cannot accept a data connection: %s", error)
                await asyncio.sleep(1)
                continue
            if len(self._unproven) >= MAX_UNAUTHENTICATED:
                oldest = next(iter(self._unproven))
                del self._unproven[oldest]
                _interrupt(oldest)
            self._unproven[sock] = None
            self._tasks.spawn(self._admit(sock))
            await asyncio.sleep(0)  # an accept that is ready does not yield

    async def _admit(self, sock: socket.socket) -> None:
        """On the loop, so that a stranger costs no thread."""
        siblings = None
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(self._site.config.silence_seconds):
                    siblings = await self._challenge(sock)
        finally:
            self._unproven.pop(sock, None)
            if siblings is None:
                sock.close()
        if siblings is None:
            self._reject("it did not prove that the control plane admitted it")
        elif len(self._threads) >= MAX_CONNECTIONS:
            sock.close()
            self._reject(f"{MAX_CONNECTIONS} connections are already open")
        else:
            thread = threading.Thread(None, self._serve, "pdmesh-tcp-send", (sock, siblings), daemon=True)
            with self._lock:
                siblings.add(sock)
                self._threads[sock] = thread
            thread.start()

    async def _challenge(self, sock: socket.socket) -> set[socket.socket] | None:
        """The connections of the link that this one belongs to, if it proves that it does."""
        loop, challenge, given = asyncio.get_running_loop(), secrets.token_bytes(CHALLENGE_BYTES), b""
        await loop.sock_sendall(sock, challenge)
        while len(given) < ADMISSION.size:
            if not (more := await loop.sock_recv(sock, ADMISSION.size - len(given))):
                return None
            given += more
        answer, siblings = self._readers.get(ADMISSION.unpack(given)[0], (None, None))
        return siblings if answer and hmac.compare_digest(given, answer.admission(challenge)) else None

    def _reject(self, reason: str) -> None:
        with self._lock:
            count = self.rejected = self.rejected + 1
        level = logging.WARNING if count.bit_count() == 1 else logging.DEBUG  # so that none can flood the log
        log.log(level, "refused a peer on the data port (%d so far): %s", count, reason)

    def _serve(self, sock: socket.socket, siblings: set[socket.socket]) -> None:
        try:
            _tune(sock, 0)  # from here on, the control plane says when the reader is gone
            sock.sendall(OK)
            with contextlib.closing(iovec.Sender(sock)) as sender:
                while len(request := sock.recv(REQUEST.size, socket.MSG_WAITALL)) == REQUEST.size:
                    self._answer(request, sock, sender)
        except OSError as error:
            log.debug("a data connection ended: %s", error)
        finally:
            with self._lock:
                siblings.discard(sock)
                del self._threads[sock]
                sock.close()

    def _answer(self, request: bytes, sock: socket.socket, sender: iovec.Sender) -> None:
        lease, *bounds = REQUEST.unpack(request)
        layers, positions, heads = map(range, bounds[::2], bounds[1::2])
        source = self._site.source
        try:
            if not (layers and positions and heads) or heads.stop > source.shape[0]:
                raise ProtocolError("no such pages")
            blocks = self._site.leased(lease.decode("latin-1"), layers, positions)
        except LeaseLost:
            sock.sendall(LOST)
            return
        except ProtocolError as error:
            self._reject(error.message)
            sock.sendall(REFUSED)
            return
        sock.sendall(OK, getattr(socket, "MSG_MORE", 0))
        sender.send(runs(Pages(source, layers, blocks, heads), source.order))


class _TcpLink(ThreadedLink):
    """Each read has a connection to itself. Idle connections are kept for the next."""

    def __init__(self, address: Address, answer: TcpHandshakeReply, config: TransferConfig) -> None:
        super().__init__("tcp", config.streams)
        self._address = address
        self._answer = answer
        self._silence_seconds = config.silence_seconds
        self._sockets: list[socket.socket] = []  # closed only once no thread is left to use them
        self._idle: list[socket.socket] = []

    async def prove(self) -> None:
        try:
            self._idle.append(await asyncio.wrap_future(self._small.submit(self._dial)))
        except OSError as error:
            raise Unavailable(f"cannot reach the data port at {self._address}: {error}") from None

    def _dial(self) -> socket.socket:
        sock = socket.socket(self._address.family)
        self._sockets.append(sock)
        sock.settimeout(self._silence_seconds)
        sock.connect(self._address)
        if self.broken:  # `abort` came too early to interrupt this socket
            raise ConnectionAbortedError("the link was closed")
        _tune(sock, self._silence_seconds)
        sock.sendall(self._answer.admission(sock.recv(CHALLENGE_BYTES, socket.MSG_WAITALL)))
        self._status(sock)
        return sock

    def _status(self, sock: socket.socket) -> bytes:
        if not (status := sock.recv(1)):
            raise ConnectionError("the peer closed the connection")
        return status

    def _read(self, read: Read) -> None:
        bounds = (
            end for span in (read.layers, read.positions, read.heads) for end in (span.start, span.stop)
        )
        try:
            sock = self._idle.pop()
        except IndexError:
            sock = self._dial()
        try:
            sock.sendall(REQUEST.pack(read.lease.encode(), *bounds))
            into = runs(read.into, self._answer.order)  # while the owner plans its side
            if (status := self._status(sock)) == OK:
                iovec.receive(sock, into)
        except BlockingIOError:
            raise TimeoutError(f"no byte came for {self._silence_seconds:g} s") from None
        self._idle.append(sock)
        if status == LOST:
            raise LeaseLost("the lease is no longer open")
        if status != OK:
            raise ProtocolError("the owner refused the read: those pages are not ready, or not in the lease")

    def abort(self) -> None:
        super().abort()
        for sock in self._sockets:
            _interrupt(sock)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            for sock in self._sockets:
                sock.close()


def _interrupt(sock: socket.socket) -> None:
    """Wake whichever thread is blocked on `sock`. Closing it would not, and late bytes would still land."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _tune(sock: socket.socket, seconds: float) -> None:
    """Bound each receive, unless by zero. Unlike `settimeout` it stays blocking, as MSG_WAITALL needs."""
    sock.setblocking(True)
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    choose_congestion_control(sock)


def choose_congestion_control(sock: socket.socket) -> str | None:
    """Replace BBR, whose pacing slows bursts on a fast link, if allowed. Returns what replaced it."""
    with contextlib.suppress(AttributeError, OSError):
        if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
            return "cubic"
    return None
