"""The order in which cached blocks are evicted."""

from array import array
from collections.abc import Sequence


class Lru:
    """A queue of block numbers, any of which can leave at once.

    It is a ring linked through two arrays, so a prompt's links are neighbours in memory. An OrderedDict
    scatters them, and at a million blocks its time goes on the processor's cache misses.
    """

    def __init__(self) -> None:
        self.count = 0
        self._end = -1  # the sentinel between youngest and oldest; its links stay last in the arrays
        self._older = array("i", [self._end])
        self._younger = array("i", [self._end])

    def grow(self, count: int) -> None:
        """Make room for so many more block numbers."""
        links = array("i", [0]) * count
        self._older[-1:-1] = links  # inserted before the sentinel's
        self._younger[-1:-1] = links

    def add(self, blocks: Sequence[int]) -> None:
        older, younger = self._older, self._younger
        last = older[self._end]
        for block in blocks:
            older[block] = last
            younger[last] = block
            last = block
        older[self._end] = last
        younger[last] = self._end
        self.count += len(blocks)

    def remove(self, blocks: Sequence[int]) -> None:
        older, younger = self._older, self._younger
        for block in blocks:
            before, after = older[block], younger[block]
            younger[before] = after
            older[after] = before
        self.count -= len(blocks)

    def pop_oldest(self, count: int) -> list[int]:
        younger = self._younger
        block = self._end
        blocks = []
        for _ in range(count):
            block = younger[block]
            blocks.append(block)
        after = younger[block]
        younger[self._end] = after
        self._older[after] = self._end
        self.count -= count
        return blocks
