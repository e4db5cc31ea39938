"""A load as a whole: one or more manifests, read within a timeout, and released whatever happens."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from pdmesh.connector.arguments import BlockLists, Skips, block_lists, seconds, skips
from pdmesh.connector.protocol import Reason
from pdmesh.connector.reader.context import LoadSpec, ReaderContext, RelayedNotices
from pdmesh.connector.reader.hold import hold
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.roster import Manifests, Roster
from pdmesh.connector.reader.shares import OwnerShare, assign_shares
from pdmesh.connector.reader.short_load import ShortLoad
from pdmesh.data.device import DeviceEvent, await_event
from pdmesh.data.transport import GRACE_SECONDS
from pdmesh.errors import Error, InvalidRequest, Mismatch, Timeout, TransferError, Unavailable
from pdmesh.tasks import Tasks, run_all, uninterruptible

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """The result of a load that its owners have confirmed."""

    transport: str  # the one that it ended on: "ipc", "rdma", "shm", "tcp", or "none" if it took no block
    nbytes: int
    seconds: float
    attachment: bytes | None = None
    staged: bool = False  # it passed through staging memory at either end, as RDMA does without GPUDirect


class Reader:
    """A connector's loads and holds. It bounds a load in time, shares it among owners, and releases them."""

    def __init__(self, context: ReaderContext) -> None:
        self._context = context
        self._loads: dict[asyncio.Timeout, asyncio.Future[None]] = {}  # each one's timer, and its end
        self._all_from_one = assign_shares(context.layouts, {0: context.layouts})
        self._releases = Tasks()
        self._holds = Tasks()
        self._closing = False

    @property
    def running(self) -> int:
        return len(self._loads)

    async def load(
        self,
        manifests: Manifests,
        into: BlockLists,
        skip: Skips,
        timeout: float,
        offer_timeout: float | None,
        kernels_done: DeviceEvent | None,
        notices: RelayedNotices | None = None,
    ) -> Loaded:
        """Fill `into`, but only after `kernels_done`. Even a call that is invalid releases each manifest."""
        loop = asyncio.get_running_loop()
        started = time.perf_counter()
        roster = Roster(self._context, manifests)
        reason: Reason = "declined"  # for the leases that are left, if the load fails
        timer = asyncio.timeout(None)
        self._loads[timer] = loop.create_future()
        try:
            if roster.invalid or not roster.ranks:
                raise roster.invalid or InvalidRequest("there is no manifest to load")
            pools = self._context.pools
            skip = skips(skip, pools)
            timeout = seconds("timeout", timeout)
            offer_timeout = None if offer_timeout is None else seconds("offer_timeout", offer_timeout)
            blocks = block_lists("into", into, pools, distinct=True)
            nbytes = sum(len(blocks[name]) * pool.layout.block_bytes for name, pool in pools.items())
            spec = LoadSpec(skip, blocks, nbytes, loop.time() + timeout, offer_timeout, notices)
            async with timer:
                timer.reschedule(spec.deadline)
                if kernels_done:
                    await _await_kernels(kernels_done, next(iter(pools.values())).device)
                ranks = await self._read(roster, spec)
        except Mismatch:
            reason = "refused"
            raise
        except TimeoutError as error:
            if isinstance(error, Error):  # a silent peer, and not this load's timer
                raise
            raise self._cut_short(roster.ranks, timeout) from None
        finally:
            self._release_later(roster.ranks, reason)
            self._loads.pop(timer).set_result(None)
        transport, attachment = "none", None
        for rank in ranks:
            transport = transport if rank.transport == "none" else rank.transport
            attachment = rank.attachment if attachment is None else attachment
        staged = any(rank.staged for rank in ranks)
        return Loaded(transport, nbytes, time.perf_counter() - started, attachment, staged)

    def roster(self, manifests: Manifests) -> Roster:
        """The owners for a hold, or InvalidRequest. Any thread may call it."""
        roster = Roster(self._context, manifests)
        if roster.invalid or not roster.ranks:
            raise roster.invalid or InvalidRequest("there is no manifest to hold")
        return roster

    def hold(self, roster: Roster) -> asyncio.Task[None]:
        """Start to renew the leases, until the task is cancelled or the reader closes."""
        return self._holds.spawn(hold(roster))

    async def release(self, manifests: Manifests) -> None:
        """Decline every manifest, and only then raise the first failure."""
        roster = Roster(self._context, manifests)
        releases = [rank.release("declined") for rank in roster.to_decline()]
        results = await asyncio.gather(*releases, return_exceptions=True)
        for failure in (roster.invalid, *results):
            if failure:
                raise failure

    async def close(self) -> None:
        """End the running loads and holds, and give the releases a moment to leave."""
        self._closing = True
        for timer in self._loads:
            if not timer.expired():
                timer.reschedule(0)
        if self._loads:
            await uninterruptible(asyncio.wait(list(self._loads.values())))
        await self._holds.close()
        await self._releases.close(grace=GRACE_SECONDS)

    async def _read(self, roster: Roster, spec: LoadSpec) -> list[RankLoad]:
        """Read from the owners that hold our layers and heads, all at once. Returns them, in order."""
        if len(roster.ranks) == 1 and roster.ranks[0].is_like_us():
            shares = self._all_from_one
        else:
            await roster.meet(check_links=bool(spec.nbytes))
            try:
                shares = assign_shares(self._context.layouts, roster.met)
            except Mismatch as error:
                raise roster.ranks[0].named(error) from None
        needed = {index: roster.ranks[index] for index in sorted(shares)}
        ranks = list(needed.values())
        done = await self._read_short(ranks, shares, spec)
        if not done and any(rank.keyed for rank in ranks):
            await _find_all(ranks, spec)
            done = await self._read_short(ranks, shares, spec)
        # Only now, since an owner remembers a release that comes before its offer for just a lease's time.
        self._release_later(roster.excuse(needed), "unneeded")
        if done:
            return ranks

        async def read(index: int) -> None:
            try:
                await needed[index].read(shares[index], spec)
            except Error as error:
                raise needed[index].named(error) from error.__cause__

        await run_all([read(index) for index in needed])
        return ranks

    async def _read_short(
        self, ranks: list[RankLoad], shares: Mapping[int, Mapping[str, OwnerShare]], spec: LoadSpec
    ) -> bool:
        """Take the short way, if the load is one slice from one owner. Says whether that finished it."""
        if len(ranks) > 1:
            return False
        (rank,), (share,) = ranks, shares.values()
        try:
            short = ShortLoad.plan(self._context, rank, share, spec)
            return await short.run(spec.deadline) if short else False
        except Error as error:
            raise rank.named(error) from error.__cause__

    def _cut_short(self, ranks: list[RankLoad], timeout: float) -> Error:
        """The error of a load whose timer fired. It names the rank that most likely held the load up."""
        unfinished = [rank for rank in ranks if rank.stage and not rank.released] or ranks
        # A rank whose offer has not come keeps all the others from reading.
        late = next((rank for rank in unfinished if rank.stage == "find"), unfinished[0])
        error = (
            Unavailable("the connector was closed")
            if self._closing
            else Timeout(f"not done in {timeout:g} s")
        )
        return late.named(error)

    def _release_later(self, ranks: Iterable[RankLoad], reason: Reason) -> None:
        """Release in the background, since the owner that we would wait for may be why the load failed."""
        for rank in ranks:
            if not rank.released:
                rank.released = True
                self._releases.spawn(_release_quietly(rank, reason))


async def _await_kernels(event: DeviceEvent, device: torch.device) -> None:
    try:
        await await_event(event, device)
    except RuntimeError as error:
        raise TransferError(f"the device failed: {error}") from error


async def _find_all(ranks: list[RankLoad], spec: LoadSpec) -> None:
    """Wait for each rank's offer. While one is awaited, the leases of the others are renewed."""
    renewals = Tasks()

    async def renew(rank: RankLoad) -> None:
        with contextlib.suppress(Error):  # if it fails for good, so will the read, which says why
            await rank.renew(spec.deadline)

    async def find(rank: RankLoad) -> None:
        try:
            await rank.find(spec.offer_timeout)
        except Error as error:
            raise rank.named(error) from error.__cause__
        if any(other.keyed for other in ranks):
            renewals.spawn(renew(rank))

    try:
        await run_all([find(rank) for rank in ranks])
    finally:
        await renewals.close()


async def _release_quietly(rank: RankLoad, reason: Reason) -> None:
    try:
        await rank.release(reason)
    except Error as error:
        log.debug("a lease is left to lapse: %s", error)
