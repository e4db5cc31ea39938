"""A folder of block files, bounded in size, that several processes may share.

The files are the only index, and a file's modification time is its last use, so a crash leaves nothing to
repair. Readers take no lock. Writers take turns under `flock`, which the kernel frees when one dies.
"""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pdmesh.cache.tiers import record

NAME = re.compile(r"[0-9a-f]{64}\.kv")
FILE_UNIT = 4096  # a file takes up whole blocks of the file system
LOCK_SECONDS = 10.0
TOTAL_DIGITS = 20  # the lock file holds the bytes in use, as so many decimal digits


def footprint(size: int) -> int:
    """The room that a file of `size` bytes takes on disk."""
    return -(-size // FILE_UNIT) * FILE_UNIT


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class BlockFolder:
    """The disk tier's folder: its files, its lock, and the count of the bytes in use.

    `scan`, `add`, `evict` and `remove` need `locked`, which also keeps this process's threads apart.
    """

    def __init__(self, root: Path, capacity: int) -> None:
        self.path = root / f"pdmesh-kv-v{record.VERSION}"
        self.capacity = capacity
        self.used = 0  # by every process; the lock file carries it from one turn to the next
        self._lock = -1
        self.counted = False  # whether `used` can be trusted; `scan` makes it so
        self._oldest: Iterator[tuple[bytes, int]] = iter(())  # with their mtimes at the last scan
        self._create()

    def file(self, key: bytes) -> str:
        return f"{self.path}/{key.hex()}.kv"

    def keys(self) -> list[bytes]:
        return [bytes.fromhex(name[:64]) for name in os.listdir(self.path) if NAME.fullmatch(name)]

    def touch(self, key: bytes, mtime: int) -> bool:
        """Set a block's time of last use. False if there is no such block."""
        try:
            os.utime(self.file(key), ns=(mtime, mtime), follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._create()  # someone may have cleared the cache by removing it
        lock = open_private(f"{self.path}/lock", os.O_RDWR | os.O_CREAT)
        try:
            _acquire(lock, LOCK_SECONDS)
            self._lock = lock
            total = os.pread(lock, TOTAL_DIGITS, 0)
            self.counted &= len(total) == TOTAL_DIGITS and total.isdigit()
            if self.counted:
                self.used = int(total)
            yield
        finally:
            os.close(lock)

    def scan(self) -> list[bytes]:
        """Count the files, and rank them for eviction. The ranking lasts until all are gone or used again."""
        keys = []
        mtimes = []
        used = 0
        for key in self.keys():
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.file(key))
                if stat.S_ISREG(status.st_mode):
                    keys.append(key)
                    mtimes.append(status.st_mtime_ns)
                    used += footprint(status.st_size)
        order = np.argsort(mtimes)  # unlike `sorted`, it lets go of the GIL
        self._oldest = ((keys[index], mtimes[index]) for index in order)
        self._set_used(used)
        self.counted = True
        return keys

    def add(self, key: bytes, pages: memoryview, mtime: int) -> None:
        """Write a block's file.

        It is counted first and named last: a crash leaves too high a count, and no half block.
        """
        size = footprint(record.HEADER_BYTES + len(pages))
        partial = f"{self.path}/partial"
        self._set_used(self.used + size)
        try:
            with open(partial, "wb", opener=open_private) as file:
                file.write(record.header(key, pages))
                file.write(pages)
            os.utime(partial, ns=(mtime, mtime))
            os.rename(partial, self.file(key))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            self._set_used(self.used - size)
            raise

    def evict(self) -> bytes | None:
        """Remove the least recently used block. None if it takes a new scan to tell which that is."""
        for key, mtime in self._oldest:
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(self.file(key)).st_mtime_ns == mtime and self.remove(key):
                    return key
        return None

    def remove(self, key: bytes) -> bool:
        """Delete a block's file. False if it is a newer version's, which stays."""
        with open(self.file(key), "rb", buffering=0, opener=open_private) as file:
            if record.is_newer_version(file.read(record.HEADER_BYTES)):
                return False
            size = os.fstat(file.fileno()).st_size
        os.unlink(self.file(key))
        self._set_used(max(0, self.used - footprint(size)))
        return True

    def _set_used(self, used: int) -> None:
        self.used = used
        os.pwrite(self._lock, b"%0*d" % (TOTAL_DIGITS, used), 0)

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"{self.path.name} in it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)


def _acquire(lock: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another process has kept the folder locked for {seconds:g} s") from None
            time.sleep(0.002)
