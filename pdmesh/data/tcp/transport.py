"""The TCP transport, and its owner's end: the data port, and a thread for each connection."""

import asyncio
import contextlib
import hmac
import io
import logging
import secrets
import socket
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self

from pdmesh.address import Address
from pdmesh.data import iovec
from pdmesh.data.pipes import PipePool
from pdmesh.data.plan import Pages, runs
from pdmesh.data.slots import HASH_BYTES, LEASE_BYTES
from pdmesh.data.tcp.link import TcpLink
from pdmesh.data.tcp.sockets import configure, interrupt
from pdmesh.data.tcp.wire import (
    ADMISSION,
    BY_KEY,
    CHALLENGE_BYTES,
    CONFIRM,
    ENTRY_HEADER,
    GROUP_BYTES,
    LOST,
    MAX_RELEASE_BYTES,
    OK,
    REFUSED,
    REQUEST,
    TcpHandshakeReply,
    TcpHandshakeRequest,
)
from pdmesh.data.transport import Disconnect, Link, Transport, TransportContext
from pdmesh.descriptors import descriptor_limit
from pdmesh.errors import ConfigError, LeaseLost, ProtocolError
from pdmesh.tasks import Tasks
from pdmesh.threads import THREAD_LIMITS, in_thread

log = logging.getLogger(__name__)

ACCEPT_RETRY_SECONDS = 0.25
MAX_CONNECTIONS = 4096
MAX_UNDELIVERED = 4096  # releases; beyond it, a reader must use the control port
MAX_UNAUTHENTICATED = 256  # beyond it the oldest is dropped, so idle ones cannot keep a reader out


@dataclass
class _Reader:
    """The owner's end of one link."""

    reply: TcpHandshakeReply
    sockets: set[socket.socket] = field(default_factory=set)
    deliver: Callable[[bytes], None] = lambda release: None


