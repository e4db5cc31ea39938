"""The types of a connector's keywords, for editors. The values are checked by the config's parser."""

from typing import TypedDict

from pdmesh.config.schema import StagingMode, TransportChoice
from pdmesh.control.keys import Secrets


class TransferOptions(TypedDict, total=False):
    """The keys of `[transfer]`, as keywords. TransferConfig has their defaults and limits."""

    transport: TransportChoice
    lease_seconds: float
    timeout_seconds: float
    silence_seconds: float
    streams: int
    verify: bool
    staging: StagingMode
    staging_mib: float
    force_staging: bool
    gather_mib: float
    rdma_device: str | tuple[str, ...] | None
    rdma_subnet: str | None
    rdma_gid_index: int | None
    rdma_traffic_class: int
    rdma_ports: int | None
    rdma_pkey: int | None
    rdma_service_level: int


class ConnectorOptions(TransferOptions, total=False):
    """Every keyword of Connector, for the callers that pass them on to it."""

    listen: str
    advertise: str | None
    data_port: int
    secret: Secrets
    insecure: bool
    model_id: str
