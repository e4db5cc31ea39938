"""The check of vLLM's version."""

import sys
from types import SimpleNamespace

import pytest

import pdmesh
import pdmesh.integrations.vllm


@pytest.mark.parametrize("version", ["0.34.2", "0.350.0", "1.35.0", "dev"])
def test_another_vllm_is_refused_by_name(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(pdmesh.ConfigError, match=f"needs vLLM 0.35, and this is vLLM {version}"):
        _ = pdmesh.integrations.vllm.PdmeshConnector
