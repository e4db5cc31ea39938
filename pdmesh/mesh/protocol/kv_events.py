"""The stream of what a node's cache stores and removes: its messages, and the subscriber's half.

A subscriber starts from nothing, and applies a snapshot and then changes. The first changes may already be
in the snapshot, which does no harm: of a hash in a medium, only the last word counts.
"""

import secrets
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdmesh.control.messages import Method
from pdmesh.control.peer import Peer
from pdmesh.errors import ProtocolError
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS
from pdmesh.mesh.protocol.messages import Name


class Change(Struct, frozen=True):
    """Blocks that one medium of a node's cache has stored or removed."""

    kind: Literal["stored", "removed"]
    medium: Name
    hashes: list[Annotated[bytes, Meta(min_length=32, max_length=32)]]


class Changes(Struct, frozen=True):
    """One reply of the stream: a part of the snapshot, or the next changes.

    Changes are numbered one by one from `sequence`. The parts of a snapshot use up no numbers.
    """

    sequence: int
    changes: list[Change]
    snapshot: bool = False


class Subscription(Struct, frozen=True):
    """The name of one stream of changes, by which its subscriber acknowledges each reply."""

    id: Name  # chosen by the subscriber


EVENTS: Method[Subscription, Changes] = Method("events", Subscription, Changes)
APPLIED: Method[Subscription, None] = Method("applied", Subscription, None)


async def follow(peer: Peer) -> AsyncGenerator[Changes, None]:
    """A node's snapshot, and then its changes. After any Error, forget what it said and follow again."""
    subscription = Subscription(secrets.token_hex(8))
    expected = None
    with peer.open(EVENTS, subscription) as replies:
        async for reply in replies:
            if expected not in (None, reply.sequence):
                raise ProtocolError(f"change {reply.sequence} came in place of {expected}")
            expected = reply.sequence + (0 if reply.snapshot else len(reply.changes))
            yield reply
            await peer.call(APPLIED, subscription, REPLY_SECONDS)
