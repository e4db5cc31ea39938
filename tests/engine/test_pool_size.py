import msgspec
import pytest
import torch

from pdmesh.config import Config
from pdmesh.engine import pool_size
from pdmesh.engine.engine import Engine
from pdmesh.errors import ConfigError
from pdmesh.layout import KVLayout

MIB = 2**20
MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\nHugePages_Total: 0\n"}
V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/box/memory.current": "1\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "4000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 3700\nactive_file 100\ninactive_file 200\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/unseen\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
}


@pytest.mark.parametrize(("files", "free"), [({}, 1_024_000), (V2, 5300), (V1, 6050)])
def test_free_memory_is_the_least_that_the_system_and_the_cgroups_allow(tmp_path, files, free):
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert pool_size.free_host_bytes(tmp_path) == free


def test_free_memory_is_estimated_without_proc(tmp_path):
    assert pool_size.free_host_bytes(tmp_path) > 100 * MIB


def test_a_pool_takes_its_share_of_free_memory(monkeypatch):
    def blocks(free_mib, useful=10**6, **cache):
        monkeypatch.setattr(pool_size, "free_host_bytes", lambda: free_mib * MIB)
        layout = KVLayout(layers=16, kv_heads=8, head_dim=128)  # 1 MiB a block
        config = msgspec.convert({"cache": cache}, Config)
        return pool_size.allocate_pool(config, layout, torch.device("cpu"), useful).blocks

    assert blocks(100) == 25
    assert blocks(100, memory_fraction=0.5) == 50
    assert blocks(100_000) == 2048
    assert blocks(100, useful=7) == 7 + 1
    assert blocks(100, useful=7, blocks=90) == 90 + 1
    with pytest.raises(ConfigError, match="too small"):
        blocks(4)


def test_a_pool_is_no_larger_than_its_requests_could_use():
    sections = {"model": {"engine": "sim", "max_length": 40}, "scheduler": {"max_running": 5}}
    assert Engine.load(msgspec.convert(sections, Config)).stats().total == 5 * 3
