"""Prefill/decode disaggregation for LLM serving.

Names are imported on first use, so that `import pdmesh` loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pdmesh.errors import (
    ConfigError,
    EngineError,
    Error,
    InvalidRequest,
    LeaseLost,
    Mismatch,
    NotFound,
    Overloaded,
    ProtocolError,
    Timeout,
    TransferError,
    Unauthorized,
    Unavailable,
)

if TYPE_CHECKING:
    from pdmesh.config import Config
    from pdmesh.connector.connector import Connector
    from pdmesh.connector.manifest import Manifest
    from pdmesh.connector.owner.lease import Lease
    from pdmesh.connector.sync import SyncConnector
    from pdmesh.data.pool import KVPool
    from pdmesh.launch.embed import Node, Router
    from pdmesh.launch.loopback import loopback
    from pdmesh.layout import KVLayout
    from pdmesh.mesh.client.client import Client

__all__ = [
    "Client",
    "Config",
    "ConfigError",
    "Connector",
    "EngineError",
    "Error",
    "InvalidRequest",
    "KVLayout",
    "KVPool",
    "Lease",
    "LeaseLost",
    "Manifest",
    "Mismatch",
    "Node",
    "NotFound",
    "Overloaded",
    "ProtocolError",
    "Router",
    "SyncConnector",
    "Timeout",
    "TransferError",
    "Unauthorized",
    "Unavailable",
    "loopback",
]

_HOMES = {
    "Client": "mesh.client.client",
    "Config": "config",
    "Connector": "connector.connector",
    "KVLayout": "layout",
    "KVPool": "data.pool",
    "Lease": "connector.owner.lease",
    "Manifest": "connector.manifest",
    "Node": "launch.embed",
    "Router": "launch.embed",
    "SyncConnector": "connector.sync",
    "loopback": "launch.loopback",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'pdmesh' has no attribute {name!r}")
    return getattr(import_module(f"pdmesh.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
