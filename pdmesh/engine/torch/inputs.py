"""A step's inputs, built and padded on the host and sent to the device in one copy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdmesh.engine.scheduler.sequence import Sequence, Step
from pdmesh.engine.torch.request_table import RequestTable, Upload
from pdmesh.layout import KVLayout

# Decode attention cuts every context into tiles of this many tokens, and works on all tiles at once. Its
# cost then follows the sum of the contexts, and not the batch times the longest.
TILE = 64


@dataclass(frozen=True, slots=True)
class PromptChunk:
    """`count` tokens of a prompt, from position `start`. They lie at `offset` among the step's tokens."""

    offset: int
    count: int
    start: int
    row: int


class Inputs(NamedTuple):
    """The tensors of one forward pass. Decodes come first, then prompt chunks.

    Without chunks, shapes and addresses depend only on the buckets.
    """

    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor  # for each token: block * block_size + its place in the block
    logits_indices: Tensor  # for each sequence: its last token in the step
    rows: Tensor  # for each decode: its row of the request table
    tile_owners: Tensor  # for each tile: its decode, in ascending order
    tile_starts: Tensor  # for each tile: its first position
    chunks: list[PromptChunk]


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return -(-count // step) * step


class InputBuilder:
    """The maker of each step's `Inputs`. It owns the request table, and one buffer that it reuses."""

    def __init__(
        self, layout: KVLayout, blocks: int, rows: int, max_length: int, budget: int, device: torch.device
    ) -> None:
        """`blocks` may be given to sequences; the one after them is for padding."""
        self._block_size = layout.block_size
        length = min(max_length, blocks * layout.block_size)
        self.table = RequestTable(rows, -(-length // layout.block_size), blocks, device)
        self.max_batch = bucket(rows)
        self._tiles_each = -(-length // TILE)
        tokens = max(self.max_batch, min(budget, rows * length))
        self._upload = Upload(3 * tokens + 2 * self.max_batch + 2 * self.max_tiles(self.max_batch), device)

    def max_tiles(self, batch: int) -> int:
        """The largest bucket of tiles that so many decodes can need."""
        return bucket(batch * self._tiles_each)

    def build(self, step: Step, pad: bool = True) -> Inputs:
        """A step of decodes alone is padded to buckets. Padding is token 0 at position 0 of its own row."""
        self.table.update(step.sequences)
        decodes = step.sequences[: step.decodes]
        pad = pad and len(decodes) == len(step.sequences)
        batch = bucket(len(decodes)) if pad else len(decodes)
        entries = [(each.tokens[each.computed], each.computed, each.row) for each in decodes]
        columns = self._columns(entries, batch)
        used = int((columns[1] // TILE + 1).sum())
        prompts = zip(step.sequences[len(decodes) :], step.counts[len(decodes) :], strict=True)
        return self._send(columns, bucket(used) if pad else used, list(prompts))

    def padding(self, batch: int, tiles: int) -> Inputs:
        """A decode step of these buckets that is all padding, and so writes to no sequence's blocks."""
        return self._send(self._columns([], batch), tiles, [])

    def _columns(self, decodes: list[tuple[int, int, int]], batch: int) -> NDArray[np.int64]:
        """[token, position or row, decode], padded to `batch`."""
        entries = decodes + [(0, 0, self.table.padding_row)] * (batch - len(decodes))
        return np.array(entries, np.int64).reshape(batch, 3).T

    def _send(self, columns: NDArray[np.int64], tiles: int, prompts: list[tuple[Sequence, int]]) -> Inputs:
        batch = columns.shape[1]
        spans = columns[1] // TILE + 1  # each decode's tiles
        if spare := tiles - int(spans.sum()):
            # Padding tiles lie past a context's end. All take their share, as each one's are summed in turn.
            spans += spare // batch
            spans[: spare % batch] += 1
        counts = [count for _, count in prompts]
        length = batch + sum(counts)
        # One size for each tensor of `Inputs`, in its order.
        sizes = [length, length, length, batch + len(counts), batch, tiles, tiles]
        ends = np.cumsum(sizes).tolist()
        parts = [self._upload.host[end - size : end] for size, end in zip(sizes, ends, strict=True)]
        tokens, positions, slot_mapping, logits_indices, rows, owners, starts = parts

        tokens[:batch], positions[:batch], rows[:] = columns
        slot_mapping[:batch] = rows  # each token's row, until it is looked up below
        logits_indices[:batch] = np.arange(batch)
        owners[:] = np.repeat(logits_indices[:batch], spans)
        starts[:] = (np.arange(tiles) - np.repeat(spans.cumsum() - spans, spans)) * TILE

        chunks: list[PromptChunk] = []
        offset = batch
        for sequence, count in prompts:
            start = sequence.computed
            here = slice(offset, offset + count)
            tokens[here] = np.frombuffer(sequence.tokens[start : start + count], np.int64)
            positions[here] = np.arange(start, start + count)
            slot_mapping[here] = sequence.row
            logits_indices[batch + len(chunks)] = offset + count - 1
            chunks.append(PromptChunk(offset, count, start, sequence.row))
            offset += count

        size = self._block_size
        blocks = self.table.host[slot_mapping, positions // size].astype(np.int64)
        slot_mapping[:] = blocks * size + positions % size
        return Inputs._make([*self._upload.send(ends[-1]).split_with_sizes(sizes), chunks])
