"""Copies between the pool and the arena."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from pdmesh.cache.tiers.arena import Arena
from pdmesh.data.device import synchronize
from pdmesh.data.memory import allocate, page_shape
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.staging.copier import Copier
from pdmesh.errors import TransferError
from pdmesh.threads import shared_future

BUFFER_BYTES = 32 << 20
LAYER_GROUPS = 4


class CopyChannel:
    """The thread, stream and buffer for copies in one direction. Call `save` and `load` on its `copier`.

    A pool lies layer by layer and a slot holds one block, so pages change order in a buffer on the pool's
    device. What crosses the bus is then one dense piece of pinned memory for each block.
    """

    def __init__(self, pool: KVPool, arena: Arena) -> None:
        self.layers = pool.layout.layers
        self._memory = memory_of(pool)
        self._page = page_shape(pool.layout)
        self._page_bytes = pool.layout.page_bytes
        self._heads = range(self._page[0])
        self._slots = arena.tensor.view(arena.slots, self.layers, *self._page)
        size = min(BUFFER_BYTES, pool.blocks * arena.block_bytes)
        self._buffer = allocate(max(size, arena.block_bytes), pool.device)
        self.copier = Copier(pool.device)
        self.copier.submit(_limit_openmp_to_one_thread)

    @torch.inference_mode()
    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        layers = range(self.layers)
        try:
            for batch, batch_slots, buffer in self._batches(layers, blocks, slots):
                self._memory.gather(layers, batch, self._heads, buffer)
                targets = [self._slots[slot] for slot in batch_slots]
                torch._foreach_copy_(targets, buffer.unbind(1), non_blocking=True)
        finally:
            synchronize(self.copier.device)

    @torch.inference_mode()
    def load(self, layers: range, blocks: Sequence[int], slots: Sequence[int]) -> None:
        source = self._slots[:, layers.start : layers.stop]
        try:
            for batch, batch_slots, buffer in self._batches(layers, blocks, slots):
                sources = [source[slot] for slot in batch_slots]
                torch._foreach_copy_(buffer.unbind(1), sources, non_blocking=True)
                self._memory.scatter(layers, batch, self._heads, buffer)
        finally:
            synchronize(self.copier.device)

    def _batches(
        self, layers: range, blocks: Sequence[int], slots: Sequence[int]
    ) -> Iterator[tuple[Blocks, Sequence[int], torch.Tensor]]:
        bytes_per_block = len(layers) * self._page_bytes
        step = len(self._buffer) // bytes_per_block
        for start in range(0, len(blocks), step):
            batch = np.array(blocks[start : start + step], dtype=np.int64)
            buffer = self._buffer[: len(batch) * bytes_per_block].view(len(layers), len(batch), *self._page)
            yield batch, slots[start : start + step], buffer


class PoolLoad:
    """A copy into the pool, first layers first, so that a forward pass can start before it ends.

    `done` ends once the blocks are no longer written, with a TransferError if they are not whole.
    """

    def __init__(self, channel: CopyChannel, arena: Arena, slots: list[int], blocks: list[int]) -> None:
        self.done: Future[None] = shared_future()
        self._channel = channel
        self._arena = arena
        self._slots = slots
        self._blocks = blocks
        self._ready = 0  # layers
        self._failure: str | None = None
        self._progress = threading.Condition()
        arena.hold(slots)
        try:
            channel.copier.submit(self._copy)
        except RuntimeError as error:  # the tiers are closed
            self._end(error)

    def wait(self, layer: int) -> None:
        """Block until this layer, and all before it, are in the pool."""
        if layer < self._ready:
            return
        with self._progress:
            self._progress.wait_for(lambda: layer < self._ready or self._failure)
            if layer >= self._ready:
                raise TransferError(str(self._failure))

    def _copy(self) -> None:
        layers = range(self._channel.layers)
        step = -(-len(layers) // LAYER_GROUPS)  # rounded up
        try:
            for start in layers[::step]:
                group = layers[start : start + step]
                self._channel.load(group, self._blocks, self._slots)
                with self._progress:
                    self._ready = group.stop
                    self._progress.notify_all()
        except Exception as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        self._arena.release(self._slots)
        if error is None:
            self.done.set_result(None)
            return
        with self._progress:
            self._failure = f"cached blocks could not be copied to the pool: {error}"
            self._progress.notify_all()
        self.done.set_exception(TransferError(self._failure))


def _limit_openmp_to_one_thread() -> None:
    """Keep torch from starting a second OpenMP team for this thread, which would fight the model's.

    `torch.set_num_threads` would also change the default of every thread that starts later.
    """
    torch.get_num_threads()  # torch sets a thread's number at its first use, and must not do so after us
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).omp_set_num_threads(1)
