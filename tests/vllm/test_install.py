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


def test_pip_would_install_nothing_but_pdmesh():
    """The environment's other packages were resolved from vLLM's requirements, without pdmesh's."""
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
