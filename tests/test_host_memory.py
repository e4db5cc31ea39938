"""How much memory a process has left, and how requests share it."""

import pytest

from pdmesh.errors import Overloaded
from pdmesh.host_memory import UNCOUNTED_BYTES, MemoryBudget, free_host_bytes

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
    assert free_host_bytes(tmp_path) == free


def test_free_memory_is_estimated_without_proc(tmp_path):
    assert free_host_bytes(tmp_path) > 100 * MIB


def test_a_full_budget_refuses_only_the_growth_of_a_large_request_that_is_not_alone():
    budget = MemoryBudget()
    budget.limit = 4 * MIB
    with budget.claim() as first, budget.claim() as second:
        first.resize(9 * MIB)
        second.resize(UNCOUNTED_BYTES)
        with pytest.raises(Overloaded, match="the 4 MiB"):
            second.resize(UNCOUNTED_BYTES + 1)
        first.resize(2 * MIB)
        second.resize(2 * MIB)
    assert budget.used == 0
