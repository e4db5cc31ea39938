"""The figures of the report. `pdmesh bench transfer` and `pdmesh doctor` check every byte that they time."""

import json

import pytest

from pdmesh.connector.causes import path_name
from tests.gpu.real import REAL_GPU
from tests.ipc.conftest import device, far, gpu  # noqa: F401 - fixtures
from tests.ipc.test_commands import invoke, second_process  # noqa: F401

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("second_process")]

SIZES = ("--size-mib=256", "--rounds=3") if REAL_GPU else ("--size-mib=1", "--rounds=1")
STAGING = () if REAL_GPU else ("--set=transfer.staging_mib=8",)


@pytest.mark.parametrize(
    ("transport", "staging"),
    [("ipc", "async"), ("auto", "async"), ("tcp", "sync"), ("tcp", "non_blocking")],
)
def test_bench_transfer_moves_the_right_bytes(device, transport, staging, record_property):  # noqa: F811
    """With `auto` it goes over every transport that the machine has."""
    flags = (f"--transport={transport}", f"--set=transfer.staging={staging}", "--json", *SIZES)
    shown = invoke("bench", "transfer", "--device", device, *flags, settings=STAGING)
    assert not shown.exit_code, shown.stderr
    result = json.loads(shown.stdout)
    rows, copy = {row["transport"]: row for row in result["rows"]}, result["device_copy_gb_per_second"]
    assert ("tcp" if transport == "auto" else transport) in rows
    for name, row in rows.items():
        if (transport, name) != ("auto", "ipc"):
            path = path_name(name, staged=row["staged"]) + f", staging={staging}" * row["staged"]
            speed = row["gb_per_second"]
            record_property("speed", f"{path:32}{speed:8.2f} GB/s, beside {copy:.0f} for a plain device copy")
    for name in {"rdma", "shm"} & result["skipped"].keys():
        record_property("not run", f"{name}: {result['skipped'][name]}")


def test_gpudirect_passes_its_trial_where_there_is_a_nic(device, record_property):  # noqa: F811
    found = json.loads(invoke("doctor", "--device", device, "--json", settings=STAGING).stdout)
    nic, direct = found["transports"]["rdma"], found["gpu"]["gpudirect"]
    assert direct["ok"] == nic["ok"], f"{direct['detail']}: {direct['fix']}"
    record_property("speed" if nic["ok"] else "not run", f"GPUDirect: {nic['fix'] or direct['detail']}")
