"""Block numbers and their reference counts. It touches no memory and does no I/O."""

from collections.abc import Sequence


class BlockAllocator:
    """A block is free or held, by one holder or several. free + cached + held = total, always."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.held = 0
        self.cached = 0  # no block keeps its meaning once its last holder lets go
        # A stack: the last blocks freed are reused first and in their old order, so that little
        # memory is touched and neighbours stay neighbours, which a transfer merges into one range.
        self._free = list(range(total - 1, -1, -1))
        self._holders = [0] * total

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """How many blocks `allocate` could give."""
        return self.total - self.held

    def allocate(self, count: int) -> list[int]:
        """Blocks for one holder. They may contain any bytes."""
        if count > self.available:
            raise ValueError(f"{count} blocks were asked for, and {self.available} are available")
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        self.held += count
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Add a holder to each block. Nobody may write to a shared block."""
        for block in blocks:
            self._check_held(block)
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Take one holder from each block, tail first."""
        for block in reversed(blocks):
            self._check_held(block)
            self._holders[block] -= 1
            if not self._holders[block]:
                self.held -= 1
                self._free.append(block)

    def _check_held(self, block: int) -> None:
        if not self._holders[block]:
            raise ValueError(f"block {block} is not held")
