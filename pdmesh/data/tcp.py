"""Zero-copy TCP: blocking sockets on worker threads, spliced from one pool and received into the other.

A connection opens with the token from the handshake. After that each request gets one status byte and,
if that is OK, the pages. A request names a lease and positions in it, never an address.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data import iovec
from pdmesh.data.plan import Order, Pages, runs
from pdmesh.data.transport import HangUp, Link, Read, Site, ThreadedLink, Transport
from pdmesh.errors import ConfigError, LeaseLost, ProtocolError, Unavailable
from pdmesh.tasks import to_the_end

log = logging.getLogger(__name__)

TOKEN_BYTES = 16
REQUEST = struct.Struct("!32s6I")  # the lease, then start and stop of the layers, positions and heads
OK, LOST, REFUSED = b"\0", b"\1", b"\2"
MAX_CONNECTIONS = 4096


@dataclass(frozen=True)
class TcpAsk:
    pass


@dataclass(frozen=True)
class TcpAnswer:
    port: int
    token: bytes
    order: Order


class TcpTransport(Transport[TcpAsk, TcpAnswer]):
    name = "tcp"
    ask_type = TcpAsk
    answer_type = TcpAnswer

    def __init__(self, site: Site, listener: socket.socket) -> None:
        self._site = site
        self._listener = listener
        self._lock = threading.Lock()  # over both tables, and so that a socket is never shut down once closed
        self._readers: dict[bytes, set[socket.socket]] = {}
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._acceptor = asyncio.create_task(self._accept_connections())

    @classmethod
    async def open(cls, site: Site) -> Self:
        try:
            listener = socket.create_server(site.listen, family=site.listen.family, backlog=1024)
        except OSError as error:
            raise ConfigError(f"cannot open the data port at {site.listen}: {error.strerror}") from None
        listener.setblocking(False)
        return cls(site, listener)

    def accept(self, ask: TcpAsk) -> tuple[TcpAnswer, HangUp]:
        token = secrets.token_bytes(TOKEN_BYTES)
        self._readers[token] = set()

        def hang_up() -> None:
            with self._lock:
                for sock in self._readers.pop(token):
                    _interrupt(sock)

        return TcpAnswer(self._listener.getsockname()[1], token, self._site.source.order), hang_up

    async def connect(self, host: str, handshake: Callable[[TcpAsk], Awaitable[TcpAnswer]]) -> Link:
        answer = await handshake(TcpAsk())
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
        self._acceptor.cancel()
        await to_the_end(asyncio.wait([self._acceptor]))
        self._listener.close()
        with self._lock:
            threads = list(self._threads.values())
            for sock in self._threads:
                _interrupt(sock)
        for thread in threads:
            await to_the_end(asyncio.to_thread(thread.join))

    async def _accept_connections(self) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # out of descriptors, most likely
                log.warning("cannot accept a data connection: %s", error)
                await asyncio.sleep(1)
                continue
            if len(self._threads) >= MAX_CONNECTIONS:
                sock.close()
                continue
            thread = threading.Thread(target=self._serve, args=(sock,), name="pdmesh-tcp-send", daemon=True)
            with self._lock:
                self._threads[sock] = thread
            thread.start()

    def _serve(self, sock: socket.socket) -> None:
        siblings: set[socket.socket] = set()
        try:
            _tune(sock, self._site.config.silence_seconds)
            token = sock.recv(TOKEN_BYTES, socket.MSG_WAITALL)
            with self._lock:
                siblings = self._readers[token]
                siblings.add(sock)
            _bound_waits(sock, 0)  # from here on, the control plane says when the reader is gone
            sock.sendall(OK)
            with contextlib.closing(iovec.Sender(sock)) as sender:
                while len(request := sock.recv(REQUEST.size, socket.MSG_WAITALL)) == REQUEST.size:
                    self._answer(request, sock, sender)
        except KeyError:
            self.rejected += 1
            log.warning("refused a data connection with an unknown token")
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
        except (LeaseLost, ProtocolError) as error:
            sock.sendall(LOST if isinstance(error, LeaseLost) else REFUSED)
            return
        sock.sendall(OK, getattr(socket, "MSG_MORE", 0))
        sender.send(runs(Pages(source, layers, blocks, heads), source.order))


class _TcpLink(ThreadedLink):
    """Each read has a connection to itself. Idle connections are kept for the next."""

    def __init__(self, address: Address, answer: TcpAnswer, config: TransferConfig) -> None:
        super().__init__("tcp", config.streams)
        self._address = address
        self._answer = answer
        self._silence_seconds = config.silence_seconds
        self._sockets: list[socket.socket] = []  # closed only once no thread is left to use them
        self._idle: list[socket.socket] = []

    async def prove(self) -> None:
        try:
            self._idle.append(await asyncio.get_running_loop().run_in_executor(self._small, self._dial))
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
        sock.sendall(self._answer.token)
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


def _bound_waits(sock: socket.socket, seconds: float) -> None:
    """Unlike `settimeout`, this leaves the socket blocking, which MSG_WAITALL needs. Zero is no bound."""
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)


def _tune(sock: socket.socket, silence_seconds: float) -> None:
    sock.setblocking(True)
    _bound_waits(sock, silence_seconds)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    choose_congestion_control(sock)


def choose_congestion_control(sock: socket.socket) -> str | None:
    """Replace BBR, whose pacing slows bursts on a fast link, if allowed. Returns what replaced it."""
    with contextlib.suppress(AttributeError, OSError):
        if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
            return "cubic"
    return None
