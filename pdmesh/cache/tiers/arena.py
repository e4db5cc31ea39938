"""The host memory that every tier's blocks pass through, and that the host tier's stay in."""

import threading
from collections.abc import Callable, Iterable

import torch

from pdmesh.data.memory import allocate_host


class Arena:
    """A pool of reference-counted host slots, of one block each, for a KV pool on `device`.

    A slot is written by whoever took it, and never again until it is free.
    """

    def __init__(self, slots: int, block_bytes: int, device: torch.device) -> None:
        self.slots = slots
        self.block_bytes = block_bytes
        self.tensor = allocate_host(slots * block_bytes, device).view(slots, -1)
        self.lock = threading.RLock()
        self.reclaim: Callable[[int], None] = lambda count: None  # asked to free so many slots
        self._array = self.tensor.numpy()
        self._holders = [0] * slots
        self._free = list(reversed(range(slots)))  # a stack, so that pages never needed are never touched

    def view(self, slot: int) -> memoryview:
        return memoryview(self._array[slot])

    def take(self, count: int) -> list[int]:
        """Up to `count` slots, each held once."""
        with self.lock:
            if count > len(self._free):
                self.reclaim(count - len(self._free))
            slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
            self.hold(slots)
            return slots

    def hold(self, slots: Iterable[int]) -> None:
        with self.lock:
            for slot in slots:
                self._holders[slot] += 1

    def release(self, slots: Iterable[int]) -> None:
        with self.lock:
            for slot in slots:
                assert self._holders[slot], f"slot {slot} is not held"
                self._holders[slot] -= 1
                if not self._holders[slot]:
                    self._free.append(slot)

    def holders(self, slot: int) -> int:
        return self._holders[slot]
