"""Decode steps as CUDA graphs: one launch in place of thousands."""

from collections.abc import Callable

import torch
from torch import Tensor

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
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._scratch = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(logits.device)  # type: ignore[no-untyped-call]

    def run(self, inputs: Inputs) -> Tensor:
        logits = self._logits[: len(inputs.rows)]
        buckets = len(inputs.rows), len(inputs.tile_owners)
        if buckets not in self._graphs:
            self._graphs[buckets] = self._capture(inputs, logits)
        self._graphs[buckets].replay()
        return logits

    def _capture(self, inputs: Inputs, logits: Tensor) -> torch.cuda.CUDAGraph:
        self._stream.wait_stream(torch.cuda.current_stream())  # for the upload of the inputs
        with torch.cuda.stream(self._stream):
            # Libraries set themselves up on first use, which a capture forbids. This writes the same KV
            # to the same slots as the replay will.
            self._forward(inputs)
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Other threads go on using the device meanwhile, to move KV.
        with torch.cuda.graph(graph, self._scratch, self._stream, capture_error_mode="thread_local"):
            logits.copy_(self._forward(inputs))
        return graph
