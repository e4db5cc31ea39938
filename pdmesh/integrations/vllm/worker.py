"""A worker's half: it carries out the scheduler's plans on one rank's pools, and holds up no forward pass."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from pdmesh import Error, InvalidRequest, Lease
from pdmesh.data.device import After
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.rank import IDLE_WAIT_SECONDS, RankConnector, failed_future
from pdmesh.integrations.vllm.plan import DecodePlan, PrefillPlan, RequestBlocks
from pdmesh.integrations.vllm.pools import GroupPool
from pdmesh.integrations.vllm.rooms.leases import RoomLeases
from pdmesh.integrations.vllm.rooms.report import RankResult
from pdmesh.integrations.vllm.steps import StepEvents
from pdmesh.integrations.vllm.ticket import SealedTicket

log = logging.getLogger(__name__)

# An offer precedes its ticket, so one that is not found in this time is stale. If the ticket says that its
# offer is pending, the wait lasts as long as prefill lives, within the load's own time-out.
OFFER_SECONDS = 5.0


class FinishedTransfers(NamedTuple):
    """The requests whose transfers have ended, each reported once. The failed are among the received."""

    sent: set[str]
    received: set[str]
    failed: set[str]


class AdapterWorker:
    """The adapter's state in a vLLM worker: a connector over its rank's pools, with leases and loads."""

    def __init__(self, pools: Mapping[str, GroupPool], observations: Observations, **keywords: Any) -> None:
        """`keywords` are the connector's. A uniform model's one pool has an empty name."""
        self._pools = pools
        self._uniform = pools.get("")
        self._observations = observations
        self._leases: dict[str, Lease] = {}
        self._held: set[str] = set()  # the requests whose leases vLLM waits for
        self._holds: dict[SealedTicket, contextlib.ExitStack] = {}
        self._loads: dict[str, Future[Any]] = {}
        self._load_starts: dict[str, float] = {}
        self._results: list[RankResult] = []
        self._ended_rooms: list[str] = []
        groups = {name: each.pool for name, each in pools.items()}
        self._rank = RankConnector(groups.get("", groups), observations, **keywords)
        self._rooms = RoomLeases(self._rank)
        self.address = self._rank.address
        self._device = next(iter(groups.values())).device
        self._steps = StepEvents(self._device)

    def open(self) -> None:
        if not self._rank.connector:
            self._rank.open()
            self._steps = StepEvents(self._device)

    def close(self) -> None:
        self._rank.close()
        self._holds.clear()

    def before_forward(self, prefill: PrefillPlan, decode: DecodePlan) -> None:
        """Do all that touches no block of this step, so that none of it waits for the step's kernels."""
        reported = self._steps.last_reported()
        for request in prefill.withdrawals:
            if lease := self._leases.pop(request, None):
                lease.cancel()
        for key in prefill.rooms.revocations:
            self._rooms.revoke(key)
        for key in prefill.rooms.refusals:
            self._rooms.refuse(key, [] if self._uniform else {})
        self._offer(prefill.offers, reported)
        if prefill.offers:
            self._flush()
        self._held.update(prefill.held)
        for ticket in decode.holds:
            if self._rank.connector and ticket not in self._holds:
                self._holds[ticket] = contextlib.ExitStack()
                self._holds[ticket].enter_context(self._rank.connector.hold(ticket.manifests))
        for ticket in decode.releases:
            self._end_hold(ticket)
            self._rank.release(ticket.manifests)
        for load in decode.loads:
            self._end_hold(load.ticket)
            after: After = "stream" if load.request in decode.overwritten else reported
            self._load_starts[load.request] = time.perf_counter()
            self._loads[load.request] = self._load(load, after)
        for request in decode.failures:
            self._loads[request] = failed_future(
                InvalidRequest("vLLM asked for other blocks than prefill offers")
            )
        for request in decode.cancels:
            if running := self._loads.get(request):
                running.cancel()

    def forward_queued(self) -> None:
        """Call it straight behind a forward pass, before any sampling."""
        self._steps.forward_queued()

    def after_forward(self, prefill: PrefillPlan) -> None:
        """Call it behind every step's last kernel, a drafter's included."""
        end = self._steps.step_queued()
        self._offer(prefill.early_offers, end)
        for growth in prefill.rooms.growth:
            self._rooms.grow(growth, self._addressed(growth.more)[0], end)
        if prefill.early_offers or prefill.rooms.growth:
            self._flush()

    def wait_for_loads(self) -> None:
        """Wait briefly for a load, in a step with nothing to compute. vLLM would poll, and hog the GIL."""
        if self._loads:
            wait(self._loads.values(), IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def take_finished(self) -> FinishedTransfers:
        """The leases and loads that have ended since the last call. Nothing uses their blocks any more."""
        ended = FinishedTransfers(set(), set(), set())
        for request in self._held:
            lease = self._leases.get(request)  # there is none if the offer failed
            if not lease or lease.outcome:
                ended.sent.add(request)
            if lease and request in ended.sent:
                self._observations.add("ended", self._leases.pop(request).outcome)
        self._held -= ended.sent
        # Here, because vLLM may take the statistics before the news, and there may be no step after this one.
        self._ended_rooms += self._rooms.take_ended()
        for request in [request for request, load in self._loads.items() if load.done()]:
            ended.received.add(request)
            load, now = self._loads.pop(request), time.perf_counter()
            self._results.append(RankResult.of(request, load, now - self._load_starts.pop(request, now)))
            if not self._rank.succeeded(load):
                ended.failed.add(request)
        return ended

    def take_news(self) -> tuple[list[RankResult], list[str]]:
        """What else `take_finished` has found: the loads' results, and the keys of rooms' ended leases."""
        news = self._results, self._ended_rooms
        self._results, self._ended_rooms = [], []
        return news

    def _offer(self, offers: Sequence[RequestBlocks], after: After) -> None:
        for offer in offers:
            try:
                blocks, _ = self._addressed(offer)
                self._leases[offer.request] = self._rank.opened().offer(
                    blocks, readers=None, key=offer.ticket.key, after=after
                )
            except Error as error:
                log.warning("could not offer a prompt's KV: %s", error)

    def _flush(self) -> None:
        if self._rank.connector:
            self._rank.connector.flush()

    def _load(self, load: RequestBlocks, after: After) -> Future[Any]:
        into, skip = self._addressed(load)
        wait = OFFER_SECONDS if load.wait is None and not load.ticket.pending else load.wait
        return self._rank.load(load.ticket.manifests, into, skip=skip, offer_timeout=wait, after=after)

    def _end_hold(self, ticket: SealedTicket) -> None:
        if hold := self._holds.pop(ticket, None):
            hold.close()

    def _addressed(self, moved: RequestBlocks) -> tuple[Any, Any]:
        """The pools' blocks, and how many of the offer's come before them, as the connector takes both."""
        if only := self._uniform:
            # It ends with the kernel's last block, so that peers may differ in the size of vLLM's.
            skip = moved.slices[0].skip * only.parts
            stop = -(-moved.tokens // only.pool.layout.block_size)
            return only.blocks(moved.slices[0])[: stop - skip], skip
        blocks = {name: each.blocks(moved.slices[each.table]) for name, each in self._pools.items()}
        return blocks, {
            name: moved.slices[each.table].skip * each.parts for name, each in self._pools.items()
        }
