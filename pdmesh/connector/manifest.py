"""The ticket that lets a reader load a lease's blocks."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdmesh.control.messages import decode, encode
from pdmesh.errors import InvalidRequest, ProtocolError
from pdmesh.layout import KVLayout

LeaseId = Annotated[str, Meta(pattern="^([0-9a-f]{32})?$")]
MAX_KEY = 1024
Key = Annotated[str, Meta(max_length=MAX_KEY)]


class Manifest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says where blocks are on offer. Whoever holds one can read them.

    `lease.manifest` is complete. `Manifest(address=connector.address, key=key)` may be written before the
    offer of that key, in any process; the reader then asks the owner for the rest.
    """

    address: str
    key: Key | None = None
    epoch: str = ""
    lease: LeaseId = ""
    layout: KVLayout | None = None
    blocks: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...] = ()
    seconds: Annotated[float, Meta(ge=0, le=86400)] = 0.0  # how long the lease lasts from each renewal
    ready: bool = False  # every block was, so the reader need not ask

    def to_bytes(self) -> bytes:
        return encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidRequest(f"a ticket is the bytes from Manifest.to_bytes, not {type(data).__name__}")
        try:
            return decode(_DECODER, data)
        except ProtocolError as error:
            raise ProtocolError(f"these bytes are not a manifest: {error.message}") from None


_DECODER = msgspec.msgpack.Decoder(Manifest)
