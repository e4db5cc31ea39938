"""The shape of a KV cache, which two peers must agree on before any byte moves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from pdmesh.errors import ConfigError, Mismatch

ITEM_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
}
PLAIN = "kv"
OPAQUE = "opaque"

Sharing = Literal["heads", "replicated", "opaque"]
# The fields that protocol 2 brought.
NEWER_FIELDS = ("first_layer", "total_layers", "sharing", "v_head_dim")


@dataclass(frozen=True, init=False, repr=False, slots=True)
class KVLayout:
    """A block holds `block_size` tokens in every layer; a page is one block of one layer, on one rank.

    `kv_heads` is the model's total, of which rank `tp_rank` of `tp_size` holds its share. With
    `sharing="replicated"` every rank holds them all. With "opaque" every rank has `kv_heads` of its own,
    which only the same rank of a peer can use. A pipeline stage holds `layers` of the `total_layers`,
    from `first_layer` on.

    In the plain format a head's part of a page is K as [token, head_dim], then V as [token, v_head_dim].
    For anything else (MLA, an attention backend's packing) give `page_bytes`, and a `page_format` that only
    like pages share.
    """

    layers: int
    kv_heads: int
    head_dim: int
    block_size: int = 16
    dtype: str = "bfloat16"
    tp_size: int = 1
    tp_rank: int = 0
    page_bytes: int = 0
    page_format: str = ""
    first_layer: int = 0
    sharing: Sharing = "heads"
    # dataclasses.replace copies every field. These two are None while they equal `layers` and `head_dim`,
    # so that they follow those through a replace.
    _total_layers: int | None = None
    _v_head_dim: int | None = None
    # And only this tells a derived `page_bytes` from one that was given.
    _derived_bytes: int = field(default=0, compare=False)

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        dtype: str = "bfloat16",
        tp_size: int = 1,
        tp_rank: int = 0,
        page_bytes: int = 0,
        page_format: str = "",
        first_layer: int = 0,
        total_layers: int | None = None,
        sharing: Sharing = "heads",
        v_head_dim: int | None = None,
        _total_layers: int | None = None,
        _v_head_dim: int | None = None,
        _derived_bytes: int = 0,
    ) -> None:
        total_layers = _total_layers if total_layers is None else total_layers
        v_head_dim = _v_head_dim if v_head_dim is None else v_head_dim
        self._set(layers=layers, kv_heads=kv_heads, head_dim=head_dim, block_size=block_size)
        self._set(dtype=dtype, tp_size=tp_size, tp_rank=tp_rank)
        self._set(first_layer=first_layer, sharing=sharing)
        self._set(_total_layers=None if total_layers == layers else total_layers)
        self._set(_v_head_dim=None if v_head_dim == head_dim else v_head_dim)
        self._set(page_bytes=page_bytes, page_format=page_format, _derived_bytes=_derived_bytes)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check and complete the fields. msgspec calls only this, where a user's message holds a layout."""
        self._set(dtype=str(self.dtype).removeprefix("torch."))
        self._check_shape()
        self._set_page(self.page_bytes, self.page_format, self._derived_bytes)

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _check_shape(self) -> None:
        if self.dtype not in ITEM_BYTES:
            raise ConfigError(f"dtype {self.dtype!r} is not one of {', '.join(ITEM_BYTES)}")
        for name in ("layers", "kv_heads", "head_dim", "block_size", "tp_size", "total_layers", "v_head_dim"):
            value = getattr(self, name)
            if not isinstance(value, int) or not 0 < value < 2**31:
                raise ConfigError(f"{name} must be a positive integer below 2**31, not {value!r}")
        if not isinstance(self.first_layer, int) or self.first_layer < 0:
            raise ConfigError(f"first_layer must be an integer of at least 0, not {self.first_layer!r}")
        if self.stage.stop > self.total_layers:
            raise ConfigError(
                f"{self.layers} layers from first_layer {self.first_layer} do not fit in "
                f"total_layers {self.total_layers}"
            )
        if self.tp_rank not in range(self.tp_size):
            raise ConfigError(f"tp_rank {self.tp_rank} is not a rank of tp_size {self.tp_size}")
        if self.sharing not in get_args(Sharing):
            raise ConfigError(f"sharing {self.sharing!r} is not one of {', '.join(get_args(Sharing))}")
        if self.sharing == "heads" and self.kv_heads % self.tp_size and self.tp_size % self.kv_heads:
            raise ConfigError(f"{self.kv_heads} KV heads cannot be shared among {self.tp_size} ranks")

    def _set_page(self, page_bytes: int, page_format: str, derived_bytes: int) -> None:
        heads, item = len(self.heads), ITEM_BYTES[self.dtype]
        plain_bytes = heads * self.block_size * (self.head_dim + self.v_head_dim) * item
        if not isinstance(page_bytes, int) or not isinstance(page_format, str):
            raise ConfigError("page_bytes must be an integer, and page_format a string")
        if page_format == PLAIN and page_bytes not in (0, plain_bytes, derived_bytes):
            raise ConfigError(
                f"a plain page has {plain_bytes} bytes, not {page_bytes}: give another page_format too"
            )
        page_format = page_format or (PLAIN if page_bytes in (0, plain_bytes) else OPAQUE)
        if page_format == PLAIN or not page_bytes:
            page_bytes = plain_bytes
        if page_bytes < 0 or page_bytes % (heads * item):
            raise ConfigError(f"page_bytes {page_bytes} is not {heads} whole heads of {self.dtype}")
        self._set(page_bytes=page_bytes, page_format=page_format)
        self._set(_derived_bytes=plain_bytes if page_format == PLAIN else 0)

    @property
    def total_layers(self) -> int:
        """The layers of all pipeline stages together."""
        return self.layers if self._total_layers is None else self._total_layers

    @property
    def v_head_dim(self) -> int:
        return self.head_dim if self._v_head_dim is None else self._v_head_dim

    @property
    def stage(self) -> range:
        """Those of the `total_layers` that this pipeline stage holds."""
        return range(self.first_layer, self.first_layer + self.layers)

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank holds. With more ranks than heads, neighbours share one."""
        if self.sharing == "heads":
            first = self.tp_rank * self.kv_heads // self.tp_size
            return range(first, first + max(1, self.kv_heads // self.tp_size))
        first = self.tp_rank * self.kv_heads if self.sharing == "opaque" else 0
        return range(first, first + self.kv_heads)

    @property
    def block_bytes(self) -> int:
        """One block, over all layers, on this rank."""
        return self.layers * self.page_bytes

    def __repr__(self) -> str:
        always = [name for name in self.__dataclass_fields__ if name[0] != "_" and name not in NEWER_FIELDS]
        shown = {name: getattr(self, name) for name in always} | newer_fields(self)
        return f"KVLayout({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def newer_fields(layout: KVLayout) -> dict[str, int | str]:
    """Those of NEWER_FIELDS that are not at their defaults."""
    defaults = (0, layout.layers, "heads", layout.head_dim)
    values = {name: getattr(layout, name) for name in NEWER_FIELDS}
    return {
        name: value for (name, value), usual in zip(values.items(), defaults, strict=True) if value != usual
    }


def protocol_version(layout: KVLayout) -> int:
    """The oldest version of the protocol that can express this layout."""
    return 2 if newer_fields(layout) else 1


def head_bytes(layout: KVLayout) -> int:
    """One head's part of a page."""
    return layout.page_bytes // len(layout.heads)


def check_compatible(ours: KVLayout, theirs: KVLayout, group: str = "") -> None:
    """Raise Mismatch unless the two describe one cache. They may be other ranks' or stages' shares of it."""
    if ours == theirs:
        return
    where = f"group {group!r}: " if group else ""
    whole = ours.layers == ours.total_layers and theirs.layers == theirs.total_layers
    names = ["dtype", "layers" if whole else "total_layers", "sharing", "kv_heads", "head_dim", "v_head_dim"]
    names += ["block_size", "page_format"]
    if ours.sharing == "opaque":
        names.append("tp_size")
    for name in names:
        check_equal(where + name, getattr(ours, name), getattr(theirs, name))
    check_equal(where + "page_bytes per head", head_bytes(ours), head_bytes(theirs))


def check_groups(ours: Mapping[str, KVLayout], theirs: Mapping[str, KVLayout]) -> None:
    """Raise Mismatch unless the groups that both have are compatible. A lone pool is the group ""."""
    if ("" in ours) != ("" in theirs):
        here, there = ("a lone pool" if "" in names else list(names) for names in (ours, theirs))
        raise Mismatch(f"groups differ: {here} here, {there} at the peer")
    for name, layout in ours.items():
        if name in theirs:
            check_compatible(layout, theirs[name], name)


def check_equal(field: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise Mismatch(f"{field} differs: {ours!r} here, {theirs!r} at the peer")
