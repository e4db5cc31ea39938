"""Decode's half: one load for each request, from the moment that it has pages."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from pdmesh import Error, Loaded, Manifest
from pdmesh.address import Address
from pdmesh.integrations.rank import RankConnector, failed_future
from pdmesh.integrations.sglang.bootstrap import BootstrapClient
from pdmesh.integrations.sglang.options import BackendOptions
from pdmesh.integrations.sglang.pools import Indices, RankPools
from pdmesh.integrations.sglang.prefill import ABORTED
from pdmesh.integrations.sglang.room import MetadataRows, Poll, request_key


@dataclass
class DecodeRank:
    """What the transfers of one of decode's ranks share."""

    connector: RankConnector
    pools: RankPools
    rows: MetadataRows
    bootstrap: BootstrapClient
    options: BackendOptions
    loads: set[Future[Loaded]] = field(default_factory=set)

    def wait(self, seconds: float) -> None:
        """Rest until a load ends, if any is running."""
        if self.loads:
            wait(self.loads, seconds, FIRST_COMPLETED)


class DecodeTransfer:
    """One request on one rank, with the methods of SGLang's receiver. Only the scheduler's thread calls them.

    It reports a failure only once nothing writes to the request's pages.
    """

    def __init__(self, rank: DecodeRank) -> None:
        self.failure: str | None = None
        self.conclude_state: Poll | None = None
        self._rank = rank
        self._key = ""
        self._service: Address | None = None
        self._tokens = self._row = 0
        self._owners: Future[list[str]] = failed_future(Error("the request was never looked up"))
        self._load: Future[Loaded] | None = None

    def start(self, request: Any, bootstrap_address: str) -> None:
        rank = self._rank
        self._tokens = len(request.origin_input_ids)
        try:
            self._key = request_key(request)
            service = Address.parse(bootstrap_address)
            rank.options.prefill_hosts.check(service)
            self._service = service
            self._owners = rank.bootstrap.owners(
                service,
                self._key,
                request.bootstrap_room,
                request.disagg_prefill_dp_rank,
                rank.options.offer_seconds,
            )
        except Error as error:
            self._owners = failed_future(error)

    def init(self, prefill_dp_rank: int) -> None:
        """`start` has found the DP rank. SGLang would ask for it over HTTP, with no secret."""

    def send_metadata(
        self,
        kv_indices: Indices,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self.failure:
            return
        rank, self._row = self._rank, aux_index
        self._load = rank.connector.load(
            self._manifests(),
            rank.pools.blocks(kv_indices, state_indices),
            skip=rank.pools.skips(decode_prefix_len or 0, self._tokens),
            offer_timeout=rank.options.offer_seconds,
            after=None,  # SGLang names pages only once no forward pass writes to them
        )
        rank.loads.add(self._load)

    def poll(self) -> Poll:
        if self.conclude_state is not None:
            return self.conclude_state
        if self._load:
            if not self._load.done():
                return Poll.TRANSFERRING
            self._conclude(self._load)
        elif not self._owners.done():
            return Poll.BOOTSTRAPPING
        elif error := self._owners.exception():
            self._rank.connector.observations.add("failed", type(error).__name__)
            self.fail(_described(error))
        return Poll.WAITING_FOR_INPUT if self.conclude_state is None else self.conclude_state

    def abort(self) -> None:
        self.fail(ABORTED)

    def fail(self, why: str) -> None:
        """Give the request up, and tell prefill. It does not wait."""
        if self.failure:
            return
        self.failure = why
        if self._load and self.conclude_state is None:
            self._load.cancel()  # which releases the leases
            return
        self.conclude_state = Poll.FAILED
        if not self._load:
            self._owners.add_done_callback(self._decline)

    def clear(self) -> None:
        """SGLang reuses the pages next, so return only once nothing writes to them."""
        if self.conclude_state is None:
            self.abort()
        if self._load:
            wait([self._load])
            self.poll()
            self._rank.loads.discard(self._load)

    def _conclude(self, load: Future[Loaded]) -> None:
        if not self._rank.connector.succeeded(load):
            self.failure = self.failure or (ABORTED if load.cancelled() else _described(load.exception()))
            if self._service and not load.cancelled():
                self._rank.bootstrap.give_up(self._service, self._key, self.failure)
        elif not self.failure:
            try:
                self._rank.rows.write(self._row, load.result().attachment)
            except Error as error:
                self.failure = _described(error)
        self.conclude_state = Poll.FAILED if self.failure else Poll.SUCCESS

    def _decline(self, owners: Future[list[str]]) -> None:
        if not (owners.cancelled() or owners.exception()):
            self._rank.connector.release(self._manifests())

    def _manifests(self) -> list[Manifest]:
        return [Manifest(address=address, key=self._key) for address in self._owners.result()]


def _described(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"
