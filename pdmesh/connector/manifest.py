"""The manifest, which lets a reader load a lease's blocks, and its form on the wire.

Inside the connector a Manifest's block lists may be BlockArrays. One that a user gets has tuples, so that it
can be encoded, or be a field of a user's own message, like any other Struct.
"""

import dataclasses
import functools
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from pdmesh.connector.block_list import BlockArray, BlockIds, as_tuple, pack, unpack
from pdmesh.control.messages import (
    CACHED_FORMAT,
    CACHED_LAYOUTS,
    MAX_GROUPS,
    NEEDS_PROTOCOL_2,
    GroupName,
    LayoutMessage,
    decode,
    encode,
)
from pdmesh.errors import InvalidRequest, ProtocolError
from pdmesh.layout import KVLayout

LeaseId = Annotated[str, Meta(pattern="^([0-9a-f]{32})?$")]
MAX_KEY = 1024
Key = Annotated[str, Meta(max_length=MAX_KEY)]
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
            return with_tuples(decode(_DECODER, data).to_manifest())
        except ProtocolError as error:
            raise ProtocolError(f"these bytes are not a manifest: {error.message}") from None


class StoredGroup(NamedTuple):
    """A ManifestGroup inside the connector."""

    name: str
    layout: KVLayout
    blocks: BlockArray | BlockIds


def with_tuples(manifest: Manifest) -> Manifest:
    """The same manifest, as a user gets it."""
    if manifest.groups:
        groups = (ManifestGroup(name, layout, as_tuple(blocks)) for name, layout, blocks in manifest.groups)
        return msgspec.structs.replace(manifest, groups=tuple(groups))
    return msgspec.structs.replace(manifest, blocks=as_tuple(manifest.blocks))


def groups_of(manifest: Manifest) -> Sequence[StoredGroup | ManifestGroup]:
    """Its groups, of which a lone pool is the one named "". A manifest that has only a key has none."""
    if manifest.layout and not manifest.groups:
        return [StoredGroup("", manifest.layout, manifest.blocks)]
    return manifest.groups


def fields_for(groups: Sequence[StoredGroup]) -> dict[str, Any]:
    """The fields of the Manifest that has these groups."""
    if len(groups) == 1 and not groups[0].name:
        return {"layout": groups[0].layout, "blocks": groups[0].blocks, "groups": ()}
    return {"layout": None, "blocks": (), "groups": tuple(groups)}


class GroupMessage(Struct, frozen=True, dict=True):
    """A ManifestGroup on the wire. One whose block list is malformed fails to decode."""

    name: GroupName
    layout: LayoutMessage
    blocks: Raw  # BlockIds, for `unpack`

    def __post_init__(self) -> None:
        _ = self.group

    @cached_property
    def group(self) -> StoredGroup:
        return StoredGroup(self.name, self.layout.to_layout(), BlockArray(unpack(self.blocks)))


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
    def of(cls, manifest: Manifest, version: int = 1) -> "ManifestMessage":
        """The message for a peer of this protocol. From 2 on it uses `groups`, which decodes to arrays."""
        fields = msgspec.structs.asdict(manifest)
        feature = _newer_feature(manifest)
        if (feature or version > 1) and (groups := groups_of(manifest)):
            messages = (
                GroupMessage(name, LayoutMessage.of(each), _packed(blocks)) for name, each, blocks in groups
            )
            fields |= {"layout": None, "blocks": (), "groups": tuple(messages)}
            if version == 1:
                refused = dataclasses.replace(groups[0].layout, page_format=feature + NEEDS_PROTOCOL_2)
                fields["layout"] = LayoutMessage.of(refused)
        else:
            if isinstance(manifest.layout, KVLayout):  # another, being hand-made, is the reader's to check
                fields["layout"] = LayoutMessage.of(manifest.layout)
            fields["blocks"] = as_tuple(manifest.blocks)
        return cls(**fields)

    def to_manifest(self) -> Manifest:
        fields = msgspec.structs.asdict(self)
        fields["layout"] = _layout_in(self.layout)
        if self.groups:
            fields |= fields_for([each.group for each in self.groups])
        return Manifest(**fields)


class _SerializedManifest(ManifestMessage, frozen=True, kw_only=True):
    """What `to_bytes` wrote. Its layout is left encoded, to be looked up in a cache."""

    layout: Raw = None  # type: ignore[assignment]


def _layout_in(layout: LayoutMessage | Raw | None) -> KVLayout | None:
    if isinstance(layout, Raw):
        return _decode_layout(layout) if len(layout) > CACHED_FORMAT else _cached_layout(bytes(layout))
    return layout.to_layout() if layout else None


def _decode_layout(data: bytes | Raw) -> KVLayout | None:
    try:
        return _layout_in(decode(_LAYOUT_DECODER, data))
    except ProtocolError as error:
        raise ProtocolError(f"in its layout, {error.message}") from None


def _packed(blocks: BlockArray | BlockIds) -> Raw:
    return pack(blocks.array) if isinstance(blocks, BlockArray) else Raw(encode(blocks))


def _newer_feature(manifest: Manifest) -> str:
    if manifest.groups:
        return "groups"
    return "a growing lease" if manifest.growing else "an attachment" if manifest.attached else ""


_DECODER = msgspec.msgpack.Decoder(_SerializedManifest)
_LAYOUT_DECODER = msgspec.msgpack.Decoder(LayoutMessage | None)
_cached_layout = functools.lru_cache(maxsize=CACHED_LAYOUTS)(_decode_layout)
