"""A node's cache events in vLLM's format, on a PUB socket that connects to a subscriber such as llm-d."""

import itertools
import time
from collections.abc import Sequence
from typing import Self

import msgspec
import zmq

from pdmesh.address import Address
from pdmesh.cache.events import Event, Stored
from pdmesh.control.sockets import Socket, new_socket
from pdmesh.errors import ConfigError
from pdmesh.threads import in_thread

QUEUE = 4096  # messages for a slow subscriber. Later ones are dropped, which it sees as a gap
MEDIA = {"device": "GPU", "host": "CPU", "disk": "STORAGE"}  # to vLLM the pool is "GPU" on any device


def subscriber_address(endpoint: str) -> Address:
    """Read `tcp://host:port`, as vLLM writes it, or `host:port`."""
    scheme, has_scheme, rest = endpoint.strip().rpartition("://")
    try:
        address = Address.parse(rest)
    except ConfigError:
        address = None
    if not (address and address.port) or (has_scheme and scheme.lower() != "tcp"):
        raise ConfigError(
            f"events.endpoint {endpoint!r} is not a subscriber's address: write tcp://host:port"
        )
    return address


class VllmEventPublisher:
    """A publisher of cache events to one subscriber, which may come and go.

    It publishes inside `async with`, and never waits.
    """

    def __init__(self, subscriber: Address, topic: str, block_size: int) -> None:
        self._subscriber = subscriber
        self._topic = topic.encode(errors="replace")
        self._block_size = block_size
        self._sequence = itertools.count()

    async def __aenter__(self) -> Self:
        self._context: zmq.Context[Socket] = zmq.Context()
        self._sock = new_socket(self._context, zmq.PUB, ipv6=":" in self._subscriber.host)
        self._sock.sndhwm = QUEUE
        try:
            self._sock.connect(f"tcp://{self._subscriber}")
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise ConfigError(f"events.endpoint {self._subscriber} cannot be used: {error}") from None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._send([{"type": "AllBlocksCleared"}])
        self._sock.close()
        await in_thread(self._context.term)

    def publish(self, events: Sequence[Event]) -> None:
        if not self._sock.closed:
            self._send([self._translate(event) for event in events])

    def _send(self, events: list[dict[str, object]]) -> None:
        batch = msgspec.msgpack.encode([time.time(), events, 0])  # the last is the data-parallel rank
        self._sock.send_multipart([self._topic, next(self._sequence).to_bytes(8, "big"), batch])

    def _translate(self, event: Event) -> dict[str, object]:
        blocks = {"block_hashes": [_short(each) for each in event.hashes], "medium": MEDIA[event.medium]}
        if not isinstance(event, Stored):
            return {"type": "BlockRemoved", **blocks}
        return {
            "type": "BlockStored",
            **blocks,
            "parent_block_hash": _short(event.parent) if event.parent else None,
            "token_ids": list(event.token_ids),
            "block_size": self._block_size,
            "lora_id": None,
            "lora_name": None,
        }


def _short(digest: bytes) -> int:
    return int.from_bytes(digest[-8:], "big")
