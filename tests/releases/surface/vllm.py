"""The connector that vLLM is told to import, its options and its metrics, over a stub of vLLM."""

import contextlib
import logging
import pkgutil
import re
from unittest import mock

import msgspec

import pdmesh
from tests.releases.surface.package import TREE, stubbed

ENTRY_POINT = "pdmesh.integrations.vllm:PdmeshConnector"
OPTIONS = {
    "listen": "127.0.0.1",
    "advertise": "127.0.0.1",
    "data_port": 0,
    "model_id": "a",
    "secret_file": None,
}


def connector(request):
    found = {}
    with stubbed("vllm") as inherited, _logging_restored():
        inherited.__version__ = _tested_version()
        cls = pkgutil.resolve_name(ENTRY_POINT)
        found[f"class {ENTRY_POINT}"] = {"name": cls.__name__}

        def refuses(option, value):
            inherited._kv_transfer_config.kv_connector_extra_config = {option: value}
            config = mock.MagicMock(kv_transfer_config=inherited._kv_transfer_config)
            try:
                cls(config, mock.MagicMock(), mock.MagicMock())
            except Exception as error:  # it reads its options, and later trips over the stubs
                return isinstance(error, pdmesh.ConfigError) and option in str(error)
            return False

        assert refuses("no_such_option", 1), "the connector did not get as far as its options"
        options = OPTIONS | msgspec.to_builtins(pdmesh.Config())["transfer"]
        found |= {f"option {name}": {} for name, value in options.items() if not refuses(name, value)}

        cls.build_prom_metrics(*(mock.MagicMock() for _ in range(4)))
        for kind in ("counter", "gauge", "histogram"):
            for call in getattr(inherited, f"_{kind}_cls").call_args_list:
                found[f"metric {call.kwargs['name']}"] = {"type": kind, "labels": call.kwargs["labelnames"]}
    return found


def _tested_version():
    """The connector refuses any other."""
    pins = "\n".join(file.read_text() for file in (TREE / "tests").rglob("requirements.txt"))
    return re.search(r"^vllm==(\S+)", pins, re.MULTILINE)[1]


@contextlib.contextmanager
def _logging_restored():
    """The connector sends pdmesh's log to vLLM's."""
    log = logging.getLogger("pdmesh")
    level = log.level
    with mock.patch.multiple(log, handlers=list(log.handlers), propagate=log.propagate, parent=log.parent):
        try:
            yield
        finally:
            log.setLevel(level)
