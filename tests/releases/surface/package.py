"""The imported package: its metadata, and its modules, whatever they are called."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import pkgutil
import sys
import tomllib
import types
from pathlib import Path
from unittest.mock import MagicMock

import pdmesh

TREE = Path(pdmesh.__file__).parent.parent


def project():
    """The tree's own metadata. What is installed may be another tree's."""
    return tomllib.loads((TREE / "pyproject.toml").read_text())["project"]


def import_all():
    """Every module whose dependencies are installed."""
    modules = []
    for found in pkgutil.walk_packages(pdmesh.__path__, "pdmesh."):
        if not found.name.endswith("__main__"):
            try:
                modules.append(importlib.import_module(found.name))
            except ModuleNotFoundError as error:
                if error.name.startswith("pdmesh"):
                    raise
    return modules


@contextlib.contextmanager
def stubbed(library):
    """Let pdmesh import a library that is not installed, and yield the mock behind its objects' attributes.

    Afterwards the stubs are forgotten, and so is every module of pdmesh that was first imported meanwhile.
    """
    import_all()
    before, attributes = set(sys.modules), MagicMock()

    class StubType(type):
        def __getattr__(cls, name):
            return getattr(attributes, name)

    class Stub(metaclass=StubType):
        def __init__(self, *args, **kwargs):
            pass

        def __getattr__(self, name):
            return getattr(attributes, name)

    class StubModule(types.ModuleType):
        def __getattr__(self, name):
            is_class = name[0].isupper() and not name.startswith("IBV_")
            return StubType(name, (Stub,), {}) if is_class else getattr(attributes, name)

    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            if name.partition(".")[0] == library:
                return importlib.machinery.ModuleSpec(name, self, is_package=True)
            return None

        def create_module(self, spec):
            return StubModule(spec.name)

        def exec_module(self, module):
            pass

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield attributes
    finally:
        sys.meta_path.remove(finder)
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in (library, "pdmesh"):
                del sys.modules[name]
                parent, _, child = name.rpartition(".")
                if parent in before:
                    vars(sys.modules[parent]).pop(child, None)
