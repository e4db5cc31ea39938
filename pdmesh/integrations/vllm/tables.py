"""Which blocks of a request's block tables hold its state. vLLM keeps one table for each of its groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

NULL_BLOCK = 0  # vLLM's placeholder for a block that a request does not have. All requests share it

Kind = Literal["full", "window", "chunk", "state", "ring"]
Tables = Sequence[Sequence[int]]

MANAGERS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunk",
    "MambaManager": "state",
    "CircularBufferManager": "ring",
}


class TableSlice(NamedTuple):
    """The blocks of one table that move. A load's first one is the offer's block number `skip`."""

    blocks: list[int]
    skip: int = 0


@dataclass(frozen=True)
class TableRule:
    """Where one of vLLM's groups keeps what the next token needs. `span` is a window's reach, or a chunk."""

    kind: Kind
    block_size: int
    span: int = 0

    @classmethod
    def of(cls, group: Any) -> Self:
        kind = MANAGERS[group.manager_cls.__name__]
        if kind == "chunk":
            return cls(kind, group.block_size, group.manager_config.params.attention_chunk_size)
        return cls(kind, group.block_size, group.sliding_window_reach)

    def __str__(self) -> str:
        """What two servers must agree on. A state is one block, however many tokens it stands for."""
        if self.kind == "state":
            return self.kind
        return f"{self.kind}{f'={self.span}' if self.span else ''} block={self.block_size}"

    def positions(self, tokens: int) -> range:
        """The table's positions that are in use after `tokens` tokens.

        They are whole blocks: vLLM does not zero a block that is being loaded, and caches it as a whole.
        """
        stop = -(-tokens // self.block_size)
        match self.kind:
            case "full":
                return range(stop)
            case "window":
                return range(max(0, tokens - self.span) // self.block_size, stop)
            case "chunk":
                return range((tokens - tokens % self.span) // self.block_size, stop)
            case "state":
                return range(stop - 1, stop)  # later ones are scratch for speculation
            case "ring":
                return range(1)

    def offered(self, table: Sequence[int], tokens: int) -> TableSlice | None:
        """Prefill's blocks, or None if vLLM has freed one of them."""
        used = self.positions(tokens)
        return _slice(table, used, used.start)

    def missing(self, table: Sequence[int], tokens: int) -> TableSlice | None:
        """Decode's blocks, from a table in which cached ones are null. None if an offer cannot fill them."""
        used = self.positions(tokens)
        first = next((at for at, block in enumerate(table[: used.stop]) if block != NULL_BLOCK), used.stop)
        if first < used.start or (first > used.start and self.kind in ("state", "ring")):
            return None
        return _slice(table, used, first)


def _slice(table: Sequence[int], used: range, first: int) -> TableSlice | None:
    blocks = list(table[first : used.stop])
    return None if len(table) < used.stop or NULL_BLOCK in blocks else TableSlice(blocks, first - used.start)


def can_rewind(rules: Sequence[TableRule]) -> bool:
    """Whether the cache after some tokens also holds the cache after fewer, as full attention's does."""
    return all(rule.kind == "full" for rule in rules)


def offered_slices(rules: Sequence[TableRule], tables: Tables, tokens: int) -> list[TableSlice] | None:
    return _all_or_none([rule.offered(table, tokens) for rule, table in zip(rules, tables, strict=True)])


def final_slices(
    rules: Sequence[TableRule], tables: Tables, tokens: int, computed: int
) -> list[TableSlice] | None:
    """The offer of a request that has ended after `computed` tokens, if its cache still holds `tokens`."""
    usable = computed >= tokens if can_rewind(rules) else computed == tokens
    return offered_slices(rules, tables, tokens) if usable else None


def missing_slices(rules: Sequence[TableRule], tables: Tables, tokens: int) -> list[TableSlice] | None:
    return _all_or_none([rule.missing(table, tokens) for rule, table in zip(rules, tables, strict=True)])


def _all_or_none(slices: list[TableSlice | None]) -> list[TableSlice] | None:
    found = [each for each in slices if each is not None]
    return found if len(found) == len(slices) else None
