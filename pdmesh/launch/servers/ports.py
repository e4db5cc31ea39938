"""The ports of one server, which it binds only minutes after they were chosen."""

import contextlib
import socket
from collections.abc import Iterator
from typing import NamedTuple

from pdmesh.errors import Unavailable

# With attention DP, SGLang also takes seven ports from 233 above its HTTP port.
BLOCK = 256
# Below the ports that the system gives to connections, and those from which SGLang picks its own.
BLOCKS = range(21504, 4096, -BLOCK)


class ServerPorts(NamedTuple):
    """A server's ports. Each data-parallel rank adds its number to the last."""

    http: int
    bootstrap: int
    side_channel: int


@contextlib.contextmanager
def reserved_ports() -> Iterator[ServerPorts]:
    """Find a block of free ports. Listening on its first keeps every other node of the machine off it."""
    for first in BLOCKS:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(socket.create_server(("127.0.0.1", first)))
                for port in range(first + 1, first + BLOCK):
                    with socket.socket() as trial:  # it never listens
                        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                        trial.bind(("", port))
            except OSError:
                continue
            yield ServerPorts(first + 1, first + 2, first + 3)
            return
    raise Unavailable(f"found no {BLOCK} free ports in a row between {BLOCKS[-1]} and {BLOCKS[0] + BLOCK}")