class TcpTransport(Transport[TcpHandshakeRequest, TcpHandshakeReply]):
    """The transport that works between any two hosts. Each authenticated connection has a sending thread."""

    name = "tcp"
    request_type = TcpHandshakeRequest
    reply_type = TcpHandshakeReply

    def __init__(self, context: TransportContext, listener: socket.socket, pipes: PipePool | None) -> None:
        self._context = context
        self._listener = listener
        self._pipes = pipes
        self._complaints: Counter[str] = Counter()
        self._lock = threading.Lock()  # over both tables, and so that a socket is never shut down once closed
        self._readers: dict[bytes, _Reader] = {}  # by link
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._unauthenticated: dict[socket.socket, None] = {}  # oldest first
        self._undelivered: deque[tuple[_Reader, bytes]] = deque()  # releases that wait for the event loop
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._tasks.spawn(self._accept_connections())

    @classmethod
    async def open(cls, context: TransportContext) -> Self:
        pipes = PipePool() if iovec.can_splice() else None
        try:
            listener = socket.create_server(context.listen, family=context.listen.family, backlog=1024)
        except OSError as error:
            raise ConfigError(f"cannot open the data port at {context.listen}: {error.strerror}") from None
        listener.setblocking(False)
        return cls(context, listener, pipes)

    def accept(self, request: TcpHandshakeRequest) -> tuple[TcpHandshakeReply, Disconnect]:
        port = self._listener.getsockname()[1]
        link = secrets.token_bytes(16)
        key = secrets.token_bytes(32)
        first, *more = (source.order for source in self._context.sources)
        reply = TcpHandshakeReply(port, link, key, first, tuple(more) or None, slots=True)
        self._readers[link] = _Reader(reply)

        def disconnect() -> None:
            with self._lock:
                for sock in self._readers.pop(link).sockets:
                    interrupt(sock)

        return reply, disconnect

    def deliver_releases(self, reply: TcpHandshakeReply, deliver: Callable[[bytes], None]) -> None:
        self._readers[reply.link].deliver = deliver

    def collect_releases(self) -> None:
        for _ in range(len(self._undelivered)):
            reader, release = self._undelivered.popleft()
            reader.deliver(release)

    async def connect(
        self, host: str, handshake: Callable[[TcpHandshakeRequest], Awaitable[TcpHandshakeReply]]
    ) -> Link:
        reply = await handshake(TcpHandshakeRequest())
        if any(len(set(order)) != 3 for order in reply.orders) or reply.port not in range(65536):
            raise ProtocolError("the peer's TCP handshake makes no sense")
        link = TcpLink(Address(host, reply.port), reply, self._context.config)
        try:
            await link.open_first_connection()
        except BaseException:
            await link.close()
            raise
        return link

    async def close(self) -> None:
        await self._tasks.close()
        for sock in (self._listener, *self._unauthenticated):
            sock.close()
        with self._lock:
            threads = list(self._threads.values())
            for sock in self._threads:
                interrupt(sock)
        for thread in threads:
            await in_thread(thread.join)
        if self._pipes:
            self._pipes.close()

    async def _accept_connections(self) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # out of descriptors, most likely, which a DescriptorWatch counts
                limit = descriptor_limit()
                self._complain("cannot accept a data connection", f"{error.strerror} (ulimit -n is {limit})")
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)  # the peer waits in the backlog meanwhile
                continue
            if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                interrupt(oldest)
            self._unauthenticated[sock] = None
            self._tasks.spawn(self._admit(sock))
            await asyncio.sleep(0)  # an accept that is ready does not yield

    async def _admit(self, sock: socket.socket) -> None:
        """Authenticate a connection and start its thread. Until then it costs no thread."""
        reader = None
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(self._context.config.silence_seconds):
                    reader = await self._challenge(sock)
        finally:
            self._unauthenticated.pop(sock, None)
            if reader is None:
                sock.close()
        if reader is None:
            self._reject("it did not prove that the control plane admitted it")
        elif len(self._threads) >= MAX_CONNECTIONS:
            sock.close()
            self._reject(f"{MAX_CONNECTIONS} connections are already open")
        else:
            self._start_serving(sock, reader)

    def _start_serving(self, sock: socket.socket, reader: _Reader) -> None:
        # Not an executor's job: the thread must end with its connection, and never queue behind another.
        thread = threading.Thread(
            target=self._serve, name="pdmesh-tcp-send", args=(sock, reader), daemon=True
        )
        with self._lock:
            reader.sockets.add(sock)
            self._threads[sock] = thread
        try:
            thread.start()
        except RuntimeError as error:
            self._forget(sock, reader)
            self._complain("cannot serve a data connection", f"{error} (see {THREAD_LIMITS})")

    def _forget(self, sock: socket.socket, reader: _Reader) -> None:
        with self._lock:
            reader.sockets.discard(sock)
            del self._threads[sock]
            sock.close()

    async def _challenge(self, sock: socket.socket) -> _Reader | None:
        """The reader that this connection belongs to, if it proves that it does."""
        loop = asyncio.get_running_loop()
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        await loop.sock_sendall(sock, challenge)
        received = b""
        while len(received) < ADMISSION.size:
            more = await loop.sock_recv(sock, ADMISSION.size - len(received))
            if not more:
                return None
            received += more
        link, _ = ADMISSION.unpack(received)
        if link not in self._readers:
            return None
        reader = self._readers[link]
        return reader if hmac.compare_digest(received, reader.reply.admission(challenge)) else None

    def _reject(self, reason: str) -> None:
        with self._lock:
            self.rejected += 1
        self._complain("refused a peer on the data port", reason)

    def _complain(self, what: str, reason: str) -> None:
        """Log a warning, but only at each power of two, so that nobody can flood the log."""
        with self._lock:
            self._complaints[what] += 1
            count = self._complaints[what]
        level = logging.WARNING if count.bit_count() == 1 else logging.DEBUG
        log.log(level, "%s (%d so far): %s", what, count, reason)

    def _serve(self, sock: socket.socket, reader: _Reader) -> None:
        """Answer one connection's requests until it ends. Runs on that connection's thread."""
        try:
            # From here on, the control plane says when the reader is gone.
            configure(sock, receive_timeout=0)
            sock.sendall(OK)
            sender = iovec.Sender(sock, self._pipes)
            size = REQUEST.size + (GROUP_BYTES if len(self._context.sources) > 1 else 0)
            # Buffered, so that a CONFIRM and its release take one system call.
            with open(sock.fileno(), "rb", closefd=False) as requests:
                while len(request := requests.read(size)) == size:
                    if request.startswith(CONFIRM):
                        iovec.send_brief(sock, self._confirm(request, requests, reader))
                    else:
                        self._send_pages(request, sock, sender)
        except OSError as error:
            log.debug("a data connection ended: %s", error)
        finally:
            self._forget(sock, reader)

    def _confirm(self, request: bytes, requests: io.BufferedReader, reader: _Reader) -> bytes:
        """The status of a lease whose bytes the reader already has. If it holds, pass the release on."""
        name, length, *_ = REQUEST.unpack_from(request)
        if length > MAX_RELEASE_BYTES:
            self._reject("a release is too long")
            raise ConnectionAbortedError("the rest of its request cannot be skipped")
        release = requests.read(length)
        token = name[1 : 1 + HASH_BYTES]
        if not self._context.slots.holds(token) or len(self._undelivered) >= MAX_UNDELIVERED:
            return LOST
        self._undelivered.append((reader, release))
        self._loop.call_soon_threadsafe(self.collect_releases)
        return OK

    def _send_pages(self, request: bytes, sock: socket.socket, sender: iovec.Sender) -> None:
        lease, *bounds = REQUEST.unpack_from(request)
        group = int.from_bytes(request[REQUEST.size :])
        layers = range(*bounds[0:2])
        positions = range(*bounds[2:4])
        heads = range(*bounds[4:6])
        header = OK
        try:
            if lease.startswith(BY_KEY):
                entry = self._context.slots.entry(lease[1 : 1 + HASH_BYTES])
                if not entry:
                    raise LeaseLost("no such key")
                lease, header = entry[:LEASE_BYTES], OK + ENTRY_HEADER.pack(len(entry)) + entry
            if group >= len(self._context.sources):
                raise ProtocolError("no such group")
            source = self._context.sources[group]
            if not (layers and positions and heads) or heads.stop > source.shape[0]:
                raise ProtocolError("no such pages")
            blocks = self._context.leased(lease.decode("latin-1"), group, layers, positions)
        except LeaseLost:
            sock.sendall(LOST)
            return
        except ProtocolError as error:
            self._reject(error.message)
            sock.sendall(REFUSED)
            return
        iovec.send_brief(sock, header, getattr(socket, "MSG_MORE", 0))
        sender.send(runs(Pages(source, layers, blocks, heads), source.order))
