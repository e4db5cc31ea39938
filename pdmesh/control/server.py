"""The answering side: one ROUTER socket, and a session for each connected peer."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
import zmq

from pdmesh.address import Address
from pdmesh.control.callers import Callers, RefusalLog
from pdmesh.control.curve import PROOF, Curve
from pdmesh.control.messages import (
    Call,
    Cancel,
    End,
    Failure,
    Frame,
    Goodbye,
    Hello,
    Method,
    Notification,
    Ping,
    Reply,
    Request,
    Response,
    decode,
    encode,
)
from pdmesh.control.sockets import AsyncSocket, Keepalive, Socket, new_socket
from pdmesh.errors import ConfigError, Error, Mismatch, Overloaded, ProtocolError, Timeout
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

MAX_SESSIONS = 16384
MAX_STREAMS = 65536  # for one session
LONG_REQUEST_BYTES = 256 << 10


class Session:
    """One connected peer, from its hello until it leaves or falls silent. Its streams end with it."""

    def __init__(self, server: "Server", route: bytes, host: str, hello: Hello, version: int) -> None:
        self.host = host  # that it calls from; empty if that is not known
        self.hello = hello
        self.why_ended = ""
        self.version = version  # of the protocol: the highest that both ends speak
        self.streams: dict[int, asyncio.Task[None]] = {}
        self.on_end = contextlib.ExitStack()
        self._server = server
        self._route = route
        silence = server.hello.silence_seconds
        self.keepalive = Keepalive(
            silence, lambda: self.send(Ping()), lambda: self.end(f"silent for {silence:g} s")
        )
        self.keepalive.match_peer(hello.silence_seconds)

    def send(self, frame: Frame) -> None:
        if self._route in self._server.sessions and not self._server.send(self._route, frame):
            self.end("its connection closed, or is not read")

    def deliver(self, notification: bytes) -> None:
        """Handle a Notification of this peer's that came by another way than the control port."""
        self._server.deliver(self, notification)

    def end(self, reason: str) -> None:
        if self._server.sessions.pop(self._route, None):
            self.why_ended = reason
            log.debug("ended the session of %s: %s", self.hello.epoch, reason)
            self._server.send(self._route, Goodbye(reason))
            self.keepalive.stop()
            for stream in self.streams.values():
                stream.cancel()
            self.on_end.close()


