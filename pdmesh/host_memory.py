"""The memory that this process can still take, and the budget of it that HTTP requests share."""

import os
import resource
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

from pdmesh.errors import Overloaded

REQUESTS_SHARE = 0.5  # the rest is for decoding a body, tokenizing, and all that is too small to count
UNCOUNTED_BYTES = 256 << 10  # of each request, so that ordinary ones are served however full the budget is


class MemoryBudget:
    """The memory that the bodies, prompts and unsent replies of all requests may take together."""

    def __init__(self) -> None:
        self.used = 0

    @cached_property
    def limit(self) -> int:
        """Measured when first needed, by which time a node has its model and its pool."""
        return int(REQUESTS_SHARE * min([free_host_bytes(), *_rlimit_room()]))

    def claim(self) -> "MemoryClaim":
        return MemoryClaim(self)


class MemoryClaim:
    """One request's part of a budget, which it returns when its `with` block ends."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.nbytes = 0
        self._budget = budget
        self._counted = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.resize(0)

    def resize(self, nbytes: int) -> None:
        """Raise Overloaded if there is no room. A request alone always has room: its own limits bound it."""
        budget = self._budget
        counted = max(0, nbytes - UNCOUNTED_BYTES)
        others = budget.used - self._counted
        if counted > self._counted and others and others + counted > budget.limit:
            raise Overloaded(
                f"large requests fill the {budget.limit >> 20:,} MiB that the daemon has for them"
            )
        budget.used = others + counted
        self._counted = counted
        self.nbytes = nbytes


def _rlimit_room() -> Iterator[int]:
    """The bytes left under `ulimit -v` and `ulimit -d`."""
    status = _read(Path("/proc/self/status")).split()
    for kind, name in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY and name in status:
            yield max(0, limit - 1024 * int(status[status.index(name) + 1]))


def free_host_bytes(root: Path = Path("/")) -> int:
    """What this process can take without swapping, and without passing a limit of its cgroups."""
    available = _fields(root / "proc/meminfo").get("MemAvailable:")
    if available is None:  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([available * 1024, *_cgroup_room(root)]))


def _cgroup_room(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit on this process's cgroups and their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            mount, files = "sys/fs/cgroup/memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / mount / each for each in (own, *own.parents)):
            limit, used = (_read(group / name).strip() for name in files)
            if limit.isdigit() and used.isdigit():
                stat = _fields(group / "memory.stat")
                prefix = "total_" if controllers else ""  # cgroup v1 counts descendants under this prefix
                reclaimable = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit) - int(used) + reclaimable


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
