"""Who is connected to a control port, and a log of those that it refused.

ZeroMQ itself drops a wrong key, junk and an oversized frame, and says only that a descriptor is gone. So a
connection's host is asked of the kernel while it is open.
"""

import asyncio
import logging
import math
import socket
from collections import Counter

import zmq

from pdmesh.control.sockets import Monitor, Socket

log = logging.getLogger(__name__)

MAX_HOSTS = 256  # whose refusals are counted apart


class RefusalLog:
    """The count of refusals. It warns of each host's 1st, 4th, 16th and so on, so none can flood the log."""

    def __init__(self) -> None:
        self.count = 0
        self._by_host: Counter[str] = Counter()

    def add(self, host: str, reason: str) -> None:
        self.count += 1
        counted_as = host if host in self._by_host or len(self._by_host) < MAX_HOSTS else ""
        self._by_host[counted_as] += 1
        level = logging.WARNING if math.log2(self._by_host[counted_as]) % 2 == 0 else logging.DEBUG
        who = f"a peer at {host}" if host else "a peer"
        log.log(level, "refused %s on the control port (%d so far): %r", who, self.count, reason[:256])


class Callers:
    """The open connections of a server's socket, by descriptor. One that ends unheard is a refusal."""

    def __init__(self, sock: Socket, refusals: RefusalLog) -> None:
        self._refusals = refusals
        self._accepted: set[int] = set()  # since the last `update`
        self._hosts: dict[int, str] = {}
        self._heard_from: set[int] = set()
        self._monitor = Monitor(sock, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED, self._on_event)

    def update(self) -> None:
        """Learn the hosts of new connections. The closed ones go first, since descriptors are reused."""
        self._monitor.drain()
        while self._accepted:
            descriptor = self._accepted.pop()
            self._hosts[descriptor] = _host_of(descriptor)

    def heard(self, descriptor: int) -> str:
        """Record that a connection has sent a message, and return its host, or "" if it has closed."""
        self.update()
        self._heard_from.add(descriptor)
        return self._hosts.get(descriptor, "")

    def close(self) -> None:
        self._monitor.close()
        self._accepted.clear()

    def _on_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._accepted.add(descriptor)
            asyncio.get_running_loop().call_soon(self.update)
            return
        self._accepted.discard(descriptor)
        host = self._hosts.pop(descriptor, "")
        if descriptor in self._heard_from:
            self._heard_from.remove(descriptor)
        else:
            self._refusals.add(
                host, "it left or was dropped before its hello, as with a wrong or missing secret"
            )


def _host_of(descriptor: int) -> str:
    try:
        borrowed = socket.socket(fileno=descriptor)
        try:
            host, *_ = borrowed.getpeername() or ("",)
        finally:
            borrowed.detach()
    except OSError:
        return ""
    return str(host).removeprefix("::ffff:")
