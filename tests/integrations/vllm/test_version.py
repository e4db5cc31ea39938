"""The check of vLLM's version. tests/vllm tries newer ones."""

import sys
from types import SimpleNamespace

import pytest

import pdmesh
import pdmesh.integrations.vllm


@pytest.mark.parametrize("version", ["0.34.2", "0.4.0", "dev"])
def test_an_older_vllm_is_refused_by_name(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(pdmesh.ConfigError, match=f"needs vLLM 0.35 or newer, and this is vLLM {version}"):
        _ = pdmesh.integrations.vllm.PdmeshConnector


def test_a_newer_vllm_that_lacks_a_module_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="1.0.0"))
    with pytest.raises(pdmesh.ConfigError, match=r"cannot run in vLLM 1\.0\.0: .*vllm\.config"):
        _ = pdmesh.integrations.vllm.PdmeshConnector
