"""The calls that a reader makes to an owner. docs/develop/protocol.md puts them in order."""

import zlib
from typing import Annotated

import numpy as np
from msgspec import Meta, Raw, Struct

from pdmesh.connector.manifest import Key, LeaseId, ManifestMessage
from pdmesh.control.messages import Budget, Method
from pdmesh.data.plan import Blocks

Position = Annotated[int, Meta(ge=0, lt=2**31)]
LoadId = Annotated[str, Meta(max_length=32)]


class LinkRequest(Struct):
    """A reader's half of a transport's handshake."""

    transport: str
    ask: Raw  # the transport's `request_type`


class LinkReply(Struct):
    """The owner's half of a transport's handshake."""

    answer: Raw  # the transport's `reply_type`
    staged: bool  # the link reads the owner's staging pool, so every load must follow


class Follow(Struct):
    """A subscription to a lease's Ready notices."""

    lease: LeaseId
    load: LoadId
    staged: bool
    start: Position  # the first position that this load still needs


class Ready(Struct, omit_defaults=True):
    """A notice of how many of the lease's leading blocks can be read by now, in each layer."""

    blocks: list[Position]
    ring: tuple[Position, Position] | None = None  # start and stop of the staging blocks that hold them


class Consumed(Struct):
    """A load's report that it has every layer below `position`, so the staging ring may move on."""

    lease: LeaseId
    load: LoadId
    position: Position


class Renew(Struct):
    """A request to extend a lease, by at most the seconds that its load has left."""

    lease: LeaseId
    budget: Budget


class Checksum(Struct):
    """A request for the checksum of some of a lease's pages. Each pair is a start and a stop."""

    lease: LeaseId
    positions: tuple[Position, Position]
    heads: tuple[Position, Position]


class Release(Struct, omit_defaults=True):
    """A reader's last call on a lease. It names the lease by id, or failing that by key."""

    lease: LeaseId
    key: Key | None = None
    load: LoadId = ""
    digest: int = 0  # of the block list that the reader used; the owner confirms only its own


def digest(blocks: Blocks) -> int:
    return zlib.crc32(blocks.astype("<i8", copy=False).data)


def ring_blocks(ring: range, positions: range) -> Blocks:
    """The staging blocks that hold these positions of a lease."""
    return ring.start + np.arange(positions.start, positions.stop) % len(ring)


LINK: Method[LinkRequest, LinkReply] = Method("link", LinkRequest, LinkReply, needs_same_kv=True)
FIND: Method[str, ManifestMessage] = Method("find", str, ManifestMessage, needs_same_kv=True)
FOLLOW: Method[Follow, Ready] = Method("follow", Follow, Ready, needs_same_kv=True)
CONSUMED: Method[Consumed, None] = Method("consumed", Consumed, None)
RENEW: Method[Renew, None] = Method("renew", Renew, None)
CHECKSUM: Method[Checksum, int] = Method("checksum", Checksum, int, needs_same_kv=True)
RELEASE: Method[Release, bool] = Method("release", Release, bool)  # whether the lease was intact
