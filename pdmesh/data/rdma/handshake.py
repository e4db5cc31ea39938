"""The RDMA handshake: its two messages, and the limits that the two ends negotiate.

Soft-RoCE forgives a breach of these limits. Hardware answers one with a broken connection.
"""

import ipaddress
from dataclasses import dataclass
from typing import NamedTuple

from pdmesh.data.plan import ADDRESSES, Geometry
from pdmesh.data.rdma.ports import LinkLayer
from pdmesh.data.rdma.verbs import MTUS
from pdmesh.errors import ProtocolError, Unavailable

TOKEN_BYTES = 16
PROOF_BYTES = 2 * max(MTUS)  # full packets, so that a switch with a smaller MTU shows now and not in a load
MAX_READS = 128  # of those outstanding on a queue pair; the field has 8 bits


@dataclass(frozen=True)
class QueuePairInfo:
    """One queue pair, and what its port can do."""

    link_layer: LinkLayer
    address: str
    lid: int
    qpn: int
    psn: int
    mtu: int
    max_message: int
    max_reads: int  # outstanding at once: those that a reader can issue, or an owner can answer


@dataclass(frozen=True)
class RegisteredRegion:
    """A memory region under one key. The NIC knows `address` as `iova`, which differs for a dma-buf."""

    address: int
    length: int
    iova: int
    key: int


@dataclass(frozen=True)
class RdmaHandshakeRequest:
    """The reader's queue pair."""

    end: QueuePairInfo


@dataclass(frozen=True)
class RdmaHandshakeReply:
    """The owner's queue pair, its pools with the remote keys, and a buffer for a trial read."""

    end: QueuePairInfo
    geometry: Geometry  # of the first group
    windows: tuple[RegisteredRegion, ...]
    proof: RegisteredRegion  # holds `token`, repeated
    token: bytes
    more_geometries: tuple[Geometry, ...] | None = None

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
    try:
        version = ipaddress.ip_address(theirs.address).version
    except ValueError:
        version = None
    _require(version and "%" not in theirs.address, "address")
    _require(theirs.lid in range(2**16), "LID")
    # Queue pairs 0 and 1 manage the fabric.
    _require(theirs.qpn in range(2, 2**24) and theirs.psn in range(2**24), "queue pair")
    _require(theirs.mtu in MTUS, "MTU")
    _require(theirs.max_message >= PROOF_BYTES and theirs.max_reads >= 1, "limit")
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


def validate_reply(reply: RdmaHandshakeReply) -> None:
    """Refuse numbers that numpy or pyverbs would choke on. Each read is checked against the windows later."""
    _require(len(reply.token) == TOKEN_BYTES, "token")
    _require(reply.windows, "list of memory windows")
    for window in (*reply.windows, reply.proof):
        in_range = all(number in ADDRESSES for number in (window.address, window.length - 1, window.iova))
        _require(in_range and window.key in range(2**32), "memory window")
    for geometry in reply.geometries:
        _require(not geometry.invalid_part, geometry.invalid_part)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ProtocolError(f"the peer's RDMA handshake has a bad {what}")
