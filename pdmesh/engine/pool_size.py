"""The size of the KV pool: `cache.blocks`, or a share of the device's free memory."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from pdmesh.config import Config
from pdmesh.data.pool import KVPool
from pdmesh.errors import ConfigError
from pdmesh.layout import KVLayout

CUDA_SHARE = 0.8  # of what the weights leave; the rest is for activations and graphs
HOST_SHARE = 0.25
HOST_MOST = 2 * 2**30  # host memory is shared with other programs, and RDMA pins the whole pool


def allocate_pool(config: Config, layout: KVLayout, device: torch.device, useful_blocks: int) -> KVPool:
    """Allocate `cache.blocks` blocks, or else a share of free memory up to `useful_blocks`.

    The pool has one block more than that, for padding.
    """
    on_cuda = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_cuda else free_host_bytes()
    blocks = config.cache.blocks
    if blocks is None:
        share = free * CUDA_SHARE if on_cuda else min(free * HOST_SHARE, HOST_MOST)
        if config.cache.memory_fraction:
            share = free * config.cache.memory_fraction
        blocks = min(int(share) // layout.block_bytes - 1, useful_blocks)
        if blocks < 1:
            raise ConfigError(
                f"the KV pool's share of memory on {device}, {share / 2**20:,.1f} MiB, is too small for "
                f"blocks of {layout.block_bytes:,} bytes: raise cache.memory_fraction or set cache.blocks"
            )
    needed = (blocks + 1) * layout.block_bytes
    if needed > free:
        raise ConfigError(
            f"cache.blocks={blocks} needs {needed / 2**20:,.0f} MiB, "
            f"and {device} has {free / 2**20:,.0f} MiB free"
        )
    return KVPool(layout, blocks + 1, device=device)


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
