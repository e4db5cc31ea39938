"""A release's source tree, taken from git."""

import os
import subprocess

from tests.releases import ROOT


def extract(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    assert not archive.returncode, f"this needs a clone that has {commit}: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def environment(tree):
    """The environment in which `import pdmesh` finds this tree first, and no setting is inherited."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PDMESH_")}
    return inherited | {"PYTHONPATH": str(tree)}
