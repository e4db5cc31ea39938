"""One group's block numbers in a lease, as its owner or a reader knows them so far."""

from collections.abc import Sequence

import numpy as np

from pdmesh.data.plan import Blocks


class BlockList:
    """A list that only grows. `blocks` is replaced and never changed, so other threads may read it."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = self._buffer = blocks

    def extend(self, more: Blocks | Sequence[int]) -> None:
        if not len(more):
            return
        used, total = len(self.blocks), len(self.blocks) + len(more)
        if total > len(self._buffer):
            self._buffer = np.resize(self.blocks, 2 * total)
        self._buffer[used:total] = more
        self.blocks = self._buffer[:total]
