"""pdmesh beside vLLM."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[2]


def test_the_environment_has_versions_that_vllm_asks_for():
    """Otherwise the next test would show nothing about vLLM's own."""
    installed = {canonicalize_name(each.name): each.version for each in metadata.distributions()}
    del installed["torch"]  # a CPU build stands in for it
    needs = [
        need
        for need in map(Requirement, metadata.requires("vllm"))
        if not need.marker or need.marker.evaluate()
    ]
    versions = [(need, installed.get(canonicalize_name(need.name))) for need in needs]
    assert [(need, has) for need, has in versions if has and has not in need.specifier] == []


def test_pip_would_install_nothing_but_pdmesh():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report", "-", ROOT]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [item["metadata"]["name"] for item in report["install"]] == ["pdmesh"]


def test_pdmesh_admits_the_versions_that_vllm_pins():
    """Among them is its CUDA torch, which this environment replaces."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {canonicalize_name(need.name): need for need in map(Requirement, project["dependencies"])}
    pins = {
        canonicalize_name(need.name): pin.version
        for need in map(Requirement, metadata.requires("vllm"))
        for pin in need.specifier
        if pin.operator in ("==", ">=")
    }
    assert "torch" in pins
    assert "vllm" not in ours
    assert [name for name in pins.keys() & ours.keys() if pins[name] not in ours[name].specifier] == []
