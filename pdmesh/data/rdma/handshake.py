"""The RDMA handshake: its two messages, and the limits that the two ends negotiate.

Soft-RoCE forgives a breach of these limits. Hardware answers one with a broken connection.
"""

import ipaddress
from dataclasses import dataclass
from typing import NamedTuple

from pdmesh.data.plan import ADDRESSES, Geometry
from pdmesh.data.rdma.ports import LinkLayer
from pdmesh.data.rdma.verbs import MTUS
from pdmesh.data.slots import TABLE_BYTES
from pdmesh.errors import ProtocolError, Unavailable

TOKEN_BYTES = 16
PROOF_BYTES = 2 * max(MTUS)  # full packets, so that a switch with a smaller MTU shows now and not in a load
MAX_READS = 128  # of those outstanding on a queue pair; the field has 8 bits
MAX_PATHS = 16  # of a link
MAX_QUEUE_PAIRS = 8  # of a path


@dataclass(frozen=True)
class QueuePairInfo:
    """The queue pairs at one end of a path, and what their port can do."""

    link_layer: LinkLayer
    address: str
    lid: int
    qpn: int
    psn: int
    mtu: int
    max_message: int
    max_reads: int  # outstanding at once: those that a reader can issue, or an owner can answer
    more_qpns: tuple[int, ...] = ()  # version 1 has one queue pair

    @property
    def qpns(self) -> tuple[int, ...]:
        return self.qpn, *self.more_qpns


@dataclass(frozen=True)
class RegisteredRegion:
    """A memory region under one key. The NIC knows `address` as `iova`, which differs for a dma-buf."""

    address: int
    length: int
    iova: int
    key: int


@dataclass(frozen=True)
class RdmaHandshakeRequest:
    """The reader's queue pairs on each of its ports. Version 1 knows only `end`, which is the first."""

    end: QueuePairInfo
    ends: tuple[QueuePairInfo, ...] | None = None


@dataclass(frozen=True)
class PathReply:
    """The owner's answer to one of the reader's ports: its queue pairs, and its memory under their keys."""

    end: QueuePairInfo
    windows: tuple[RegisteredRegion, ...]
    proof: RegisteredRegion
    slots: RegisteredRegion | None = None  # its LeaseSlots, which version 1 does not have
    refusal: str | None = None  # why it could not connect them. The reader still learns its address


@dataclass(frozen=True)
class RdmaHandshakeReply:
    """The owner's pools, a buffer for a trial read, and a path for each of the reader's ports.

    Version 1 knows only `end`, `windows` and `proof`, which are the first path's.
    """

    end: QueuePairInfo
    geometry: Geometry  # of the first group
    windows: tuple[RegisteredRegion, ...]
    proof: RegisteredRegion  # holds `token`, repeated
    token: bytes
    more_geometries: tuple[Geometry, ...] | None = None
    paths: tuple[PathReply, ...] | None = None
    short_of_ports: bool | None = None  # it has lost one, so a later link may do better

    @property
    def all_paths(self) -> tuple[PathReply, ...]:
        return self.paths or (PathReply(self.end, self.windows, self.proof),)

    @property
    def geometries(self) -> tuple[Geometry, ...]:
        return self.geometry, *(self.more_geometries or ())


class LinkLimits(NamedTuple):
    """The limits that both ends of a connection keep to."""

    mtu: int
    max_message: int
    max_reads: int


def negotiate(ours: QueuePairInfo, theirs: QueuePairInfo) -> LinkLimits:
    """The lesser of each limit. Both ends come to the same result."""
    version = ipaddress.ip_address(theirs.address).version
    if (theirs.link_layer, version) != (ours.link_layer, ipaddress.ip_address(ours.address).version):
        raise Unavailable(
            f"{ours.link_layer} at {ours.address} cannot reach {theirs.link_layer} at {theirs.address}: "
            "choose ports on one network with transfer.rdma_device or transfer.rdma_subnet"
        )
    return LinkLimits(
        min(ours.mtu, theirs.mtu),
        min(ours.max_message, theirs.max_message),
        min(ours.max_reads, theirs.max_reads, MAX_READS),
    )


def validate_request(request: RdmaHandshakeRequest) -> None:
    """Refuse numbers that pyverbs would choke on, and more queue pairs than any reader needs."""
    ends = request.ends or (request.end,)
    _require(len(ends) <= MAX_PATHS, "number of ports")
    for end in ends:
        _validate_end(end)


def validate_reply(reply: RdmaHandshakeReply, asked: int) -> None:
    """The same for the reply to `asked` ports. Each read is checked against the windows later."""
    _require(len(reply.token) == TOKEN_BYTES, "token")
    _require(reply.paths is None or len(reply.paths) == asked, "number of paths")
    ranges = [(window.address, window.length) for window in reply.windows]
    table = reply.all_paths[0].slots
    for path in reply.all_paths:
        _validate_end(path.end)
        same = [(window.address, window.length) for window in path.windows] == ranges
        _require(ranges and same, "list of memory windows")
        if reply.paths:
            where = path.slots and (path.slots.address, path.slots.length)
            _require(table and where == (table.address, TABLE_BYTES), "table of leases")
        for window in filter(None, (*path.windows, path.proof, path.slots)):
            in_range = all(number in ADDRESSES for number in (window.address, window.length - 1, window.iova))
            _require(in_range and window.key in range(2**32), "memory window")
    for geometry in reply.geometries:
        _require(not geometry.invalid_part, geometry.invalid_part)


def _validate_end(end: QueuePairInfo) -> None:
    try:
        ipaddress.ip_address(end.address)
    except ValueError:
        _require(False, "address")
    _require("%" not in end.address, "address")
    _require(end.lid in range(2**16), "LID")
    _require(len(end.qpns) <= MAX_QUEUE_PAIRS, "number of queue pairs")
    # Queue pairs 0 and 1 manage the fabric.
    _require(all(qpn in range(2, 2**24) for qpn in end.qpns) and end.psn in range(2**24), "queue pair")
    _require(end.mtu in MTUS, "MTU")
    _require(end.max_message >= PROOF_BYTES and end.max_reads >= 1, "limit")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ProtocolError(f"the peer's RDMA handshake has a bad {what}")
