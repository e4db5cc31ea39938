"""`python -m tests.releases.record COMMIT`: have that commit's own code write its folder."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.releases import HERE, ROOT
from tests.releases.checkout import environment, extract


def record(commit):
    if (HERE / commit).exists():
        sys.exit(f"{HERE / commit} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as tree, tempfile.TemporaryDirectory() as folder:
        tree = extract(commit, Path(tree))
        recorder = shutil.copytree(HERE, tree / HERE.relative_to(ROOT), dirs_exist_ok=True)
        project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
        plugin = ("-p", "no:pdmesh", "-p", project["entry-points"]["pytest11"]["pdmesh"])  # the release's own
        command = [sys.executable, "-m", "pytest", "-q", *plugin, recorder / "recording.py"]
        if subprocess.run(command, cwd=tree, env=environment(tree) | {"RELEASE_FOLDER": folder}).returncode:
            sys.exit("nothing was recorded")
        shutil.copytree(folder, HERE / commit)


if __name__ == "__main__":
    record(*sys.argv[1:])
