"""One group's part of an offer."""

from pdmesh.connector.block_list import BlockList
from pdmesh.connector.owner.gathered_load import GatheredLoad
from pdmesh.connector.protocol import ring_blocks
from pdmesh.data.plan import Blocks
from pdmesh.data.staging.send import SendStaging
from pdmesh.data.staging.windows import LoadKey, StagedLease, WindowTable
from pdmesh.errors import ProtocolError
from pdmesh.layout import KVLayout


class OfferedGroup:
    """A group's blocks in one lease, and how much of them is written and staged.

    Its Offer makes the changes one at a time. Other threads read it, so its lists are only ever replaced.
    """

    def __init__(self, layout: KVLayout, staged: StagedLease, staging: SendStaging | None) -> None:
        self.layout = layout
        self.staged = staged
        self.staging = staging
        self.ready = staged.written  # for each layer, how many leading blocks are written
        self.gathered: dict[LoadKey, GatheredLoad] = {}
        self._named = BlockList(staged.blocks)

    @property
    def blocks(self) -> Blocks:
        return self.staged.blocks

    @property
    def complete(self) -> bool:
        return self.ready[-1] == len(self.blocks)

    def extend(self, more: Blocks) -> None:
        self._named.extend(more)
        self.staged.blocks = self._named.blocks

    def mark(self, layers: int, blocks: int) -> None:
        self.ready = [n if n > blocks else blocks for n in self.ready[:layers]] + self.ready[layers:]

    def stage(self) -> None:
        """Copy what has been marked, if there is staging and room. Call it on the copy engine's thread."""
        if self.staging:
            self.staging.apply(lambda table: table.mark(self.staged, self.ready))

    def leave(self, table: WindowTable) -> None:
        table.remove(self.staged)

    def leased(self, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The blocks that a transport may serve for this read, which must ask only for what is ready."""
        window = self.staged.window_at(positions.start) if staged else None
        ready = window.copied if window else [] if staged else self.ready
        if layers.stop > len(ready) or positions.stop > ready[layers.stop - 1]:
            raise ProtocolError("those pages are not ready, or not in the lease")
        return (
            ring_blocks(window.ring, positions) if window else self.blocks[positions.start : positions.stop]
        )
