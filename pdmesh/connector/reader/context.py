"""The inputs of a load: what all loads into a connector share, and what one caller has asked for."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pdmesh.config.schema import TransferConfig
from pdmesh.connector.ranks import Layouts
from pdmesh.connector.reader.notices import RelayedNotices
from pdmesh.connector.reader.owners import RemoteOwners
from pdmesh.control.endpoint import Endpoint
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool


@dataclass(frozen=True)
class ReaderContext:
    """The state that all the loads into one connector's pools share."""

    pools: Mapping[str, KVPool]
    layouts: Layouts
    endpoint: Endpoint
    owners: RemoteOwners
    config: TransferConfig
    bytes_read: dict[str, int]  # by transport
    # The latest leases that were released one way. Their owners may have yet to hear of it.
    released: OrderedDict[str, None] = field(default_factory=OrderedDict)
    short_loads: Iterator[int] = field(default_factory=itertools.count)  # their ids


@dataclass(frozen=True)
class LoadSpec:
    """The checked arguments of one load, which hold for each of its manifests. They name every group."""

    skip: Mapping[str, int]
    into: Mapping[str, Blocks]
    nbytes: int
    deadline: float  # on the loop's clock
    offer_timeout: float | None
    notices: RelayedNotices | None = None  # only for one manifest, of a lone pool
