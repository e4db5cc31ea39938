"""Row numbers of the request table."""


class Rows:
    """A free list of rows. The last one freed is reused first, while it is still in the CPU's cache."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = dict.fromkeys(range(total - 1, -1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        return self._free.popitem()[0]

    def release(self, row: int) -> None:
        if row in self._free or not 0 <= row < self.total:
            raise ValueError(f"row {row} is not taken")
        self._free[row] = None
