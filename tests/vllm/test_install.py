"""pdmesh beside vLLM."""

import pytest

from tests.beside import pip_would_install, refused_pins, unmet_requirements

pytestmark = pytest.mark.vllm


def test_the_environment_has_versions_that_vllm_asks_for():
    """Otherwise the next test would show nothing about vLLM's own. A CPU build stands in for its torch."""
    assert unmet_requirements("vllm", "torch") == []


def test_pip_would_install_nothing_but_pdmesh():
    assert pip_would_install() == ["pdmesh"]


def test_pdmesh_admits_the_versions_that_vllm_pins():
    assert refused_pins("vllm") == []
