"""The packages that the suite needs beside torch, and wheels of them for a machine with no network.

    python -m tests.gpu.packages PYTHON_VERSION MACHINE [PACKAGE ...]

That downloads the wheels, of all the packages unless some are named. It needs only Python and pip.
"""

import platform
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
TEST_TOOLS = ["pytest>=8.2", "pytest-asyncio>=1", "pytest-timeout>=2.3"]
GLIBC_MINORS = range(17, 32)  # as in Ubuntu 20.04, and any later system
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def requirements():
    """By name, each as `name>=least`, perhaps with an upper bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {each.partition(">=")[0]: each for each in project["dependencies"] + TEST_TOOLS}
    del needed["torch"]
    return needed


def release(version):
    return tuple(map(int, re.match(r"\d+(\.\d+)*", version)[0].split(".")))


def missing(folder):
    """The requirements that neither `folder` nor this Python meets, by name."""

    def is_met(name, requirement):
        found = next(iter(metadata.distributions(name=name, path=[str(folder), *sys.path])), None)
        least, _, bound = requirement.partition(">=")[2].partition(",<")
        return found and release(least) <= release(found.version) < release(bound or "9999")

    return {name: each for name, each in requirements().items() if not is_met(name, each)}


def supply(folder):
    """Install what is missing from the wheels into `folder`. Returns why that cannot be done, or ""."""
    wanted, complaint = missing(folder), ""
    if wanted and WHEELS.is_dir():
        command = [*PIP, "install", "--no-index", "--find-links", WHEELS, "--target", folder]
        done = subprocess.run([*command, *wanted.values()], capture_output=True, text=True, check=False)
        complaint = f"{WHEELS.name} does not supply them:\n{done.stderr}"
        wanted = missing(folder)
    if not wanted:
        return ""
    return (
        f"{sys.executable} lacks {', '.join(wanted.values())}.\n{complaint}"
        f"Install them, or run this where there is a network, and bring {WHEELS.name} along with the tree:\n"
        f"  make gpu-wheels FOR_PYTHON={sys.version_info.major}.{sys.version_info.minor} "
        f"FOR_MACHINE={platform.machine()} PACKAGES='{' '.join(wanted)}'"
    )


def download(python, machine, *names):
    needed = requirements()
    if unknown := set(names) - needed.keys():
        return f"the suite does not need {', '.join(sorted(unknown))}; it needs {', '.join(needed)}"
    tags = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in GLIBC_MINORS)]
    command = [*PIP, "download", "--dest", WHEELS, "--constraint", ROOT / "constraints.txt"]
    command += ["--only-binary=:all:", "--python-version", python, *(f"--platform={tag}" for tag in tags)]
    status = subprocess.run([*command, *(needed[name] for name in names or needed)], check=False).returncode
    if not status:
        sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
        print(f"{WHEELS.name} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB.")
    return status


if __name__ == "__main__":
    sys.exit(download(*sys.argv[1:]))
