"""The disk tier: a file for each block."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

from pdmesh.cache.tiers import record
from pdmesh.cache.tiers.arena import Arena
from pdmesh.cache.tiers.folder import BlockFolder, footprint, open_private
from pdmesh.cache.tiers.tier import BlockMove, OnEvent, Tier, batches
from pdmesh.errors import ConfigError


class DiskTier(Tier):
    """The tier on a local disk, in a folder that other processes may share.

    What other processes add to the folder or remove from it is announced when this one comes across it.
    """

    name = "disk"

    def __init__(self, arena: Arena, path: str, capacity: int, on_event: OnEvent) -> None:
        super().__init__()
        self._arena = arena
        self._on_event = on_event
        self._size = footprint(record.HEADER_BYTES + arena.block_bytes)
        self._known: set[bytes] = set()
        self._announce_lock = threading.Lock()
        self._damaged: set[bytes] = set()  # for the writer to remove, so that no read waits for the lock
        if capacity < self._size:
            raise ConfigError(f"cache.disk_gib is too small for one block, which takes {self._size:,} bytes")
        try:
            self._folder = BlockFolder(Path(path).expanduser().absolute(), capacity)
            if not os.access(self._folder.path, os.W_OK):
                raise PermissionError("it is not writable")
            found = self._folder.keys()
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"cache.disk_path cannot be {path!r}: {reason}") from None
        self._announce(stored=found)

    def write(self, moves: Sequence[BlockMove]) -> None:
        kept = moves[: self._folder.capacity // self._size]
        self.count("dropped", len(moves) - len(kept))
        self._remove_damaged()
        now = time.time_ns()
        missing = []
        present = []
        for position, move in enumerate(kept):
            mtime = _mtime(now, position)
            if self._folder.touch(move.hash, mtime):
                present.append(move.hash)
            else:
                missing.append((move, mtime))
        self._announce(stored=present)
        written: list[bytes] = []
        try:
            for batch in batches(len(missing), self._size):
                with self._folder.locked():
                    for move, mtime in missing[batch]:
                        if not self._folder.touch(move.hash, mtime):  # another process may have been faster
                            self._add(move, mtime)
                        written.append(move.hash)
                self._announce(stored=written[batch])
        finally:
            if len(written) < len(missing):
                self._announce(stored=written)
                self.count("dropped", len(missing) - len(written))

    def read(self, hashes: Sequence[bytes]) -> Generator[list[BlockMove], None, None]:
        now = time.time_ns()
        for batch in batches(len(hashes), self._size):
            wanted = hashes[batch]
            moves = []
            for position, key in enumerate(wanted, batch.start):
                slot = self._fetch(key, _mtime(now, position))
                if slot is None:
                    break
                moves.append(self._loaded(key, slot))
            self._announce(stored=wanted[: len(moves)])
            if moves:
                yield moves
            if len(moves) < len(wanted):
                return

    @property
    def blocks(self) -> int:
        return len(self._known)

    def close(self) -> None:
        """No file stays open between calls."""

    def _fetch(self, key: bytes, mtime: int) -> int | None:
        """Read and verify one block. Returns its slot, or None on a miss."""
        slots: list[int] = []
        try:
            with open(self._folder.file(key), "rb", buffering=0, opener=open_private) as file:
                slots = self._arena.take(1)
                if not slots:
                    return None
                header = bytearray(record.HEADER_BYTES)
                pages = self._arena.view(slots[0])
                # The extra byte shows a file that is too long.
                size = os.readv(file.fileno(), [header, pages, bytearray(1)])
            if size == len(header) + len(pages) and header == record.header(key, pages):
                with contextlib.suppress(OSError):  # a disk that has turned read-only still serves
                    self._folder.touch(key, mtime)
                return slots.pop()
            if not record.is_newer_version(bytes(header)):
                self._damaged.add(key)
                self.record_failure(f"{self._folder.file(key)} is damaged")
        except FileNotFoundError:
            pass
        except OSError as error:
            self._damaged.add(key)
            self.record_failure(error)
        finally:
            self._arena.release(slots)
        self._announce(removed=[key])
        return None

    def _remove_damaged(self) -> None:
        if self._damaged:
            with self._folder.locked():
                if not self._folder.counted:
                    self._scan()
                while self._damaged:
                    with contextlib.suppress(OSError):
                        self._folder.remove(self._damaged.pop())

    def _add(self, move: BlockMove, mtime: int) -> None:
        pages = self._arena.view(move.slot)
        if not self._folder.counted:
            self._scan()
        self._shrink(self._folder.capacity - self._size)
        try:
            self._folder.add(move.hash, pages, mtime)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The disk is smaller than the bound. Old blocks must still make way for new ones.
            self.record_failure(error)
            self._shrink(self._folder.used - self._size)
            self._folder.add(move.hash, pages, mtime)

    def _shrink(self, size: int) -> None:
        """Evict blocks until the folder holds at most `size` bytes."""
        scanned = False
        while self._folder.used > size:
            key = self._folder.evict()
            if key:
                self._announce(removed=[key])
            elif scanned:
                raise OSError(errno.ENOSPC, "there is no room, and no block to evict")
            else:
                self._scan()
                scanned = True

    def _scan(self) -> None:
        found = self._folder.scan()
        with self._announce_lock:
            gone = self._known.difference(found)
        self._announce(stored=found, removed=gone)

    def _announce(self, stored: Iterable[bytes] = (), removed: Iterable[bytes] = ()) -> None:
        """Report the changes that are news, as one event."""
        with self._announce_lock:
            gained = [key for key in stored if key not in self._known]
            lost = [key for key in removed if key in self._known]
            self._known.update(gained)
            self._known.difference_update(lost)
            if gained or lost:
                self._on_event(self.name, gained, lost)


def _mtime(now: int, position: int) -> int:
    """The time of use for a chain's block. The tail counts as used just before the head."""
    return now - position
