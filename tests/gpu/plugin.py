"""The pytest plugin of a part's process: it picks the GPU's tests, and writes down each event as it happens.

So nothing is lost if the process dies, and the next one goes on from the same file of events.
"""

import json
from pathlib import Path

import pytest
import torch

from tests.gpu.real import REAL_GPU


def pytest_addoption(parser):
    parser.addoption("--events", type=Path)
    parser.addoption("--twice", action="store_true")


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config.getoption("events")))


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("twice") and "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", ["idle", "busy"], indirect=True)


def takes_gpu(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "gpu" in item.fixturenames or any(isinstance(each, str) and each == "gpu" for each in parameters)


def is_for_hardware(item):
    return takes_gpu(item) and not item.get_closest_marker("lazy_gpu_only")


class Recorder:
    """The writer of the events that `tests.gpu.results` reads."""

    def __init__(self, path):
        self._path = path

    def _write(self, kind, test, text=""):
        with self._path.open("a") as file:
            print(json.dumps([kind, test, text]), file=file)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write("failed", report.nodeid, report.longreprtext)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        events = map(json.loads, self._path.read_text().splitlines())
        begun = {test for kind, test, _ in events if kind == "began"}
        items[:] = [item for item in items if is_for_hardware(item) and item.nodeid not in begun]
        for item in items:
            self._write("found", item.nodeid)

    def pytest_runtest_logstart(self, nodeid):
        self._write("began", nodeid)

    def pytest_runtest_logreport(self, report):
        if not report.passed:  # a skip too
            self._write("failed", report.nodeid, f"{report.longreprtext}\n{report.caplog}".strip())
        if report.when == "teardown":
            for kind, text in report.user_properties:
                self._write(kind, report.nodeid, text)
            self._write("ended", report.nodeid)

    def pytest_runtest_logfinish(self):
        """After a kernel's fault, every CUDA call in the process fails. The rest get a new one."""
        if REAL_GPU:
            try:
                torch.cuda.synchronize(REAL_GPU)
            except RuntimeError:
                pytest.exit("the CUDA context is lost")
