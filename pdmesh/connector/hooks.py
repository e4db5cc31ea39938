"""What the pytest plugin needs to stage faults in a connector. None of it is public."""

import asyncio
from collections.abc import Awaitable, Callable

from pdmesh.connector.connector import Connector
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.sync import SyncConnector


def connector_of(sync: SyncConnector) -> Connector:
    return sync._connector


def loop_of(connector: Connector) -> asyncio.AbstractEventLoop:
    return connector._core.loop


def lapse(connector: Connector, lease: Lease) -> None:
    """On the connector's loop: end the lease now, as "expired", unless it has ended."""
    connector._core.owner.end(lease._offer.term, "expired")


def gate_reads(connector: Connector, gate: Callable[[], Awaitable[None]]) -> None:
    """Once the connector is open: every slice awaits `gate()` before it is read, on any transport."""
    connector._core._reader.target.gates.append(gate)
