"""Nodes as Ray actors."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

import pdmesh
from pdmesh.config.sources import as_config
from pdmesh.launch.actors import connected, mesh_resources, node_resources
from tests.relay import free_port

ROOT = Path(__file__).parents[2]
MIXED = [{"CPU": 3.0}, {"CPU": 8.0, "GPU": 2.0}]


@pytest.mark.parametrize(
    ("settings", "needs", "room"),
    [
        ({}, (1, 1), 2),
        ({"model.threads": 5, "model.device": "cuda"}, (5, 1), 1),
        ({"model.threads": 2, "model.device": "cpu"}, (2, 0), 5),
        ({"model.engine": "sim"}, (1, 0), 11),
    ],
)
def test_what_a_node_reserves_must_fit_on_one_machine(settings, needs, room):
    assert node_resources(as_config(settings), room, MIXED) == needs
    with pytest.raises(pdmesh.Unavailable, match=f"room for {room} of {room + 1} nodes"):
        node_resources(as_config(settings), room + 1, MIXED)


def test_a_servers_gpus_must_fit_on_one_machine():
    config, machines = as_config({"model.engine": "vllm"}), [{"CPU": 8.0, "GPU": 3.0}] * 2
    assert mesh_resources(config, [1, 1, 2, 2], machines) == [(1, 1), (1, 1), (1, 2), (1, 2)]
    with pytest.raises(pdmesh.Unavailable, match="room for 2 of 3 nodes: each takes 1 CPU and 2 GPUs"):
        mesh_resources(config, [2, 2, 2], machines)
    with pytest.raises(pdmesh.Unavailable, match="need 7 GPUs, and the Ray cluster has 6"):
        mesh_resources(config, [1, 1, 1, 2, 2], machines)


def test_a_gpu_is_needed_only_if_asked_for():
    assert node_resources(as_config({}), 1, MIXED[:1]) == (1, 0)
    with pytest.raises(pdmesh.Unavailable, match=r"takes 1 CPU and 1 GPU .* 3 CPUs and 0 GPUs"):
        node_resources(as_config({"model.device": "cuda"}), 1, MIXED[:1])
    with pytest.raises(pdmesh.ConfigError, match="Ray chooses"):
        node_resources(as_config({"model.device": "cuda:1"}), 1, MIXED)


@pytest.mark.parametrize(
    ("address", "ray", "message"),
    [
        ("auto", None, "needs Ray"),
        ("ray://127.0.0.1:10001", None, "on a machine of the cluster"),
        ("127.0.0.1:{}", object(), r"cannot join the Ray cluster at 127.0.0.1:\d+: .*refused"),
    ],
)
def test_no_ray_is_a_quick_error(address, ray, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(pdmesh.Error, match=message), connected(address.format(free_port())):
        pass


@pytest.mark.system
@pytest.mark.timeout(600)
def test_a_mesh_on_a_cluster_of_two():
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"] + ["-r"] * bool(os.getuid())
    variables = {
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "PYTHONPATH": str(ROOT),
        **dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "RAY_TMPDIR"), "/run"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks up its route to a public DNS server
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    command = [*unshare, sys.executable, "-m", "tests.launch.ray_cluster"]
    subprocess.run(command, env=os.environ | variables, cwd=ROOT, check=True)
