"""Dividing a machine among a mesh's nodes."""

import math

import pytest

from pdmesh.config.sources import as_config
from pdmesh.engine.pool_size import CUDA_SHARE, HOST_SHARE
from pdmesh.launch.resources import node_configs, share_cores, share_memory


@pytest.mark.parametrize(
    ("cores", "quota", "expected"),
    [
        ([0, 1, 4, 5, 8, 9, 12], math.inf, [(2, [0, 1]), (2, [4, 5]), (3, [8, 9, 12])]),
        (list(range(9)), 6.5, [(2, [0, 1, 2]), (2, [3, 4, 5]), (2, [6, 7, 8])]),
        ([2, 3], math.inf, [(1, [2, 3])] * 3),
    ],
)
def test_cores(cores, quota, expected):
    assert [share_cores(cores, quota, index, 3) for index in range(3)] == expected


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 2, [("cuda:0", CUDA_SHARE / 2), ("cuda:1", CUDA_SHARE), ("cuda:0", CUDA_SHARE / 2)]),
        ({"model.device": "cuda:1"}, 2, [("cuda:1", CUDA_SHARE / 3)] * 3),
        ({"model.device": "cpu", "cache.memory_fraction": 0.75}, 2, [("cpu", 0.25)] * 3),
        ({"model.engine": "sim", "cache.memory_fraction": 0.75}, 2, [("auto", 0.25)] * 3),
    ],
)
def test_gpus_and_memory(settings, gpus, expected):
    configs = [share_memory(as_config(settings), index, 3, gpus) for index in range(3)]
    assert [(config.model.device, config.cache.memory_fraction) for config in configs] == expected


def test_many_nodes_together_take_no_more_of_the_host_than_one_may():
    assert 32 * share_memory(as_config({}), 0, 32, 0).cache.memory_fraction <= HOST_SHARE


def test_only_the_router_of_a_local_mesh_is_open_to_other_hosts():
    config = as_config({"node": {"host": "0.0.0.0", "insecure": True, "port": 80, "control_port": 90}})
    nodes = [each.node for each in node_configs(config, prefill=1, decode=0, both=2)]
    assert [node.id for node in nodes] == ["prefill-0", "both-0", "both-1"]
    assert {(node.host, node.port, node.control_port) for node in nodes} == {("127.0.0.1", 0, None)}
