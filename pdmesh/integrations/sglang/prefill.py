"""Prefill's half: a growing lease for each request, from its arrival until decode has read it or left."""

import asyncio
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pdmesh import Error, InvalidRequest, Lease, Manifest
from pdmesh.address import Address
from pdmesh.integrations.rank import RankConnector
from pdmesh.integrations.sglang.bootstrap import BootstrapClient, RankPlace
from pdmesh.integrations.sglang.pools import Indices, RankPools
from pdmesh.integrations.sglang.room import MetadataRows, Poll, request_key

# SGLang knows an abort from a fault by these words.
ABORTED = "Aborted by AbortReq."
DECODE_LEFT = "Aborted by decode-side abort notification."


@dataclass
class PrefillRank:
    """What the transfers of one of prefill's ranks share."""

    connector: RankConnector
    pools: RankPools
    rows: MetadataRows
    bootstrap: BootstrapClient
    service: Address  # its own server's
    place: RankPlace
    first_stage: str  # the address of the same TP rank in pipeline stage 0
    lease_seconds: float
    timeout_seconds: float  # a load's
    patience_seconds: float  # for decode to have room
    transfers: set["PrefillTransfer"] = field(default_factory=set)
    changed: threading.Event = field(default_factory=threading.Event)

    def wait(self, seconds: float) -> None:
        """Rest until a reader arrives or a lease ends, if either is to come."""
        if self.transfers:
            self.changed.wait(seconds)
            self.changed.clear()

    def count_leases(self) -> None:
        if self.place.leads:
            self.connector.observations.add("leases", len(self.transfers))


class PrefillTransfer:
    """One request on one rank, with the methods of SGLang's sender. Only the scheduler's thread calls them.

    Decode's load is the first that this end hears of it, and decode loads only once it has pages. So the
    reader's arrival is the signal to compute.
    """

    def __init__(self, rank: PrefillRank) -> None:
        self.failure: str | None = None
        self.offered_bytes = 0
        # SGLang sets it if a forward pass may still be writing the next chunk.
        self._next_send_wait_event: Any = None
        self._rank = rank
        self._lease: Lease | None = None
        self._stages: Lease | None = None
        self._pages_left = self._row = 0
        self._sealed = False
        self._why_absent = ""  # why no decode will come, as the bootstrap service last said

    def start(self, request: Any) -> None:
        rank, place = self._rank, self._rank.place
        try:
            key = request_key(request)
            self._announce(key, request)
            connector = rank.connector.opened()
            self._lease = connector.offer({}, ready=False, readers=None, key=key, growing=True)
            # SGLang frees a request in every stage at the word of the first. So that one has a second lease,
            # with no pages, which each later stage releases when its own has ended.
            if place.shape.pp > 1 and not place.pp:
                self._stages = connector.offer(
                    {}, ready=False, readers=place.shape.pp - 1, key=f"{key} stages"
                )
        except Error as error:
            self.fail(error.message)
            return
        rank.transfers.add(self)
        rank.count_leases()
        rank.bootstrap.submit(self._watch(self._lease, key))

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._pages_left, self._row = num_kv_indices, aux_index

    def send(
        self,
        kv_indices: Indices,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        """Offer a chunk. The last one, which may have no pages, brings the state and the row."""
        event, self._next_send_wait_event = self._next_send_wait_event, None
        self._pages_left -= len(kv_indices)
        self._sealed = self._pages_left <= 0
        if self.failure or not (lease := self._lease) or lease.outcome:
            return
        pools = self._rank.pools
        blocks = pools.blocks(kv_indices, state_indices)
        self.offered_bytes += pools.nbytes(blocks)
        after = event if pools.on_gpu else None  # a CPU's forward pass has ended when it returns
        try:
            lease.extend(blocks)
            if self._sealed:
                lease.attach(self._rank.rows.read(self._row))
                lease.seal(after=after)
            else:
                lease.mark_ready(after=after)
        except Error as error:
            self.fail(error.message)

    def poll(self) -> Poll:
        if not self.failure and (why := self._fault()):
            self.fail(why)
        if self.failure or not (lease := self._lease):
            return Poll.FAILED
        if not self._sealed:
            # A rank that decode has no need of is released at once, and still follows the others.
            return Poll.WAITING_FOR_INPUT if lease.arrived else Poll.BOOTSTRAPPING
        ended = all(each.outcome == "released" for each in self._leases()) and not lease.declined
        return Poll.SUCCESS if ended else Poll.TRANSFERRING

    poll_pp_consensus = poll_pp_release = poll

    def abort(self) -> None:
        self.fail(ABORTED)

    def failed_by_requested_abort(self) -> bool:
        return self.failure in (ABORTED, DECODE_LEFT)

    def fail(self, why: str) -> None:
        self.failure = self.failure or why
        self.clear()

    def clear(self) -> None:
        """SGLang reuses the pages next, so return only once no read of them can be confirmed."""
        for lease in self._leases():
            if not lease.outcome:
                lease.cancel()
                lease.wait_sync()
        if self._lease and self in self._rank.transfers:
            self._rank.transfers.remove(self)
            self._rank.connector.observations.add("ended", self._lease.outcome)
            self._rank.count_leases()

    def _leases(self) -> list[Lease]:
        return [lease for lease in (self._lease, self._stages) if lease]

    def _fault(self) -> str | None:
        if not (lease := self._lease):
            return "the request was never offered"
        if lease.declined:
            return DECODE_LEFT
        for outcome in (each.outcome for each in self._leases()):
            if outcome == "cancelled":
                return "the lease was revoked"
            if outcome == "expired" and lease.arrived:
                return f"the lease has lapsed: decode was silent for {self._rank.lease_seconds:g} s"
            if outcome == "expired":
                return self._why_absent or f"decode did not come within {self._rank.patience_seconds:g} s"
        return None

    def _announce(self, key: str, request: Any) -> None:
        """See that decode can tell which DP rank has the request."""
        place = self._rank.place
        if place.shape.dp == 1 or request.disagg_prefill_dp_rank is not None:
            return
        if not place.shape.dp_by_room:
            if place.leads:
                self._rank.bootstrap.place(self._rank.service, key, place.dp)
        elif request.bootstrap_room % place.shape.dp != place.dp:
            raise InvalidRequest(
                f"the request went to DP rank {place.dp}, which its bootstrap_room does not name: "
                "set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 on prefill"
            )

    async def _watch(self, lease: Lease, key: str) -> None:
        """Follow the lease on the bootstrap client's thread: SGLang polls only between forward passes."""
        rank = self._rank
        renewing = asyncio.create_task(self._renew(lease, key))
        try:
            await lease.wait_for_reader()
            rank.changed.set()
            await lease.wait()
            if rank.place.pp:
                rank.connector.release([Manifest(address=rank.first_stage, key=f"{key} stages")])
            if self._stages:
                await self._stages.wait()
            rank.changed.set()
        finally:
            renewing.cancel()

    async def _renew(self, lease: Lease, key: str) -> None:
        """Keep the leases open while no reader does, and one may yet come."""
        rank, began = self._rank, time.monotonic()
        pause = rank.lease_seconds / 4
        while (waited := time.monotonic() - began) < rank.patience_seconds + rank.timeout_seconds:
            if (
                not (lease.arrived or self._why_absent)
                and waited + rank.lease_seconds < rank.patience_seconds
            ):
                lease.renew()
            if self._stages:
                self._stages.renew()
            await asyncio.sleep(pause)
            if rank.place.leads and not lease.arrived:  # its failure is that of every rank
                self._why_absent = await rank.bootstrap.why_absent(rank.service, key, pause)
