"""The owner's staging: offered blocks are copied to host blocks, which is what peers read."""

from collections.abc import Callable, Sequence

import torch

from pdmesh.data.device import synchronize
from pdmesh.data.memory import Memory, allocate_host, page_shape, split_halves
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.windows import WindowCopy, WindowTable
from pdmesh.errors import LeaseLost
from pdmesh.layout import KVLayout

COPY_BYTES = 32 << 20  # the most in one copy, each of which waits a few times for the GIL


def staging_blocks(layouts: Sequence[KVLayout], pool_blocks: Sequence[int], nbytes: int) -> list[int]:
    """How many blocks of each group fit in `nbytes`: equal shares, and what one cannot use goes to the rest.

    The shares are fixed, so no group's stalled readers can starve another. Each is at least one block.
    """
    # Twice a pool is enough for the shared part of its staging alone to hold all of it.
    blocks = [2 * count for count in pool_blocks]
    neediest_last = sorted(range(len(blocks)), key=lambda group: blocks[group] * layouts[group].block_bytes)
    for served, group in enumerate(neediest_last):
        share = nbytes // (len(blocks) - served)
        blocks[group] = min(blocks[group], max(1, share // layouts[group].block_bytes))
        nbytes -= blocks[group] * layouts[group].block_bytes
    return blocks


class SendStaging:
    """A host pool with one group's layout: a thin shell that makes the copies that its table asks for.

    It takes events from the start, but has no memory until `allocate`.
    """

    def __init__(self, pool: Memory, layout: KVLayout, capacity: int, copier: Copier) -> None:
        self._pool = pool
        self._layout = layout
        self._capacity = capacity
        self._copier = copier
        self._pages: torch.Tensor | None = None
        self._copy_pages = COPY_BYTES // layout.page_bytes
        self._table = WindowTable(capacity)

    def allocate(self) -> Memory:
        """Return the memory that peers read. The first call allocates it, which blocks."""
        layout = self._layout
        if self._pages is None:
            memory = allocate_host(self._capacity * layout.block_bytes, self._pool.device)
            self._pages = memory.view(layout.layers, self._capacity, *page_shape(layout))
        _, _, rows, row_bytes = self._pool.geometry.shape
        uneven = self._pool.geometry.v
        return Memory([split_halves(layer, rows, row_bytes) if uneven else [layer] for layer in self._pages])

    def apply(self, event: Callable[[WindowTable], None]) -> None:
        """Tell the table of an event, and make the copies that follow. Call it on the copy engine's thread.

        Each is announced as it ends, so that a reader fetches one while the next is made.
        """
        event(self._table)
        while copy := self._table.next_copy(self._copy_pages):
            try:
                self._copy(copy)
            except RuntimeError as error:
                copy.window.lease.on_error(LeaseLost(f"the copy to the staging pool failed: {error}"))
            else:
                self._table.filled(copy)

    def _copy(self, copy: WindowCopy) -> None:
        if self._pages is None:
            raise RuntimeError("a reader follows it, though none has made a staged link")
        window, layers, positions = copy
        heads = window.lease.heads or range(self._pages.shape[2])
        room = self._pages[layers.start : layers.stop, window.ring.start : window.ring.stop].flatten(1, 2)
        ring = torch.unflatten(room[:, : len(window.ring) * len(heads)], 1, (-1, len(heads)))
        while positions:  # twice, if they wrap around the ring
            out = ring[:, positions.start % len(window.ring) :][:, : len(positions)]
            blocks = window.lease.blocks[positions.start : positions.start + out.shape[1]]
            self._pool.gather(layers, blocks, heads, out)
            positions = positions[len(blocks) :]
        synchronize(self._copier.device)
