"""The calls that a reader makes to an owner. docs/develop/protocol.md puts them in order."""

import zlib
from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Raw, Struct

from pdmesh.connector.manifest import Key, LeaseId, ManifestMessage
from pdmesh.control.messages import Budget, GroupName, Method
from pdmesh.data.plan import Blocks

MAX_ATTACHMENT_BYTES = 1 << 20
LAST_POSITION = 2**31 - 1
_LITTLE_ENDIAN = np.dtype("<i8")
CRC_BYTES = 5 << 10  # zlib gives up the GIL for more, and beside a busy thread that costs 5 ms

Position = Annotated[int, Meta(ge=0, lt=LAST_POSITION + 1)]
LoadId = Annotated[str, Meta(max_length=32)]
Named = dict[GroupName, Raw]  # the blocks that a growing lease has gained, each list for `unpack`
# Why a reader lets a lease go: it has read, and asks for confirmation; its load takes nothing from this
# owner; it does not want the KV, or has failed; or the KV does not go with its own.
Reason = Literal["read", "unneeded", "declined", "refused"]


class LinkRequest(Struct):
    """A reader's half of a transport's handshake."""

    transport: str
    ask: Raw  # the transport's `request_type`
    gathered: bool = False  # to the owner's staging for small pieces; since protocol 2


class LinkReply(Struct):
    """The owner's half of a transport's handshake."""

    answer: Raw  # the transport's `reply_type`
    staged: bool  # the link reads the owner's staging pool, so every load must follow


class Follow(Struct):
    """A subscription to the Ready notices of one group of a lease."""

    lease: LeaseId
    load: LoadId
    staged: bool
    start: Position  # the first position that this load still needs
    group: GroupName = ""
    gather: tuple[Position, Position] | None = None  # on a gathered link: the start and stop of its heads


class Growth(Struct):
    """A subscription to the blocks that a growing lease gains. It ends when the lease is sealed."""

    lease: LeaseId
    known: dict[GroupName, Position]  # how many blocks of each group the reader has been told of


class Ready(Struct, omit_defaults=True):
    """A notice of how many of the lease's leading blocks can be read by now, in each layer."""

    blocks: list[Position]
    ring: tuple[Position, Position] | None = None  # start and stop of the staging blocks that hold them


class Consumed(Struct):
    """A load's report that it has every layer below `position`, so the staging ring may move on."""

    lease: LeaseId
    load: LoadId
    position: Position
    group: GroupName = ""


class Renew(Struct):
    """A request to extend a lease, by at most the seconds that its load has left."""

    lease: LeaseId
    budget: Budget


class Checksum(Struct):
    """A request for the checksum of some of a lease's pages. Each pair is a start and a stop."""

    lease: LeaseId
    positions: tuple[Position, Position]
    heads: tuple[Position, Position]
    group: GroupName = ""
    layers: tuple[Position, Position] | None = None  # by default, all


class Release(Struct, omit_defaults=True):
    """A reader's last call on a lease. It names the lease by id, or failing that by key."""

    lease: LeaseId
    key: Key | None = None
    load: LoadId = ""
    digest: int = 0  # of the block lists that the reader used; the owner confirms only its own
    reason: Reason | None = None  # protocol 1 gives none
    neighbours: bool = False  # this reader's engine calls a `readers=None` owner only from its neighbours


class Attached(Struct):
    """The confirmation of a lease that has an attachment."""

    attachment: Annotated[bytes, Meta(max_length=MAX_ATTACHMENT_BYTES)] = b""


def digest(groups: Mapping[str, Blocks]) -> int:
    crc = 0
    for name in sorted(groups):
        if name:
            crc = zlib.crc32(f"{name}\0{len(groups[name])}\0".encode(), crc)
        words = groups[name].astype(_LITTLE_ENDIAN, copy=False).tobytes()
        for start in range(0, len(words), CRC_BYTES):
            crc = zlib.crc32(words[start : start + CRC_BYTES], crc)
    return crc


def ring_blocks(ring: range, positions: range) -> Blocks:
    """The staging blocks that hold these positions of a lease."""
    return ring.start + np.arange(positions.start, positions.stop) % len(ring)


def gathered_blocks(ring: range, positions: range, *, heads: int, of: int) -> Blocks:
    """The same on a gathered link, which numbers staging by head. A page has `heads` `of` a block's."""
    return ring.start * of + np.arange(positions.start, positions.stop) % len(ring) * heads


LINK: Method[LinkRequest, LinkReply] = Method("link", LinkRequest, LinkReply, needs_same_kv=True)
FIND: Method[str, ManifestMessage] = Method("find", str, ManifestMessage, needs_same_kv=True)
FOLLOW: Method[Follow, Ready] = Method("follow", Follow, Ready, needs_same_kv=True)
GROWTH: Method[Growth, Named] = Method("growth", Growth, Named, needs_same_kv=True, since=2)
CONSUMED: Method[Consumed, None] = Method("consumed", Consumed, None)
RENEW: Method[Renew, None] = Method("renew", Renew, None)
CHECKSUM: Method[Checksum, int] = Method("checksum", Checksum, int, needs_same_kv=True)
# Its reply says whether the lease was intact. A reader that knows that from the data path asks for none.
RELEASE: Method[Release, bool | Attached] = Method("release", Release, bool | Attached, one_way=True)
