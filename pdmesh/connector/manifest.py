"""The manifest, which lets a reader load a lease's blocks, and its form on the wire."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdmesh.control.messages import LayoutMessage, decode, encode
from pdmesh.errors import InvalidRequest, ProtocolError
from pdmesh.layout import KVLayout

LeaseId = Annotated[str, Meta(pattern="^([0-9a-f]{32})?$")]
MAX_KEY = 1024
Key = Annotated[str, Meta(max_length=MAX_KEY)]
BlockIds = tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...]
LeaseSeconds = Annotated[float, Meta(ge=0, le=86400)]


class Manifest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The description of a lease: its blocks, and where their owner is. Whoever holds it can read them.

    `lease.manifest` is complete. `Manifest(address=connector.address, key=key)` may be written before the
    offer of that key, in any process; the reader then asks the owner for the rest.
    """

    address: str
    key: Key | None = None
    epoch: str = ""
    lease: LeaseId = ""
    layout: KVLayout | None = None
    blocks: BlockIds = ()
    seconds: LeaseSeconds = 0.0  # how long the lease lasts from each renewal
    ready: bool = False  # every block was ready when this was made, so the reader need not ask

    def to_bytes(self) -> bytes:
        """Serialize it, to send it to a reader by any means."""
        return encode(ManifestMessage.of(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        """Read what `to_bytes` wrote, or raise ProtocolError."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidRequest(
                f"a serialized manifest is the bytes from Manifest.to_bytes, not {type(data).__name__}"
            )
        try:
            return decode(_DECODER, data).to_manifest()
        except ProtocolError as error:
            raise ProtocolError(f"these bytes are not a manifest: {error.message}") from None


class ManifestMessage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Manifest on the wire."""

    address: str
    key: Key | None = None
    epoch: str = ""
    lease: LeaseId = ""
    layout: LayoutMessage | None = None
    blocks: BlockIds = ()
    seconds: LeaseSeconds = 0.0
    ready: bool = False

    @classmethod
    def of(cls, manifest: Manifest) -> "ManifestMessage":
        fields = msgspec.structs.asdict(manifest)
        if isinstance(
            manifest.layout, KVLayout
        ):  # like any hand-made field, another is the reader's to check
            fields["layout"] = LayoutMessage.of(manifest.layout)
        return cls(**fields)

    def to_manifest(self) -> Manifest:
        fields = msgspec.structs.asdict(self)
        fields["layout"] = self.layout.to_layout() if self.layout else None
        return Manifest(**fields)


_DECODER = msgspec.msgpack.Decoder(ManifestMessage)
