"""The owner's staging: offered blocks are copied to host blocks, which is what peers read."""

from collections.abc import Callable

from pdmesh.data.memory import Memory, allocate_host, page_shape
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.windows import WindowCopy, WindowTable
from pdmesh.data.transport import SLICE_BYTES
from pdmesh.errors import LeaseLost
from pdmesh.layout import KVLayout


class SendStaging:
    """A host pool with the real pool's layout: a thin shell that makes the copies that its table asks for."""

    def __init__(self, pool: Memory, layout: KVLayout, nbytes: int, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        # Twice the pool is enough for the shared part alone to hold all of it.
        capacity = min(2 * pool.blocks, max(1, nbytes // layout.block_bytes))
        memory = allocate_host(capacity * layout.block_bytes, pool.device)
        self._pages = memory.view(layout.layers, capacity, *page_shape(layout))
        self._slice_pages = SLICE_BYTES // layout.page_bytes
        self._table = WindowTable(capacity)
        self.memory = Memory([[layer] for layer in self._pages])

    def apply(self, event: Callable[[WindowTable], None]) -> None:
        """Tell the table of an event, and make the copies that follow. Call it on the copy engine's thread.

        They go a slice at a time, so that a reader fetches one while the next is copied.
        """
        event(self._table)
        while copy := self._table.next_copy(self._slice_pages):
            try:
                self._copy(copy)
            except RuntimeError as error:
                copy.window.lease.on_error(LeaseLost(f"the copy to the staging pool failed: {error}"))
            else:
                self._table.filled(copy)

    def _copy(self, copy: WindowCopy) -> None:
        window, layers, positions = copy
        heads = range(self._pages.shape[2])
        while positions:  # twice, if they wrap around the ring
            slots = window.ring[positions.start % len(window.ring) :][: len(positions)]
            blocks = window.lease.blocks[positions.start : positions.start + len(slots)]
            out = self._pages[layers.start : layers.stop, slots.start : slots.stop]
            self._pool.gather(layers, blocks, heads, out)
            positions = positions[len(slots) :]
        self._copier.synchronize()
