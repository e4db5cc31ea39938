"""A ZeroMQ socket on an asyncio loop, at the cost of a plain one."""

import asyncio
import uuid
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from pdmesh.control.messages import MAX_FRAME_BYTES

BATCH = 64  # messages handled before the loop gets a turn
BATCH_BYTES = 256 << 10  # or fewer, once they come to this: a long prompt takes long to decode
QUEUE = 65536  # messages that may wait for one peer
LINGER_MS = 500
CURVE_BYTES = 33  # that encryption adds to a frame

# pyzmq's flags are enums, and arithmetic on those costs more than the calls.
_EVENTS, _POLLIN, _DONTWAIT, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)

Socket = zmq.Socket[bytes]


def new_socket(context: zmq.Context[Socket], kind: int, *, ipv6: bool) -> Socket:
    sock = context.socket(kind)
    sock.ipv6 = ipv6
    sock.linger = LINGER_MS
    sock.maxmsgsize = MAX_FRAME_BYTES + CURVE_BYTES
    sock.sndhwm = QUEUE
    return sock


class AsyncSocket:
    """A ZeroMQ socket that the event loop reads, passing each message's frames to `on_message`.

    No receive is ever awaited, so no cancellation can lose a message.
    """

    def __init__(self, sock: Socket, on_message: Callable[[list[bytes]], None]) -> None:
        self._sock = sock
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._scheduled = False
        self._last: zmq.Frame | None = None
        self._loop.add_reader(self._fd, self.drain)
        self._schedule_drain()

    def send(self, *frames: bytes) -> bool:
        """Queue a message without waiting. False if the peer is gone, or its queue is full."""
        try:
            for frame in frames[:-1]:
                self._sock.send(frame, _DONTWAIT | _MORE)
            self._sock.send(frames[-1], _DONTWAIT)
        except zmq.ZMQError:
            return False
        finally:
            self._schedule_drain()
        return True

    def _schedule_drain(self) -> None:
        # The descriptor signals only changes, and any call on the socket may swallow the signal.
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.drain)

    def drain(self) -> None:
        """Handle a batch of what has arrived."""
        self._scheduled = True  # the loop below polls after every message, so a send need not
        nbytes = 0
        try:
            for _ in range(BATCH):
                if self._sock.closed or not int(self._sock.get(_EVENTS)) & _POLLIN:
                    return
                frames = [self._sock.recv(_DONTWAIT, copy=False)]
                while frames[-1].more:
                    frames.append(self._sock.recv(_DONTWAIT, copy=False))
                self._last = frames[-1]
                self._on_message([frame.bytes for frame in frames])
                nbytes += len(frames[-1])
                if nbytes >= BATCH_BYTES:
                    break
        finally:
            self._scheduled, self._last = False, None
        self._schedule_drain()

    def source(self) -> int:
        """From within `on_message`: the descriptor of the connection that the message came by."""
        assert self._last is not None
        try:
            return int(self._last.get(zmq.SRCFD))
        except zmq.ZMQError:
            return -1

    def close(self, *, flush: bool = False) -> None:
        if not self._sock.closed:
            self._loop.remove_reader(self._fd)
            self._sock.close(LINGER_MS if flush else 0)


class Monitor(AsyncSocket):
    """A socket's monitor, which passes each of `events` to `on_event`. Close it before the socket."""

    def __init__(self, sock: Socket, events: int, on_event: Callable[[int, int], None]) -> None:
        def on_message(frames: list[bytes]) -> None:
            event = parse_monitor_message(frames)
            on_event(event["event"], event["value"])

        self._watched = sock
        # ZeroMQ's I/O thread blocks on a full monitor, so the queue must be set up without a limit.
        address = f"inproc://{uuid.uuid4()}"
        sock.monitor(address, events)
        pair = sock.context.socket(zmq.PAIR)
        pair.rcvhwm = 0
        pair.connect(address)
        super().__init__(pair, on_message)

    def close(self, *, flush: bool = False) -> None:
        if not self._watched.closed:
            self._watched.disable_monitor()
        super().close()


class Keepalive:
    """A timer that pings a peer, and calls `on_timeout` once the peer has been silent for `seconds`.

    ZeroMQ's own heartbeats would be answered even while Python hangs. Silence is counted in ticks, not
    read from a clock, so that a process that was itself paused does not blame its peers.
    """

    PINGS = 10  # in one period of silence

    def __init__(self, seconds: float, ping: Callable[[], object], on_timeout: Callable[[], None]) -> None:
        self._seconds = seconds
        self._interval = seconds / self.PINGS
        self._ping = ping
        self._on_timeout = on_timeout
        self._silent = 0.0
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def match_peer(self, peer_seconds: float) -> None:
        """Ping often enough for a peer whose timeout is shorter than ours."""
        self._interval = max(0.005, min(self._seconds, peer_seconds) / self.PINGS)
        self.stop()
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def heard(self) -> None:
        self._silent = 0.0

    def _tick(self) -> None:
        self._silent += self._interval
        if self._silent > self._seconds:
            self._on_timeout()
        else:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
            self._ping()

    def stop(self) -> None:
        self._timer.cancel()
