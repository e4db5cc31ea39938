"""Prefill's growing offers, in a worker."""

import contextlib
import logging
from typing import Any

from pdmesh import Error, Lease
from pdmesh.data.device import After
from pdmesh.integrations.rank import RankConnector
from pdmesh.integrations.vllm.plan import OfferGrowth

log = logging.getLogger(__name__)


class RoomLeases:
    """One rank's leases for a RoomScheduler, by key. Each offer's end is reported exactly once."""

    def __init__(self, rank: RankConnector) -> None:
        self._rank = rank
        self._leases: dict[str, Lease] = {}
        self._failed: list[str] = []  # the offers that could not be made

    def grow(self, growth: OfferGrowth, blocks: Any, after: After) -> None:
        """Add `blocks`, which are written once `after` has passed. A lease that has ended stays ended."""
        key = growth.more.ticket.key
        try:
            if growth.first:
                # A prompt of one step gets a plain lease, which is confirmed without a call.
                self._leases[key] = self._rank.opened().offer(
                    blocks, readers=None, key=key, growing=not growth.last, after=after
                )
            elif lease := self._leases.get(key):
                lease.renew()
                lease.extend(blocks)
                (lease.seal if growth.last else lease.mark_ready)(after=after)
        except Error as error:
            log.warning("could not offer a prompt's KV: %s", error)
            if growth.first:
                self._failed.append(key)
            else:
                # A list with a gap must never be sealed, so the next growth has to find the lease ended.
                self._leases[key].cancel()
                self._leases[key].wait_sync()

    def revoke(self, key: str) -> None:
        if lease := self._leases.get(key):
            lease.cancel()

    def refuse(self, key: str, no_blocks: Any) -> None:
        """Spend a key, so that its readers fail. The lease is never sealed, and so never confirmed."""
        with contextlib.suppress(Error):
            self._rank.opened().offer(no_blocks, ready=False, key=key, growing=True).cancel()

    def take_ended(self) -> list[str]:
        """The keys of the leases that have ended since the last call. Nothing reads their blocks any more."""
        ended = [key for key, lease in self._leases.items() if lease.outcome]
        for key in ended:
            self._rank.observations.add("ended", self._leases.pop(key).outcome)
        failed, self._failed = self._failed, []
        return ended + failed
