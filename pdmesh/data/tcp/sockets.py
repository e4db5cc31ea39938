"""The options of a data connection's socket, which are the same at both ends."""

import contextlib
import socket
import struct


def interrupt(sock: socket.socket) -> None:
    """Wake whichever thread is blocked on `sock`. Closing it would not, and late bytes would still land."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def configure(sock: socket.socket, receive_timeout: float) -> None:
    """Make `sock` blocking, with a timeout on each receive unless that is zero.

    `settimeout` would make it non-blocking underneath, and MSG_WAITALL would then return early.
    """
    sock.setblocking(True)
    timeval = struct.pack("ll", int(receive_timeout), int(receive_timeout % 1 * 1e6))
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
