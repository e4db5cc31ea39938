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


class LinkAsk(Struct):
    transport: str
    ask: Raw


class LinkAnswer(Struct):
    answer: Raw
    staged: bool  # the link reads the owner's staging pool, so every load must follow


class Follow(Struct):
    lease: LeaseId
    load: LoadId
    staged: bool
    start: Position  # the first position that this load still needs


class Ready(Struct, omit_defaults=True):
    """How many of the lease's leading blocks can be read, in each layer. Cumulative."""

    blocks: list[Position]
    ring: tuple[Position, Position] | None = None  # start and stop of the staging blocks that hold them


class Consumed(Struct):
    lease: LeaseId
    load: LoadId
    position: Position


class Renew(Struct):
    lease: LeaseId
    budget: Budget


class Checksum(Struct):
    lease: LeaseId
    positions: tuple[Position, Position]
    heads: tuple[Position, Position]


class Release(Struct, omit_defaults=True):
    lease: LeaseId
    key: Key | None = None
    load: LoadId = ""
    digest: int = 0  # of the block list that the reader went by


def digest(blocks: Blocks) -> int:
    return zlib.crc32(blocks.astype("<i8", copy=False).data)


def ring_blocks(ring: range, positions: range) -> Blocks:
    """The staging blocks that hold these positions of a lease."""
    return ring.start + np.arange(positions.start, positions.stop) % len(ring)


LINK: Method[LinkAsk, LinkAnswer] = Method("link", LinkAsk, LinkAnswer, needs_same_kv=True)
FIND: Method[str, ManifestMessage] = Method("find", str, ManifestMessage, needs_same_kv=True)
FOLLOW: Method[Follow, Ready] = Method("follow", Follow, Ready, needs_same_kv=True)
CONSUMED: Method[Consumed, None] = Method("consumed", Consumed, None)
RENEW: Method[Renew, None] = Method("renew", Renew, None)
CHECKSUM: Method[Checksum, int] = Method("checksum", Checksum, int, needs_same_kv=True)
RELEASE: Method[Release, bool] = Method("release", Release, bool)  # whether the lease was intact
