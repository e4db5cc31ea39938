"""A load as a whole: one or more manifests, read within a timeout, and released whatever happens."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pdmesh.connector.arguments import block_list, count, seconds
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.slices import assign_heads
from pdmesh.data.staging.copier import Fence
from pdmesh.data.transport import GRACE_SECONDS
from pdmesh.errors import Error, InvalidRequest, Timeout, TransferError, Unavailable, with_context
from pdmesh.layout import KVLayout
from pdmesh.tasks import Tasks, run_all, uninterruptible
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

Manifests = Manifest | Sequence[Manifest]


@dataclass(frozen=True)
class Loaded:
    """The result of a load that its owners have confirmed."""

    transport: str  # the one that it ended on: "rdma", "shm", "tcp", or "none" if it took no block
    nbytes: int
    seconds: float


class Reader:
    """The loads into one pool. It bounds each in time, shares it among ranks, and releases its manifests."""

    def __init__(self, context: ReaderContext) -> None:
        self._context = context
        self._loads: dict[asyncio.Timeout, asyncio.Future[None]] = {}  # each one's timer, and its end
        self._releases = Tasks()
        self._closing = False

    @property
    def running(self) -> int:
        return len(self._loads)

    async def load(
        self,
        manifests: Manifests,
        into: Sequence[int],
        skip: int,
        timeout: float,
        offer_timeout: float | None,
        kernels_done: Fence,
    ) -> Loaded:
        """Fill `into`, but only after `kernels_done`. Even a call that is invalid releases each manifest."""
        loop = asyncio.get_running_loop()
        started = time.perf_counter()
        ranks, invalid = self._rank_loads(manifests)
        timer = asyncio.timeout(None)
        self._loads[timer] = loop.create_future()
        try:
            if invalid or not ranks:
                raise invalid or InvalidRequest("there is no manifest to load")
            skip = count("skip", skip)
            timeout = seconds("timeout", timeout)
            offer_timeout = None if offer_timeout is None else seconds("offer_timeout", offer_timeout)
            blocks = block_list("into", into, self._context.memory.blocks, distinct=True)
            spec = LoadSpec(skip, blocks, loop.time() + timeout, offer_timeout)
            async with timer:
                timer.reschedule(spec.deadline)
                if kernels_done:
                    await _await_kernels(kernels_done)
                transport = await self._read(ranks, spec)
        except TimeoutError as error:
            if isinstance(error, Error):  # a silent peer, and not this load's timer
                raise
            raise self._cut_short(ranks, timeout) from None
        finally:
            self._release_later(ranks)
            self._loads.pop(timer).set_result(None)
        nbytes = len(blocks) * self._context.layout.block_bytes
        return Loaded(transport, nbytes, time.perf_counter() - started)

    async def release(self, manifests: Manifests) -> None:
        """Decline every manifest, and only then raise the first failure."""
        ranks, invalid = self._rank_loads(manifests)
        results = await asyncio.gather(*(rank.decline() for rank in ranks), return_exceptions=True)
        for failure in (invalid, *results):
            if failure:
                raise failure

    async def close(self) -> None:
        """End the running loads, and give their releases a moment to leave."""
        self._closing = True
        for timer in self._loads:
            if not timer.expired():
                timer.reschedule(0)
        if self._loads:
            await uninterruptible(asyncio.wait(list(self._loads.values())))
        await self._releases.close(grace=GRACE_SECONDS)

    def _rank_loads(self, manifests: Manifests) -> tuple[list[RankLoad], Error | None]:
        """Make a RankLoad of each manifest. If anything else was given, also return the error to raise."""
        given = manifests if isinstance(manifests, list | tuple) else [manifests]
        ranks = [RankLoad(self._context, each) for each in given if isinstance(each, Manifest)]
        if len(ranks) == len(given):
            return ranks, None
        return ranks, InvalidRequest(
            "give a Manifest or a list of them; Manifest.from_bytes reads a serialized one"
        )

    async def _read(self, ranks: list[RankLoad], spec: LoadSpec) -> str:
        """Read from the ranks that hold our heads, all at once. Returns the last one's transport."""
        layouts = await _identify_all(ranks, spec)
        with _errors_name(ranks[0]):
            shares = assign_heads(self._context.layout, layouts)
        self._release_later(rank for index, rank in enumerate(ranks) if index not in shares)

        async def read(index: int) -> None:
            with _errors_name(ranks[index]):
                await ranks[index].read(layouts[index], shares[index], spec)

        await run_all([read(index) for index in shares])
        return ranks[max(shares)].transport

    def _cut_short(self, ranks: list[RankLoad], timeout: float) -> Error:
        """The error of a load whose timer fired. It names the rank that most likely held the load up."""
        unfinished = [rank for rank in ranks if not rank.released] or ranks
        # A rank whose offer has not come keeps all the others from reading.
        late = next((rank for rank in unfinished if rank.stage == "find"), unfinished[0])
        if self._closing:
            return with_context(Unavailable("the connector was closed"), late.address, late.stage)
        return with_context(Timeout(f"not done in {timeout:g} s"), late.address, late.stage)

    def _release_later(self, ranks: Iterable[RankLoad]) -> None:
        """Release in the background, since the owner that we would wait for may be why the load failed."""
        for rank in ranks:
            if not rank.released:
                rank.released = True
                self._releases.spawn(_decline_quietly(rank))


async def _await_kernels(event: torch.cuda.Event) -> None:
    try:
        if not event.query():  # type: ignore[no-untyped-call]
            await in_thread(event.synchronize)
    except RuntimeError as error:
        raise TransferError(f"the device failed: {error}") from error


async def _identify_all(ranks: list[RankLoad], spec: LoadSpec) -> list[KVLayout]:
    """Return each rank's layout. While one rank's offer is awaited, the leases of the others are renewed."""
    holds = Tasks()
    may_wait_for_others = len(ranks) > 1 and any(rank.keyed for rank in ranks)

    async def identify(rank: RankLoad) -> KVLayout:
        with _errors_name(rank):
            layout = await rank.identify(spec)
        if may_wait_for_others:
            holds.spawn(rank.hold(spec))
        return layout

    if not may_wait_for_others:
        return [await identify(rank) for rank in ranks]
    try:
        return await run_all([identify(rank) for rank in ranks])
    finally:
        await holds.close()


async def _decline_quietly(rank: RankLoad) -> None:
    try:
        await rank.decline()
    except Error as error:
        log.debug("a lease is left to lapse: %s", error)


@contextlib.contextmanager
def _errors_name(rank: RankLoad) -> Iterator[None]:
    """Add the rank's address and stage to an error from inside the block."""
    try:
        yield
    except Error as error:
        raise with_context(error, rank.address, rank.stage) from error.__cause__
