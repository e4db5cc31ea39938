"""One-way messages between the event loops of two processes on one host, with no thread between them."""

import asyncio
import secrets
import socket
from collections.abc import Callable

PASSWORD_BYTES = 16
MAX_MESSAGE_BYTES = 1024
NAME_PREFIX = b"\0pdmesh-"
MAX_COLLECTED = 1024  # at once: more than the kernel queues by default, but a flood cannot hold the loop


class Mailbox:
    """A datagram socket in Linux's abstract namespace, which both sends and receives.

    Any process in the network namespace can reach it, so a message must begin with a sender's password.
    """

    def __init__(self, on_junk: Callable[[], None]) -> None:
        self.name = NAME_PREFIX + secrets.token_hex(16).encode()
        self._on_junk = on_junk
        self._senders: dict[bytes, Callable[[bytes], None]] = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(self.name)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._receive)

    def admit(self, password: bytes, deliver: Callable[[bytes], None]) -> None:
        self._senders[password] = deliver

    def collect(self) -> None:
        """Deliver all that has arrived. Left to itself, the loop takes one message in each turn."""
        for _ in range(MAX_COLLECTED):
            if not self._receive():
                break

    def dismiss(self, password: bytes) -> None:
        """Deliver what has arrived, and nothing later from this sender."""
        self.collect()
        self._senders.pop(password, None)

    def send(self, name: bytes, password: bytes, message: bytes) -> bool:
        """Returns False if that mailbox is full, or not in this network namespace. Any thread may call it."""
        try:
            self._socket.sendto(password + message, name)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _receive(self) -> bool:
        try:
            datagram = self._socket.recv(PASSWORD_BYTES + MAX_MESSAGE_BYTES)
        except OSError:
            return False
        if deliver := self._senders.get(datagram[:PASSWORD_BYTES]):
            deliver(datagram[PASSWORD_BYTES:])
        else:
            self._on_junk()
        return True
