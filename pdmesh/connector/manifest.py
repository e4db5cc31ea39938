"""The manifest, which lets a reader load a lease's blocks, and its form on the wire."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdmesh.control.messages import MAX_GROUPS, NEEDS_PROTOCOL_2, GroupName, LayoutMessage, decode, encode
from pdmesh.errors import InvalidRequest, ProtocolError
from pdmesh.layout import KVLayout

LeaseId = Annotated[str, Meta(pattern="^([0-9a-f]{32})?$")]
MAX_KEY = 1024
Key = Annotated[str, Meta(max_length=MAX_KEY)]
BlockIds = tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...]
LeaseSeconds = Annotated[float, Meta(ge=0, le=86400)]


class ManifestGroup(NamedTuple):
    """One group of a lease."""

    name: str
    layout: KVLayout
    blocks: BlockIds


class Manifest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The description of a lease: its blocks, and where their owner is. Whoever holds it can read them.

    `lease.manifest` is complete. `Manifest(address=connector.address, key=key)` may be written before the
    offer of that key, in any process; the reader then asks the owner for the rest.
    """

    address: str
    key: Key | None = None
    epoch: str = ""
    lease: LeaseId = ""
    layout: KVLayout | None = None  # this and `blocks` are a lone pool's
    blocks: BlockIds = ()
    seconds: LeaseSeconds = 0.0  # how long the lease lasts from each renewal
    ready: bool = False  # every block was ready when this was made, so the reader need not ask
    groups: tuple[ManifestGroup, ...] = ()
    growing: bool = False  # unless it is `ready`, the reader asks the owner for the later blocks
    attached: bool = False  # the offer had an attachment, which comes with the confirmation
    by_rank: bool = False  # the offer had `readers=None`, so it awaits only its neighbours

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


def groups_of(manifest: Manifest) -> Sequence[ManifestGroup]:
    """Its groups, of which a lone pool is the one named "". A manifest that has only a key has none."""
    if manifest.layout and not manifest.groups:
        return [ManifestGroup("", manifest.layout, manifest.blocks)]
    return manifest.groups


def fields_for(groups: Sequence[ManifestGroup]) -> dict[str, Any]:
    """The fields of the Manifest that has these groups."""
    if len(groups) == 1 and not groups[0].name:
        return {"layout": groups[0].layout, "blocks": groups[0].blocks, "groups": ()}
    return {"layout": None, "blocks": (), "groups": tuple(groups)}


class GroupMessage(Struct, frozen=True):
    """A ManifestGroup on the wire."""

    name: GroupName
    layout: LayoutMessage
    blocks: BlockIds


class ManifestMessage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Manifest on the wire.

    A reader of protocol 1 ignores `groups` and what follows. So a lease that it would misread has all its
    blocks in `groups`, and a `layout` whose `page_format` names the feature, which that reader refuses.
    """

    address: str
    key: Key | None = None
    epoch: str = ""
    lease: LeaseId = ""
    layout: LayoutMessage | None = None
    blocks: BlockIds = ()
    seconds: LeaseSeconds = 0.0
    ready: bool = False
    groups: Annotated[tuple[GroupMessage, ...], Meta(max_length=MAX_GROUPS)] = ()
    growing: bool = False
    attached: bool = False
    by_rank: bool = False

    @classmethod
    def of(cls, manifest: Manifest) -> "ManifestMessage":
        fields = msgspec.structs.asdict(manifest)
        if (feature := _newer_feature(manifest)) and (groups := groups_of(manifest)):
            refused = dataclasses.replace(groups[0].layout, page_format=feature + NEEDS_PROTOCOL_2)
            messages = (GroupMessage(name, LayoutMessage.of(each), blocks) for name, each, blocks in groups)
            fields |= {"layout": LayoutMessage.of(refused), "blocks": (), "groups": tuple(messages)}
        elif isinstance(manifest.layout, KVLayout):  # another, being hand-made, is the reader's to check
            fields["layout"] = LayoutMessage.of(manifest.layout)
        return cls(**fields)

    def to_manifest(self) -> Manifest:
        fields = msgspec.structs.asdict(self)
        fields["layout"] = self.layout.to_layout() if self.layout else None
        if self.groups:
            groups = [ManifestGroup(each.name, each.layout.to_layout(), each.blocks) for each in self.groups]
            fields |= fields_for(groups)
        return Manifest(**fields)


def _newer_feature(manifest: Manifest) -> str:
    if manifest.groups:
        return "groups"
    return "a growing lease" if manifest.growing else "an attachment" if manifest.attached else ""


_DECODER = msgspec.msgpack.Decoder(ManifestMessage)
