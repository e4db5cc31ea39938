"""The package as people get it."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import pdmesh

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def test_every_exported_name_resolves():
    assert [getattr(pdmesh, name).__name__ for name in pdmesh.__all__] == pdmesh.__all__


def test_importing_loads_no_torch_and_the_connector_no_transformers():
    script = (
        "import sys, pdmesh; print('torch' in sys.modules); "
        "pdmesh.SyncConnector; print('torch' in sys.modules, 'transformers' in sys.modules)"
    )
    assert run(sys.executable, "-c", script).stdout.split() == ["False", "True", "False"]


def test_make_names_a_python_that_will_not_do(tmp_path):
    made = run("make", "run", "PYTHON=false", f"VENV={tmp_path / 'venv'}", cwd=ROOT)
    assert made.returncode
    assert "needs Python 3.11 or later, and 'false' is not" in made.stdout


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_generates_outside_the_checkout(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, check=True)
        (package,) = tmp_path.glob("pdmesh-*-py3-none-any.whl")
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    # The dependencies are borrowed, to spare a download of torch. A plain path brings no editable pdmesh.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(home / "bin/pip", "install", "--no-deps", "--ignore-installed", package, check=True)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": ""}}
    assert str(home) in run(home / "bin/python", "-c", "import pdmesh; print(pdmesh)", **outside).stdout
    answer = run(
        home / "bin/pdmesh", "generate", "What is the capital of France?", "--max-tokens=12", **outside
    )
    assert "Paris" in answer.stdout, answer.stderr
    assert "of KV over" in answer.stderr
