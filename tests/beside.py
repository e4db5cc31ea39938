"""What installing pdmesh would do to the environment that runs this, which has an engine."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def unmet_requirements(engine, *stand_ins):
    """The engine's requirements that are installed in another version, but for those that have stand-ins."""
    installed = {canonicalize_name(each.name): each.version for each in metadata.distributions()}
    for name in stand_ins:
        del installed[name]
    needs = [
        need
        for need in map(Requirement, metadata.requires(engine))
        if not need.marker or need.marker.evaluate()
    ]
    versions = [(need, installed.get(canonicalize_name(need.name))) for need in needs]
    return [(need, has) for need, has in versions if has and has not in need.specifier]


def pip_would_install():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report", "-", ROOT]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return [item["metadata"]["name"] for item in report["install"]]


def refused_pins(engine):
    """Those of the engine's pins that pdmesh does not admit. Its CUDA torch counts, though absent."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {canonicalize_name(need.name): need for need in map(Requirement, project["dependencies"])}
    pins = {
        canonicalize_name(need.name): pin.version
        for need in map(Requirement, metadata.requires(engine))
        for pin in need.specifier
        if pin.operator in ("==", ">=")
    }
    assert "torch" in pins
    assert engine not in ours
    return [name for name in pins.keys() & ours.keys() if pins[name] not in ours[name].specifier]
