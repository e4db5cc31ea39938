"""pdmesh as vLLM's KV connector: see docs/embed/vllm.md. Only `adapter` and `metrics` import vLLM."""

from typing import TYPE_CHECKING

from pdmesh.integrations.vllm.version import load_adapter

if TYPE_CHECKING:
    from pdmesh.integrations.vllm.adapter import PdmeshConnector

__all__ = ["PdmeshConnector"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_adapter()
