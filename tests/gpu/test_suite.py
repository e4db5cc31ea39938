"""The suite itself: what it covers, what it says with no GPU or no packages, and what a failure hides."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.gpu import packages, results
from tests.gpu.__main__ import environment_for, report
from tests.gpu.packages import ROOT
from tests.gpu.parts import PARTS, REHEARSAL, Part
from tests.gpu.results import Results, run_part

ROUGH = """
import os, time, pytest

@pytest.fixture
def gpu(): pass

def test_fails(gpu): assert 1 == 2, "the wrong bytes"
def test_crashes(gpu): os.kill(os.getpid(), 9)
def test_skips(gpu): pytest.skip("no reason")
@pytest.mark.timeout(0.1)
def test_hangs(gpu): time.sleep(60)
def test_passes(gpu, record_property): record_property("not run", "GPUDirect: there is no NIC")
def test_needs_no_gpu(): assert False
"""


def make(*arguments, **variables):
    """As from a shell, even if make is running the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": False}
    return subprocess.run(["make", *arguments], cwd=ROOT, env=inherited | variables, **options)


@pytest.mark.system
@pytest.mark.parametrize("flags", ["", "-S"], ids=["torch", "no torch"])
def test_with_no_gpu_it_fails_and_its_last_line_says_so(flags):
    done = make("test-gpu", f"PYTHON={sys.executable} {flags}", CUDA_VISIBLE_DEVICES="", PYTHONPATH="")
    assert done.returncode
    assert "found no GPU" in done.stdout.splitlines()[-1]
    assert ("cannot import torch" in done.stdout) == bool(flags)


@pytest.mark.system
@pytest.mark.timeout(600)
def test_the_parts_that_slow_a_real_gpu_pass_a_rehearsal(tmp_path):
    """So none of their tests needs more of the lazy GPU than `RealGpu` has."""
    names = " ".join(name for name, part in PARTS.items() if part.twice)
    done = make(
        "test-gpu", f"PYTHON={sys.executable}", f"DEVICE={REHEARSAL}", f"LOGS={tmp_path}", f"PARTS={names}"
    )
    assert not done.returncode, done.stdout
    assert done.stdout.endswith((tmp_path / "report.txt").read_text())
    assert "no evidence about hardware" in done.stdout
    assert "  ipc: not asked for" in done.stdout


@pytest.mark.system
@pytest.mark.timeout(600)
def test_the_suite_is_exactly_the_gpu_tests_of_make_test_and_make_test_system(tmp_path):
    """If this fails, add the file to tests/gpu/parts.py, or mark the test `lazy_gpu_only`."""

    def found(*arguments, env=None):
        events = tmp_path / "events"
        events.write_text("")
        command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-p", "tests.gpu.plugin"]
        subprocess.run([*command, f"--events={events}", *arguments], cwd=ROOT, env=env, check=True)
        return Results.read(events).found

    paths = [path for part in PARTS.values() for path in part.paths]
    for absent in "hypothesis", "openai", "opentelemetry", "redis", "ray":  # the suite asks for none of these
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    plugins = ("-p", "pytest_asyncio.plugin", "-p", "pytest_timeout")
    on_hardware = found("-m", "", *plugins, *paths, env=environment_for("", str(tmp_path)))
    assert on_hardware == found("-m", "not (rdma or interop or vllm or sglang)")
    assert [path for path in paths if not any(test.startswith(path) for test in on_hardware)] == []


def test_no_test_waits_for_a_gpu_by_skipping():
    skips = re.compile(r"skip.*cuda\.is_available")
    assert [path for path in ROOT.glob("tests/**/*.py") if skips.search(path.read_text())] == []


@pytest.mark.system
def test_no_failure_crash_hang_or_skip_hides_another_result(tmp_path, monkeypatch):
    (tmp_path / "test_rough.py").write_text(ROUGH)
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    part = Part("rough", ("test_broken.py", "test_rough.py"))
    found = run_part(part, tmp_path / "rough", environment_for(REHEARSAL, str(tmp_path)), 170)
    text = report("a GPU", {"ipc": found}, tmp_path)
    for test, cause in {
        "test_broken.py": "No module named 'no_such_package'",
        "test_fails": "the wrong bytes",
        "test_crashes": "died of SIGKILL",
        "test_skips": "no reason",
        "test_hangs": "it hung",
    }.items():
        assert re.search(rf"{test}\n.*{cause}", text), text
    assert "1 passed, 5 failed\n" in text
    assert "\n  GPUDirect: there is no NIC\n" in text
    assert text.splitlines()[-1].startswith("FAILED: ipc.")


def test_a_part_that_runs_out_of_time_is_stopped_and_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = run_part(PARTS["ipc"], tmp_path / "ipc", environment_for(REHEARSAL, str(tmp_path)), 0)
    assert not found.ok
    assert [*map(results.cause_of, found.failures.values())] == ["the part's time ran out"]


@pytest.mark.system
def test_missing_packages_are_named_and_then_come_from_the_wheels(tmp_path, monkeypatch):
    wheels, folder = tmp_path / "wheels", tmp_path / "supplied"
    monkeypatch.setattr(packages, "WHEELS", wheels)
    monkeypatch.setattr(packages, "TEST_TOOLS", ["pytest>=8", "absent-tool>=1.2,<2"])
    assert re.search(r"lacks absent-tool>=1.2,<2.\n.*PACKAGES='absent-tool'$", packages.supply(folder), re.S)
    wheels.mkdir()
    for version, complaint in ("1.1", "wheels does not supply them"), ("1.10", ""):
        with zipfile.ZipFile(wheels / f"absent_tool-{version}-py3-none-any.whl", "w") as wheel:
            info = f"absent_tool-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: absent-tool\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr("absent_tool.py", "")
        said = packages.supply(folder)
        assert complaint in said
        assert (folder / "absent_tool.py").exists() == (not said) == (not complaint)
