"""The reader's side: a load of one or more manifests, within a time budget, that releases them all."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pdmesh.connector.blocks import block_list
from pdmesh.connector.fetch import Fetch
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reading import GRACE_SECONDS, Target, Wanted
from pdmesh.connector.schedule import assign_heads
from pdmesh.errors import Error, InvalidRequest, Timeout, Unavailable
from pdmesh.layout import KVLayout
from pdmesh.tasks import Tasks, to_the_end

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A load that its owners have confirmed."""

    transport: str  # the one that it ended on: "rdma", "shm", "tcp", or "none" if it took no block
    nbytes: int
    seconds: float


class Reader:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._loads: dict[asyncio.Timeout, asyncio.Future[None]] = {}
        self._releases = Tasks()
        self._closing = False

    async def load(
        self, manifests: Sequence[Manifest], into: Sequence[int], skip: int, timeout: float
    ) -> Loaded:
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        fetches = [Fetch(self._target, manifest) for manifest in manifests]
        budget = asyncio.timeout(None)
        self._loads[budget] = loop.create_future()
        try:
            if not fetches:
                raise InvalidRequest("there is no manifest to load")
            if not isinstance(skip, int) or skip < 0:
                raise InvalidRequest(f"skip must be a count of blocks, not {skip!r}")
            if not 0 <= timeout <= 1e9:
                raise InvalidRequest(f"timeout must be a finite number of seconds, not {timeout!r}")
            blocks = block_list("into", into, self._target.memory.blocks, distinct=True)
            wanted = Wanted(skip, blocks, loop.time() + timeout)
            async with budget:
                budget.reschedule(wanted.deadline)
                used = await self._read(fetches, wanted)
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            late = next((fetch for fetch in fetches if not fetch.released), fetches[0])
            why = (
                Unavailable("the connector was closed")
                if self._closing
                else Timeout(f"not done in {timeout:g} s")
            )
            raise why.at(late.address, late.stage) from None
        finally:
            self._let_go(fetches)
            self._loads.pop(budget).set_result(None)
        return Loaded(
            used.transport, len(blocks) * self._target.layout.block_bytes, time.perf_counter() - started
        )

    async def release(self, manifests: Sequence[Manifest]) -> None:
        declines = [Fetch(self._target, manifest).decline() for manifest in manifests]
        for result in await asyncio.gather(*declines, return_exceptions=True):
            if result:
                raise result

    async def close(self) -> None:
        """End the running loads, and give their releases a moment to leave."""
        self._closing = True
        for budget in self._loads:
            if not budget.expired():
                budget.reschedule(0)
        if self._loads:
            await to_the_end(asyncio.wait(list(self._loads.values())))
        await self._releases.close(grace=GRACE_SECONDS)

    async def _read(self, fetches: list[Fetch], wanted: Wanted) -> Fetch:
        """Read from the ranks that hold our heads, all at once. Returns one of them."""
        layouts = []
        for fetch in fetches:
            with _blaming(fetch):
                layouts.append(await fetch.identify())
        with _blaming(fetches[0]):
            shares = assign_heads(self._target.layout, layouts)
        self._let_go(fetch for index, fetch in enumerate(fetches) if index not in shares)
        parts = [(fetches[index], layouts[index], heads, wanted) for index, heads in shares.items()]
        if len(parts) == 1:
            await _run(*parts[0])
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    for part in parts:
                        group.create_task(_run(*part))
            except* Error as failures:
                raise failures.exceptions[0] from None
        return parts[-1][0]

    def _let_go(self, fetches: Iterable[Fetch]) -> None:
        """Release in the background: the caller need not wait for an owner that may be the very trouble."""
        for fetch in fetches:
            if not fetch.released:
                fetch.released = True
                self._releases.spawn(_decline_quietly(fetch))


async def _decline_quietly(fetch: Fetch) -> None:
    try:
        await fetch.decline()
    except Error as error:
        log.debug("a lease is left to lapse: %s", error)


async def _run(fetch: Fetch, theirs: KVLayout, heads: range, wanted: Wanted) -> None:
    with _blaming(fetch):
        await fetch.run(theirs, heads, wanted)


@contextlib.contextmanager
def _blaming(fetch: Fetch) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise error.at(fetch.address, fetch.stage) from error.__cause__
