"""The inputs of a load: what all loads into a connector share, and what one caller has asked for."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pdmesh.config.schema import TransferConfig
from pdmesh.connector.protocol import Ready
from pdmesh.connector.ranks import Layouts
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
    # The latest releases that were sent one way, by lease. Their owners may have yet to hear of them.
    released: OrderedDict[str, bytes] = field(default_factory=OrderedDict)
    short_loads: Iterator[int] = field(default_factory=itertools.count)  # their ids


class RelayedNotices:
    """The Ready notices of a lone pool's lease, from a load's caller, in place of a `follow` call.

    Each covers those before it, so only the last is kept.
    They never end or fail: the caller, who has the call that carries them, cancels the load when that fails.
    """

    def __init__(self) -> None:
        self._latest: Ready | None = None
        self._changed = asyncio.Event()

    def put(self, notice: Ready) -> None:
        self._latest = notice
        self._changed.set()

    async def follow(self) -> AsyncGenerator[Ready, None]:
        """Yield the latest notice, and then each newer one. A load asks again on each link."""
        while True:
            self._changed.clear()
            if self._latest:
                yield self._latest
            await self._changed.wait()


class LoadSpec(NamedTuple):
    """The checked arguments of one load, which hold for each of its manifests. They name every group."""

    skip: Mapping[str, int]
    into: Mapping[str, Blocks]
    nbytes: int
    deadline: float  # on the loop's clock
    offer_timeout: float | None
    notices: RelayedNotices | None = None  # only for one manifest, of a lone pool
