"""Settings: `Config` and its sections. `schema` defines them; `sources` reads files, variables and flags."""

from pdmesh.config.schema import (
    CacheConfig,
    Config,
    EventsConfig,
    LogConfig,
    ModelConfig,
    NodeConfig,
    RoutingConfig,
    SchedulerConfig,
    SecurityConfig,
    TransferConfig,
)
from pdmesh.config.sim import SimConfig

__all__ = [
    "CacheConfig",
    "Config",
    "EventsConfig",
    "LogConfig",
    "ModelConfig",
    "NodeConfig",
    "RoutingConfig",
    "SchedulerConfig",
    "SecurityConfig",
    "SimConfig",
    "TransferConfig",
]
