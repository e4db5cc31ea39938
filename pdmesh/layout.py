"""The shape of a KV cache, which two peers must agree on before any byte moves."""

from dataclasses import dataclass, field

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


@dataclass(frozen=True, kw_only=True, slots=True)
class KVLayout:
    """A block holds `block_size` tokens in every layer; a page is one block of one layer, on one rank.

    `kv_heads` is the model's total, of which rank `tp_rank` of `tp_size` holds its share. In the plain
    format a head's part of a page is [K or V, token, head_dim]. For anything else (MLA, an attention
    backend's packing) give `page_bytes`, and a `page_format` that only like pages share.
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
    # dataclasses.replace copies `page_bytes`, and only this tells a derived one from one that was given.
    _derived_bytes: int = field(default=0, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        if self.dtype not in ITEM_BYTES:
            raise ConfigError(f"dtype {self.dtype!r} is not one of {', '.join(ITEM_BYTES)}")
        for name in ("layers", "kv_heads", "head_dim", "block_size", "tp_size"):
            value = getattr(self, name)
            if not isinstance(value, int) or not 0 < value < 2**31:
                raise ConfigError(f"{name} must be a positive integer below 2**31, not {value!r}")
        if self.tp_rank not in range(self.tp_size):
            raise ConfigError(f"tp_rank {self.tp_rank} is not a rank of tp_size {self.tp_size}")
        if self.kv_heads % self.tp_size and self.tp_size % self.kv_heads:
            raise ConfigError(f"{self.kv_heads} KV heads cannot be shared among {self.tp_size} ranks")

        heads, item = len(self.heads), ITEM_BYTES[self.dtype]
        plain_bytes = heads * 2 * self.block_size * self.head_dim * item
        if not isinstance(self.page_bytes, int) or not isinstance(self.page_format, str):
            raise ConfigError("page_bytes must be an integer, and page_format a string")
        if self.page_format == PLAIN and self.page_bytes not in (0, plain_bytes, self._derived_bytes):
            raise ConfigError(
                f"a plain page has {plain_bytes} bytes, not {self.page_bytes}: give another page_format too"
            )
        if not self.page_format:
            plain = self.page_bytes in (0, plain_bytes)
            object.__setattr__(self, "page_format", PLAIN if plain else OPAQUE)
        if self.page_format == PLAIN or not self.page_bytes:
            object.__setattr__(self, "page_bytes", plain_bytes)
        object.__setattr__(self, "_derived_bytes", plain_bytes if self.page_format == PLAIN else 0)
        if self.page_bytes < 0 or self.page_bytes % (heads * item):
            raise ConfigError(f"page_bytes {self.page_bytes} is not {heads} whole heads of {self.dtype}")

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank holds. With more ranks than heads, neighbours share one."""
        first = self.tp_rank * self.kv_heads // self.tp_size
        return range(first, first + max(1, self.kv_heads // self.tp_size))

    @property
    def block_bytes(self) -> int:
        """One block, over all layers, on this rank."""
        return self.layers * self.page_bytes


def head_bytes(layout: KVLayout) -> int:
    """One head's part of a page."""
    return layout.page_bytes // len(layout.heads)


def check_compatible(ours: KVLayout, theirs: KVLayout) -> None:
    """Raise Mismatch unless the two describe one cache. They may be different ranks' shares of it."""
    if ours == theirs:
        return
    for name in ("dtype", "layers", "kv_heads", "head_dim", "block_size", "page_format"):
        check_equal(name, getattr(ours, name), getattr(theirs, name))
    check_equal("page_bytes per head", head_bytes(ours), head_bytes(theirs))


def check_equal(field: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise Mismatch(f"{field} differs: {ours!r} here, {theirs!r} at the peer")
