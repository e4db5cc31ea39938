"""Every fence, wait and choice of device is one that some test needs."""

import inspect
import subprocess
import sys

import pytest

from pdmesh.data import device
from tests.lazy_gpu.sites import ORDER_NOTHING, REMOVED, ROOT, Site, all_sites, sites_in


def test_each_of_the_device_modules_functions_is_known_to_order_work_or_not():
    functions = {
        name
        for name, value in inspect.getmembers(device, inspect.isfunction)
        if value.__module__ == device.__name__ and not name.startswith("_")
    }
    assert functions == ORDER_NOTHING | REMOVED.keys()
    assert {site.function for site in all_sites()} == REMOVED.keys()


def test_sites_are_found_by_what_a_module_imports():
    source = "from pdmesh.data.device import is_gpu, synchronize\nis_gpu(d) and synchronize(d)\nwait_event(e)"
    assert sites_in("m", source) == [Site("m", 2, "synchronize")]


@pytest.mark.parametrize(
    "source",
    [
        "from pdmesh.data import device",
        "import pdmesh.data.device",
        "from pdmesh.data.device import synchronize as wait",
        "from pdmesh.data.device import use_device\npartial(use_device, d)",
    ],
)
def test_no_site_can_hide(source):
    with pytest.raises(ValueError, match=r"m:\d"):
        sites_in("m", source)


@pytest.mark.system
@pytest.mark.timeout(1800)
def test_removing_any_one_site_fails_a_test():
    check = [sys.executable, "-m", "tests.lazy_gpu.sites"]
    result = subprocess.run(check, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
