"""A TCP relay that can hold, corrupt and reset what a server sends.

Put it on another loopback address, on the server's own port, and have the server advertise that address.
"""

import contextlib
import itertools
import math
import os
import socket
import struct
import threading

RELAY_HOST = "127.0.0.2"
# Each process begins elsewhere, and none gives a port twice.
_PORTS = (10_000 + number % 20_000 for number in itertools.count(os.getpid() * 1009))


def free_port():
    """Below the ephemeral range, or any connection could take it before the caller binds it."""
    for _ in range(100):
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("found no free port")


class Relay:
    """Passes RELAY_HOST:port on to 127.0.0.1:port, inside a `with` block."""

    def __init__(self, port):
        self.port = port
        self.holding = threading.Event()  # set once bytes are being held
        self._listener = socket.create_server((RELAY_HOST, port))
        self._changed = threading.Condition()
        self._allowance = math.inf
        self._corrupt_at = math.inf
        self._passed = 0
        self._sockets = []
        self._threads = []

    def __enter__(self):
        self._start(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.reset()
        self.resume()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def hold(self, after=0):
        """Let `after` more bytes of the server's through, over all connections, and hold the rest."""
        with self._changed:
            self._allowance = self._passed + after

    def resume(self):
        with self._changed:
            self._allowance = math.inf
            self.holding.clear()
            self._changed.notify_all()

    def corrupt(self, after):
        """Flip one bit, that many bytes from now."""
        with self._changed:
            self._corrupt_at = self._passed + after

    def reset(self):
        """Cut every open connection. New ones are still accepted."""
        with self._changed:
            sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RDWR)

    def _start(self, work, *args):
        thread = threading.Thread(target=work, args=args, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.port))
                except OSError:
                    client.close()
                    continue
                with self._changed:
                    self._sockets += [client, server]
                self._start(self._connect, client, server)

    def _connect(self, client, server):
        with client, server:
            upstream = threading.Thread(target=self._pump, args=(client, server, lambda data: [data]))
            upstream.start()
            self._pump(server, client, self._meter)
            upstream.join()

    def _pump(self, source, sink, meter):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                for part in meter(data):
                    sink.sendall(part)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _meter(self, data):
        while data:
            with self._changed:
                while self._passed >= self._allowance:
                    self.holding.set()
                    self._changed.wait()
                part = bytearray(data[: min(len(data), self._allowance - self._passed)])
                if 0 <= self._corrupt_at - self._passed < len(part):
                    part[self._corrupt_at - self._passed] ^= 1
                self._passed += len(part)
            data = data[len(part) :]
            yield part
