"""The request table: for each running sequence, a row that lists its blocks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdmesh.data.device import pinned_zeros
from pdmesh.engine.scheduler.sequence import Sequence


class Upload:
    """Integers on their way to the device, through buffers that are reused.

    A copy is only queued: the stream orders it before the kernels that read it. The host side must not
    be written again before the step ends.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._host = pinned_zeros((size,), torch.int64, device)
        self._device = torch.zeros(size, dtype=torch.int64, device=device)
        self.host: NDArray[np.int64] = self._host.numpy()

    def send(self, count: int) -> Tensor:
        """The first `count` integers, in one copy, always to the same address."""
        return self._device[:count].copy_(self._host[:count], non_blocking=True)


class RequestTable:
    """The block tables of all running sequences, in host memory and mirrored on the device.

    One extra row lists only padding. Entries past a sequence's last block are left over from the row's
    earlier owners, and are never read.
    """

    def __init__(self, rows: int, width: int, padding_block: int, device: torch.device) -> None:
        self.padding_row = rows
        host = pinned_zeros((rows + 1, width), torch.int32, device)
        self.host: NDArray[np.int32] = host.fill_(padding_block).numpy()
        self.mirror = host.to(device, copy=True)
        self._upload = Upload(2 * (rows + width), device)

    def update(self, sequences: list[Sequence]) -> None:
        """Enter the blocks that these sequences have gained, and upload just those."""
        width = self.host.shape[1]
        entries: list[int] = []
        blocks: list[int] = []
        for sequence in sequences:
            if sequence.uploaded < len(sequence.blocks):
                row = sequence.row * width
                entries += range(row + sequence.uploaded, row + len(sequence.blocks))
                blocks += sequence.blocks[sequence.uploaded :]
        if not blocks:
            return
        count = len(blocks)
        if 2 * count > len(self._upload.host):
            self._upload = Upload(4 * count, self.mirror.device)
        pending = self._upload.host[: 2 * count].reshape(2, count)
        pending[0], pending[1] = entries, blocks
        self.host.put(pending[0], pending[1])
        sent = self._upload.send(2 * count)
        self.mirror.view(-1).index_copy_(0, sent[:count], sent[count:].int())
        for sequence in sequences:
            sequence.uploaded = len(sequence.blocks)
