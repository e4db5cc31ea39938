"""The shape of the source tree, which keeps it easy to find one's way in."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "pdmesh"
MAX_MODULES = 15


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


def test_every_module_has_a_docstring(modules):
    assert [str(path) for path, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_every_class_of_four_methods_has_a_docstring(classes):
    def methods(node):
        return sum(isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) for member in node.body)

    bare = [
        f"{path}: {node.name}" for path, node in classes if methods(node) >= 4 and not ast.get_docstring(node)
    ]
    assert bare == []
