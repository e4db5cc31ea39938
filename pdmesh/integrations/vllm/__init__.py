"""pdmesh as vLLM's KV connector: see docs/embed/vllm.md. Only `adapter` and `metrics` import vLLM."""

from typing import TYPE_CHECKING

from pdmesh.errors import ConfigError

if TYPE_CHECKING:
    from pdmesh.integrations.vllm.adapter import PdmeshConnector

__all__ = ["PdmeshConnector"]

_RELEASE = "0.35"


def __getattr__(name: str) -> object:
    """The version is checked before the adapter is imported, which under another vLLM may fail anywhere."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm import __version__

    if __version__.split(".")[:2] != _RELEASE.split("."):
        raise ConfigError(f"PdmeshConnector needs vLLM {_RELEASE}, and this is vLLM {__version__}")
    from pdmesh.integrations.vllm.adapter import PdmeshConnector

    return PdmeshConnector
