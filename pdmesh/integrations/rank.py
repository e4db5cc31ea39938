"""One rank's connector inside an engine, which never makes the engine's step fail or wait for a peer."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from pdmesh import Error, Loaded, Manifest, SyncConnector
from pdmesh.address import Address
from pdmesh.connector.arguments import BlockLists, Pools
from pdmesh.integrations.metrics import Observations

log = logging.getLogger(__name__)

# The longest that an engine's idle step waits for a transfer, and so delays a new request.
IDLE_WAIT_SECONDS = 0.005


class RankConnector:
    """A SyncConnector that closes while its engine's cache sleeps, and counts how its loads end."""

    def __init__(self, pools: Pools, observations: Observations, **keywords: Any) -> None:
        """`keywords` are the connector's."""
        self.observations = observations
        self.connector: SyncConnector | None = None
        self.address = ""
        self._pools = pools
        self._keywords = keywords
        self.open()

    def open(self) -> None:
        """Open the connector. After `close` it takes the same port, which peers go on naming."""
        if self.connector:
            return
        listen = Address.parse(self._keywords.get("listen", "127.0.0.1"), default_port=0)
        if self.address and not listen.port:
            listen = listen._replace(port=Address.parse(self.address).port)
        self.connector = SyncConnector(self._pools, **{**self._keywords, "listen": str(listen)})
        self.address = self.connector.address

    def close(self) -> None:
        connector, self.connector = self.connector, None
        if connector:
            connector.close()

    def opened(self) -> SyncConnector:
        if not (connector := self.connector):
            raise Error("the engine has put its KV cache to sleep")
        return connector

    def load(self, manifests: Sequence[Manifest], into: BlockLists, **options: Any) -> Future[Loaded]:
        """Start a load. One that cannot start is a future that has failed."""
        try:
            return self.opened().load(manifests, into, **options)
        except Error as error:
            return failed_future(error)

    def release(self, manifests: Sequence[Manifest]) -> None:
        """Decline offers. If that fails, their leases lapse."""
        if connector := self.connector:
            connector.release(manifests)

    def succeeded(self, load: Future[Loaded]) -> bool:
        """Count a load that has ended, and log why it failed. Call it once for each."""
        if load.cancelled():
            return False
        if error := load.exception():
            log.warning("could not load a prompt's KV: %s: %s", type(error).__name__, error)
            self.observations.add("failed", type(error).__name__)
            return False
        done = load.result()
        # On a GPU, shm and tcp are always staged, so only RDMA is told apart.
        kind = "loaded staged" if done.staged and done.transport == "rdma" else "loaded"
        self.observations.add(kind, (done.transport, done.nbytes, done.seconds))
        return True


def failed_future(error: Error) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future
