"""A worker's half: it carries out the scheduler's plans on one rank's pool, and holds up no forward pass."""

import logging
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from pdmesh import Error, KVPool, Lease, SyncConnector
from pdmesh.address import Address
from pdmesh.integrations.vllm.cache import pool_blocks
from pdmesh.integrations.vllm.plan import Observations, StepPlan, TokenSpan

log = logging.getLogger(__name__)

# Prefill answers one step before its workers make the offer. A ticket that finds none by then is stale.
OFFER_SECONDS = 5.0
IDLE_WAIT_SECONDS = 0.005  # the longest that an idle step waits for a load, and so delays a new request


class FinishedTransfers(NamedTuple):
    """The requests whose transfers have ended, each reported once. The failed are among the received."""

    sent: set[str]
    received: set[str]
    failed: set[str]


class AdapterWorker:
    """The adapter's state in a vLLM worker: a connector over its rank's pool, with leases and loads."""

    def __init__(self, pool: KVPool, block_size: int, **keywords: Any) -> None:
        """`block_size` is that of vLLM's block tables, and `keywords` are the connector's."""
        self.observations = Observations()
        self._pool = pool
        self._block_size = block_size
        self._keywords = keywords
        self._leases: dict[str, Lease] = {}
        self._loads: dict[str, Future[Any]] = {}
        self._failed_offers: set[str] = set()
        self._connector: SyncConnector | None = None
        self.address = ""
        self.open()

    def open(self) -> None:
        """Open the connector. After `close` it takes the same port, which the scheduler goes on naming."""
        if self._connector:
            return
        listen = Address.parse(self._keywords.get("listen", "127.0.0.1"), default_port=0)
        if self.address and not listen.port:
            listen = listen._replace(port=Address.parse(self.address).port)
        self._connector = SyncConnector(self._pool, **{**self._keywords, "listen": str(listen)})
        self.address = self._connector.address

    def close(self) -> None:
        if self._connector:
            self._connector.close()
            self._connector = None

    def before_forward(self, plan: StepPlan) -> None:
        """Make the plan's offers and releases. They touch no block that this step writes."""
        for span in plan.offers:
            try:
                self._leases[span.request] = self._opened().offer(
                    self._blocks(span), readers=None, key=span.ticket.key
                )
            except Error as error:
                log.warning("could not offer a prompt's KV: %s", error)
                self._failed_offers.add(span.request)
        if self._connector:
            if plan.offers:
                self._connector.flush()
            for ticket in plan.releases:
                self._connector.release(ticket.manifests)  # if that fails, the lease lapses

    def start_loads(self, plan: StepPlan) -> None:
        for span in plan.loads:
            try:
                self._loads[span.request] = self._opened().load(
                    span.ticket.manifests,
                    self._blocks(span),
                    skip=span.tokens.start // self._pool.layout.block_size,
                    offer_timeout=OFFER_SECONDS,
                )
            except Error as error:
                self._loads[span.request] = Future()
                self._loads[span.request].set_exception(error)
        for request in plan.cancels:
            if load := self._loads.get(request):
                load.cancel()

    def wait_for_loads(self) -> None:
        """Wait briefly for a load, in a step with nothing to compute. vLLM would poll, and hog the GIL."""
        if self._loads:
            wait(self._loads.values(), IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def take_finished(self) -> FinishedTransfers:
        """The leases and loads that have ended since the last call. Nothing uses their blocks any more."""
        ended = FinishedTransfers(self._failed_offers, set(), set())
        self._failed_offers = set()
        for request in [request for request, lease in self._leases.items() if lease.outcome]:
            self.observations.add("ended", self._leases.pop(request).outcome)
            ended.sent.add(request)
        for request in [request for request, load in self._loads.items() if load.done()]:
            ended.received.add(request)
            if not self._succeeded(self._loads.pop(request)):
                ended.failed.add(request)
        return ended

    def _succeeded(self, load: Future[Any]) -> bool:
        if load.cancelled():
            return False
        if error := load.exception():
            log.warning("could not load a prompt's KV: %s: %s", type(error).__name__, error)
            self.observations.add("failed", type(error).__name__)
            return False
        done = load.result()
        self.observations.add("loaded", (done.transport, done.nbytes, done.seconds))
        return True

    def _opened(self) -> SyncConnector:
        if not self._connector:
            raise Error("vLLM has put its KV cache to sleep")
        return self._connector

    def _blocks(self, span: TokenSpan) -> list[int]:
        return pool_blocks(span.table, self._block_size, self._pool.layout, span.tokens)
