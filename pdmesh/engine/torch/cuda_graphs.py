"""Decode steps as CUDA graphs: one launch in place of thousands."""

from collections.abc import Callable, Iterator

from torch import Tensor

from pdmesh.data.device import GraphPool
from pdmesh.engine.torch.inputs import TILE, InputBuilder, Inputs, bucket

COMMON_CONTEXTS = 256, 4096  # the least and most tokens of a batch's mean context


class DecodeGraphs:
    """A CUDA graph for each padded batch size and tile count, captured beforehand or when first needed.

    A graph reads the input buffer, the table's mirror and the pool, none of which ever moves. Graphs run
    one at a time and copy out their only result, so they all share one pool of scratch memory.
    """

    def __init__(self, forward: Callable[[Inputs], Tensor], logits: Tensor) -> None:
        """`logits` has a row for each sequence of the largest bucket."""
        self._forward = forward
        self._logits = logits
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        self._pool = GraphPool(logits.device)

    def capture(self, inputs: Inputs) -> Callable[[], None]:
        """The replay for these inputs' buckets. A capture runs the step, which writes what a replay does."""
        buckets = len(inputs.rows), len(inputs.tile_owners)
        if buckets not in self._replays:
            logits = self._logits[: len(inputs.rows)]
            self._replays[buckets] = self._pool.capture(lambda: logits.copy_(self._forward(inputs)))
        return self._replays[buckets]

    def run(self, inputs: Inputs) -> Tensor:
        replay = self.capture(inputs)
        replay()
        return self._logits[: len(inputs.rows)]


def common_buckets(builder: InputBuilder, group_tiles: int) -> list[tuple[int, int]]:
    """The (batch, tiles) to capture at start-up, largest first.

    A graph can reuse the scratch memory of a larger one, but not that of a smaller. So the first needs as
    much as any can: it has the largest batch, and two full groups of tiles.
    """
    least, most = (tokens // TILE for tokens in COMMON_CONTEXTS)
    wanted = {(builder.max_batch, bucket(max(builder.max_batch, 2 * group_tiles)))}
    for batch in _buckets(1, builder.max_batch):
        wanted |= {(batch, tiles) for tiles in _buckets(batch * least, batch * most)}
    return sorted({(batch, min(tiles, builder.max_tiles(batch))) for batch, tiles in wanted}, reverse=True)


def _buckets(least: int, most: int) -> Iterator[int]:
    size = bucket(least)
    while size <= most:
        yield size
        size = bucket(size + 1)
