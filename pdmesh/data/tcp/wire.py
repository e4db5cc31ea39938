"""What is said on a TCP data connection.

A connection opens with a challenge, which the reader signs with the key from the handshake. So nothing that
is seen on this port opens another. After that each request gets one status byte and, if that is OK, the
pages. A request names a lease and positions in it, never an address.

Two kinds of request have a marker and a hash in place of the lease. BY_KEY names the lease by its key's
entry, which comes before the pages. CONFIRM asks for a token, and its release follows it.
"""

import hmac
import struct
from dataclasses import dataclass, field

from pdmesh.data.plan import Order

CHALLENGE_BYTES = 16
ADMISSION = struct.Struct("!16s32s")  # the link's id, and the signed challenge
REQUEST = struct.Struct("!32s6I")  # the lease, then start and stop of the layers, positions and heads
GROUP_BYTES = 4  # the index of a group, which follows a REQUEST if the owner has several
BY_KEY, CONFIRM = b"\xfe", b"\xff"
MAX_RELEASE_BYTES = 1024  # its length is a CONFIRM's first integer
ENTRY_HEADER = struct.Struct("!H")  # the length of an entry
OK, LOST, REFUSED = b"\0", b"\1", b"\2"  # the status byte


@dataclass(frozen=True)
class TcpHandshakeRequest:
    """A reader's request for a link. It needs no field."""


@dataclass(frozen=True)
class TcpHandshakeReply:
    """The owner's data port, the new link's id and key, and the order in which a page is sent."""

    port: int
    link: bytes
    key: bytes = field(repr=False)
    order: Order  # of the first group
    more_orders: tuple[Order, ...] | None = None
    slots: bool = False  # it answers BY_KEY and CONFIRM

    @property
    def orders(self) -> tuple[Order, ...]:
        return self.order, *(self.more_orders or ())

    def admission(self, challenge: bytes) -> bytes:
        """The message that opens a connection of this link: its id, and the signed challenge."""
        return ADMISSION.pack(self.link, hmac.digest(self.key, challenge, "sha256"))
