"""Decode steps as CUDA graphs: one launch in place of thousands."""

from collections.abc import Callable

from torch import Tensor

from pdmesh.data.device import GraphPool
from pdmesh.engine.torch.inputs import Inputs


class DecodeGraphs:
    """A CUDA graph for each padded batch size and tile count, captured when it is first needed.

    A graph reads the input buffer, the table's mirror and the pool, none of which ever moves. Graphs run
    one at a time and copy out their only result, so they all share one pool of scratch memory.
    """

    def __init__(self, forward: Callable[[Inputs], Tensor], logits: Tensor) -> None:
        """`logits` has a row for each sequence of the largest bucket."""
        self._forward = forward
        self._logits = logits
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        self._pool = GraphPool(logits.device)

    def run(self, inputs: Inputs) -> Tensor:
        logits = self._logits[: len(inputs.rows)]
        buckets = len(inputs.rows), len(inputs.tile_owners)
        if buckets not in self._replays:
            # Its trial run writes the same KV to the same slots as the replay will.
            self._replays[buckets] = self._pool.capture(lambda: logits.copy_(self._forward(inputs)))
        self._replays[buckets]()
        return logits
