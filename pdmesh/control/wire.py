"""A ZeroMQ socket on an asyncio loop, at the cost of a plain one."""

import asyncio
from collections.abc import Callable

import zmq

from pdmesh.control.messages import MAX_FRAME_BYTES

BATCH = 64  # messages handled before the loop gets a turn
QUEUE = 65536  # messages that may wait for one peer
LINGER_MS = 500

# pyzmq's flags are enums, and arithmetic on those costs more than the calls.
_EVENTS, _POLLIN, _DONTWAIT, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)

Socket = zmq.Socket[bytes]


def new_socket(context: zmq.Context[Socket], kind: int, *, ipv6: bool) -> Socket:
    sock = context.socket(kind)
    sock.ipv6 = ipv6
    sock.linger = LINGER_MS
    sock.maxmsgsize = MAX_FRAME_BYTES
    sock.sndhwm = QUEUE
    return sock


class Wire:
    """Passes each message's frames to `on_message`. No receive is awaited, so no cancellation loses one."""

    def __init__(self, sock: Socket, on_message: Callable[[list[bytes]], None]) -> None:
        self._sock = sock
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._scheduled = False
        self._loop.add_reader(self._fd, self.drain)
        self._look_again()

    def send(self, data: bytes, to: bytes | None = None) -> bool:
        """Queue a message without waiting. False if the peer is gone, or its queue is full."""
        try:
            if to is not None:
                self._sock.send(to, _DONTWAIT | _MORE)
            self._sock.send(data, _DONTWAIT)
        except zmq.ZMQError:
            return False
        finally:
            self._look_again()
        return True

    def _look_again(self) -> None:
        # The descriptor signals only changes, and any call on the socket may swallow the signal.
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.drain)

    def drain(self) -> None:
        """Handle a batch of what has arrived."""
        self._scheduled = True  # this loop looks again after every message
        try:
            for _ in range(BATCH):
                if self._sock.closed or not int(self._sock.get(_EVENTS)) & _POLLIN:
                    return
                frames = [self._sock.recv(_DONTWAIT, copy=False)]
                while frames[-1].more:
                    frames.append(self._sock.recv(_DONTWAIT, copy=False))
                self._on_message([frame.bytes for frame in frames])
        finally:
            self._scheduled = False
        self._look_again()

    def close(self, *, flush: bool = False) -> None:
        if not self._sock.closed:
            self._loop.remove_reader(self._fd)
            self._sock.close(LINGER_MS if flush else 0)


class Pulse:
    """Heartbeats, and the verdict that a peer has fallen silent.

    ZeroMQ's own heartbeats are answered while Python hangs. Silence is counted in beats, not read from a
    clock, so that a process that was itself paused does not blame its peers.
    """

    BEATS = 10  # in one period of silence

    def __init__(self, seconds: float, beat: Callable[[], object], give_up: Callable[[], None]) -> None:
        self._seconds = seconds
        self._interval = seconds / self.BEATS
        self._beat = beat
        self._give_up = give_up
        self._silent = 0.0
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def suit(self, peer_seconds: float) -> None:
        """Beat often enough for a peer that has less patience."""
        self._interval = max(0.005, min(self._seconds, peer_seconds) / self.BEATS)
        self.stop()
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def heard(self) -> None:
        self._silent = 0.0

    def _tick(self) -> None:
        self._silent += self._interval
        if self._silent > self._seconds:
            self._give_up()
        else:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
            self._beat()

    def stop(self) -> None:
        self._timer.cancel()
