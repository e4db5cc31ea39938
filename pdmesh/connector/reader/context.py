"""The inputs of a load: what all loads into a pool share, and what one caller has asked for."""

from dataclasses import dataclass

from pdmesh.config.schema import TransferConfig
from pdmesh.connector.reader.owners import RemoteOwners
from pdmesh.control.endpoint import Endpoint
from pdmesh.data.memory import Memory
from pdmesh.data.plan import Blocks
from pdmesh.layout import KVLayout


@dataclass(frozen=True)
class ReaderContext:
    """The state that all the loads into one pool share."""

    layout: KVLayout
    memory: Memory
    endpoint: Endpoint
    owners: RemoteOwners
    config: TransferConfig
    bytes_read: dict[str, int]  # by transport


@dataclass(frozen=True)
class LoadSpec:
    """The checked arguments of one load, which hold for each of its manifests."""

    skip: int
    into: Blocks
    deadline: float  # on the loop's clock
    offer_timeout: float | None
