"""The reader's side: a load of one or more manifests, within a time budget, that releases them all."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pdmesh.connector.arguments import block_list, count, seconds
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.slice_pump import GRACE_SECONDS, LoadSpec, ReaderContext
from pdmesh.connector.reader.slices import assign_heads
from pdmesh.data.staging.copier import Fence
from pdmesh.errors import Error, InvalidRequest, Timeout, TransferError, Unavailable, with_context
from pdmesh.layout import KVLayout
from pdmesh.tasks import Tasks, uninterruptible
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
Manifests = Manifest | Sequence[Manifest]


@dataclass(frozen=True)
class Loaded:
    """A load that its owners have confirmed."""

    transport: str  # the one that it ended on: "rdma", "shm", "tcp", or "none" if it took no block
    nbytes: int
    seconds: float


class Reader:
    def __init__(self, target: ReaderContext) -> None:
        self.target = target
        self._loads: dict[asyncio.Timeout, asyncio.Future[None]] = {}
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
        idle: Fence,
    ) -> Loaded:
        """`into` is written only after `idle`. Whatever is wrong with the call, each manifest is released."""
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        fetches, refusal = self._fetches(manifests)
        budget = asyncio.timeout(None)
        self._loads[budget] = loop.create_future()
        try:
            if refusal or not fetches:
                raise refusal or InvalidRequest("there is no manifest to load")
            skip, timeout = count("skip", skip), seconds("timeout", timeout)
            offer_timeout = None if offer_timeout is None else seconds("offer_timeout", offer_timeout)
            blocks = block_list("into", into, self.target.memory.blocks, distinct=True)
            wanted = LoadSpec(skip, blocks, loop.time() + timeout, offer_timeout)
            async with budget:
                budget.reschedule(wanted.deadline)
                if idle:
                    await _await_kernels(idle)
                used = await self._read(fetches, wanted)
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            late = min(fetches, key=lambda fetch: (fetch.released, fetch.stage != "find"))
            why = (
                Unavailable("the connector was closed")
                if self._closing
                else Timeout(f"not done in {timeout:g} s")
            )
            raise with_context(why, late.address, late.stage) from None
        finally:
            self._let_go(fetches)
            self._loads.pop(budget).set_result(None)
        return Loaded(
            used.transport, len(blocks) * self.target.layout.block_bytes, time.perf_counter() - started
        )

    async def release(self, manifests: Manifests) -> None:
        fetches, refusal = self._fetches(manifests)
        results = await asyncio.gather(*(fetch.decline() for fetch in fetches), return_exceptions=True)
        for failure in (refusal, *results):
            if failure:
                raise failure

    async def close(self) -> None:
        """End the running loads, and give their releases a moment to leave."""
        self._closing = True
        for budget in self._loads:
            if not budget.expired():
                budget.reschedule(0)
        if self._loads:
            await uninterruptible(asyncio.wait(list(self._loads.values())))
        await self._releases.close(grace=GRACE_SECONDS)

    def _fetches(self, manifests: Manifests) -> tuple[list[RankLoad], Error | None]:
        """One for each manifest, and the error if anything else was given."""
        given = manifests if isinstance(manifests, list | tuple) else [manifests]
        fetches = [RankLoad(self.target, each) for each in given if isinstance(each, Manifest)]
        if len(fetches) == len(given):
            return fetches, None
        return fetches, InvalidRequest(
            "give a Manifest or a list of them; Manifest.from_bytes reads a ticket"
        )

    async def _read(self, fetches: list[RankLoad], wanted: LoadSpec) -> RankLoad:
        """Read from the ranks that hold our heads, all at once. Returns one of them."""
        layouts = await _identify(fetches, wanted)
        with _blaming(fetches[0]):
            shares = assign_heads(self.target.layout, layouts)
        self._let_go(fetch for index, fetch in enumerate(fetches) if index not in shares)
        await _all([_run(fetches[index], layouts[index], heads, wanted) for index, heads in shares.items()])
        return fetches[max(shares)]

    def _let_go(self, fetches: Iterable[RankLoad]) -> None:
        """Release in the background: the caller need not wait for an owner that may be the very trouble."""
        for fetch in fetches:
            if not fetch.released:
                fetch.released = True
                self._releases.spawn(_decline_quietly(fetch))


async def _await_kernels(idle: torch.cuda.Event) -> None:
    try:
        if not idle.query():  # type: ignore[no-untyped-call]
            await in_thread(idle.synchronize)
    except RuntimeError as error:
        raise TransferError(f"the device failed: {error}") from error


async def _identify(fetches: list[RankLoad], wanted: LoadSpec) -> list[KVLayout]:
    """Each owner's layout. While one rank's offer is awaited, the leases of the others are renewed."""
    holds = Tasks()
    waits = len(fetches) > 1 and any(fetch.keyed for fetch in fetches)

    async def identify(fetch: RankLoad) -> KVLayout:
        with _blaming(fetch):
            layout = await fetch.identify(wanted)
        if waits:
            holds.spawn(fetch.hold(wanted))
        return layout

    if not waits:
        return [await identify(fetch) for fetch in fetches]
    try:
        return await _all([identify(fetch) for fetch in fetches])
    finally:
        await holds.close()


async def _all(works: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Run them together, until one fails. A TaskGroup would leave the caller marked as being cancelled."""
    if len(works) == 1:
        return [await works[0]]
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await uninterruptible(asyncio.wait(running))


async def _decline_quietly(fetch: RankLoad) -> None:
    try:
        await fetch.decline()
    except Error as error:
        log.debug("a lease is left to lapse: %s", error)


async def _run(fetch: RankLoad, theirs: KVLayout, heads: range, wanted: LoadSpec) -> None:
    with _blaming(fetch):
        await fetch.run(theirs, heads, wanted)


@contextlib.contextmanager
def _blaming(fetch: RankLoad) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise with_context(error, fetch.address, fetch.stage) from error.__cause__
