"""What a node's cache gains and loses."""

from dataclasses import dataclass

POOL = "device"  # the medium of the KV pool itself, even on a CPU; a tier's medium is its name


@dataclass(frozen=True, slots=True)
class Stored:
    """In the pool, a run of blocks: `parent` is the block before it, or None at the start of a prompt.

    A tier knows only hashes, so its events have no parent and no tokens. A plan's have no tokens.
    """

    hashes: list[bytes]
    parent: bytes | None
    token_ids: list[int]
    medium: str


@dataclass(frozen=True, slots=True)
class Removed:
    hashes: list[bytes]
    medium: str


Event = Stored | Removed