class Server:
    """A control port: it admits peers, and runs the handler registered for each method that they call."""

    def __init__(self, context: zmq.Context[Socket], curve: Curve, hello: Hello) -> None:
        self.hello = hello
        self.sessions: dict[bytes, Session] = {}
        self._refusals = RefusalLog()
        self._context = context
        self._curve = curve
        self._frames: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)
        self._handlers: dict[str, Callable[[Session, Call], None]] = {}
        self._notifications = msgspec.msgpack.Decoder(Notification)
        self._one_way_handlers: dict[str, Callable[[Session, Notification], object]] = {}
        self._tasks = Tasks()
        self._socket: AsyncSocket | None = None
        self._callers: Callers | None = None
        self._authenticator: AsyncSocket | None = None

    @property
    def rejected(self) -> int:
        """How many strangers and junk messages it has refused."""
        return self._refusals.count

    def listen(self, address: Address) -> Address:
        """Bind a numeric address, and return it with the port that it got."""
        sock = new_socket(self._context, zmq.ROUTER, ipv6=":" in address.host)
        sock.router_mandatory = True  # or a send to a peer that is gone would seem to succeed
        sock.backlog = 1024
        self._callers = Callers(sock, self._refusals)
        self._authenticator = self._curve.guard(sock, self._callers.update)
        self._socket = AsyncSocket(sock, self._on_message)
        try:
            sock.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._stop_listening()
            raise ConfigError(
                f"cannot open the control port at {address}: {zmq.strerror(error.errno or 0)}"
            ) from None
        return address._replace(port=int(sock.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))

    def answer(
        self, method: Method[Request, Response], handler: Callable[[Session, Request], Response]
    ) -> None:
        """Serve `method` with a function that replies at once."""

        def run(session: Session, call: Call | Notification) -> Response:
            return handler(session, self._request_of(method, session, call))

        def handle(session: Session, call: Call) -> None:
            session.send(Reply(call.id, msgspec.Raw(encode(run(session, call))), last=True))

        self._handlers[method.name] = handle
        if method.one_way:
            self._one_way_handlers[method.name] = run

    def stream(
        self,
        method: Method[Request, Response],
        handler: Callable[[Session, Request], AsyncGenerator[Response, None]],
    ) -> None:
        """Serve `method` with a generator, which is cancelled when the caller or the time budget is gone."""

        async def after_decoding(session: Session, call: Call) -> AsyncGenerator[Response, None]:
            assert method.decode_long
            request = await method.decode_long(method.request, call.body)
            async with contextlib.aclosing(handler(session, request)) as responses:
                async for response in responses:
                    yield response

        def handle(session: Session, call: Call) -> None:
            if len(session.streams) >= MAX_STREAMS:
                raise Overloaded(f"{MAX_STREAMS} calls are already in flight")
            if call.id in session.streams:
                raise ProtocolError(f"call {call.id} is already in flight")
            if method.decode_long and len(call.body) > LONG_REQUEST_BYTES:
                self._check_kv(method, session)
                responses = after_decoding(session, call)
            else:
                responses = handler(session, self._request_of(method, session, call))
            task = session.streams[call.id] = self._tasks.spawn(self._pump(session, call, responses))
            task.add_done_callback(lambda _: session.streams.pop(call.id))

        self._handlers[method.name] = handle

    def _request_of(
        self, method: Method[Request, Any], session: Session, call: Call | Notification
    ) -> Request:
        self._check_kv(method, session)
        return decode(method.request, call.body)

    def _check_kv(self, method: Method[Any, Any], session: Session) -> None:
        if method.needs_same_kv:
            self.hello.check_kv(session.hello)

    def send(self, route: bytes, frame: Frame) -> bool:
        return self._socket is not None and self._socket.send(route, encode(frame))

    def deliver(self, session: Session, notification: bytes | Notification) -> None:
        try:
            if isinstance(notification, bytes):
                notification = decode(self._notifications, notification)
            if notification.method not in self._one_way_handlers:
                raise ProtocolError(f"{notification.method[:64]!r} is no one-way method")
            self._one_way_handlers[notification.method](session, notification)
        except Error as error:
            self._refusals.add(session.host, error.message)

    async def close(self) -> None:
        for session in list(self.sessions.values()):
            session.end("it is shutting down")
        self._stop_listening()
        await self._tasks.join()

    def _stop_listening(self) -> None:
        if self._callers:
            self._callers.close()
        for sock in (self._socket, self._authenticator):
            if sock:
                sock.close(flush=sock is self._socket)

    async def _pump(self, session: Session, call: Call, responses: AsyncGenerator[Any, None]) -> None:
        budget = asyncio.timeout(call.budget)
        try:
            async with budget, contextlib.aclosing(responses):
                async for response in responses:
                    session.send(Reply(call.id, msgspec.Raw(encode(response))))
            session.send(End(call.id))
        except Exception as error:
            spent = Timeout(f"the time budget of {call.budget or 0:.3g} s ran out")
            self._fail(session, call, spent if budget.expired() else error)

    def _on_message(self, frames: list[bytes]) -> None:
        route = frames[0]
        session = self.sessions.get(route)
        host = session.host if session else ""
        if not session and self._socket and self._callers:
            host = self._callers.heard(self._socket.source())
        try:
            if len(frames) != 2:
                raise ProtocolError("a message is one frame")
            frame = decode(self._frames, frames[1])
            if session:
                self._on_frame(session, frame)
            elif isinstance(frame, Hello):
                self._greet(route, host, frame)
            elif not isinstance(frame, Goodbye):
                self.send(route, Goodbye("it has no session for this connection"))
        except (ProtocolError, Mismatch, Overloaded) as error:
            self._refusals.add(host, error.message)
            if session:
                session.end(error.message)
            else:
                self.send(route, Goodbye(error.message))

    def _greet(self, route: bytes, host: str, hello: Hello) -> None:
        if len(self.sessions) >= MAX_SESSIONS:
            raise Overloaded(f"it already has {MAX_SESSIONS} peers")
        keys = self._curve.keys
        proofs = tuple(keys.signatures(PROOF, hello.challenge.encode())) if keys else ()
        # Sent even if the versions differ, so that the peer's error can name both.
        self.send(route, msgspec.structs.replace(self.hello, proofs=proofs))
        self.sessions[route] = Session(self, route, host, hello, self.hello.version_with(hello))

    def _on_frame(self, session: Session, frame: Frame) -> None:
        session.keepalive.heard()
        match frame:
            case Call():
                try:
                    if frame.method not in self._handlers:
                        raise ProtocolError(f"the peer does not serve {frame.method[:64]!r}")
                    self._handlers[frame.method](session, frame)
                except Exception as error:
                    self._fail(session, frame, error)
            case Notification():
                self.deliver(session, frame)
            case Cancel() if frame.id in session.streams:
                session.streams[frame.id].cancel()
            case Goodbye():
                session.end("it hung up")

    def _fail(self, session: Session, call: Call, error: Exception) -> None:
        if not isinstance(error, Error):
            log.error("the handler of %r failed", call.method, exc_info=error)
            error = Error(f"internal error ({type(error).__name__}): see the peer's log")
        elif isinstance(error, ProtocolError) and not error.peer:  # the caller's fault, not a third party's
            self._refusals.add(session.host, f"{call.method[:64]}: {error.message}")
        session.send(Failure.of(call.id, error))
