"""The shape of the source tree, which keeps it easy to find one's way in."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "pdmesh"
MAX_MODULES = 15
# All of torch's GPU interface but what concerns only hardware or memory, and streams' and events' methods.
TOUCHES_A_DEVICE = re.compile(
    r"torch\.(cuda|accelerator)\."
    r"(?!(is_available|device_count|get_device_\w+|mem_get_info|memory_snapshot|ipc_collect)$)\w+"
    r"|torch\.(Stream|Event|get_device_module)"
    r"|.*\.(synchronize|wait_stream|wait_event|record_event|record_stream)"
    r"|(.*\.)?pin_memory"
)


@pytest.fixture(scope="module")
def modules():
    return {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


@pytest.fixture(scope="module")
def classes(modules):
    return [
        (path, node)
        for path, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]


def test_no_folder_has_too_many_modules(modules):
    folders = defaultdict(list)
    for path in modules:
        folders[path.parent].append(path.name)
    assert {folder: names for folder, names in folders.items() if len(names) > MAX_MODULES} == {}


def test_no_two_classes_share_a_name(classes):
    homes = defaultdict(list)
    for path, node in classes:
        homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def _names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.keyword):
            yield node.arg or ""
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_one_module_touches_streams_events_pinned_memory_and_the_threads_device(modules):
    found = {
        str(path): names
        for path, tree in modules.items()
        if (names := set(filter(TOUCHES_A_DEVICE.fullmatch, _names_used(tree))))
    }
    assert found.pop("data/device.py")
    assert found == {}


def test_every_module_has_a_docstring(modules):
    assert [str(path) for path, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_every_class_of_four_methods_has_a_docstring(classes):
    def methods(node):
        return sum(isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) for member in node.body)

    bare = [
        f"{path}: {node.name}" for path, node in classes if methods(node) >= 4 and not ast.get_docstring(node)
    ]
    assert bare == []
