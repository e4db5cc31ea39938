"""The `pdmesh_pair` fixture: two real connectors, and faults that come exactly when a test says."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import InvalidStateError
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import pytest

from pdmesh.connector.arguments import Pools
from pdmesh.connector.connector import Connector
from pdmesh.connector.future import LoopFuture, on_loop
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.reader.links import LinkPool, PooledLink
from pdmesh.connector.sync import SyncConnector
from pdmesh.control.peer import Peer
from pdmesh.errors import InvalidRequest, Timeout
from pdmesh.threads import shared_future

C = TypeVar("C", Connector, SyncConnector)
T = TypeVar("T")
POLL_SECONDS = 0.01


class Stall:
    """A pause in a pair's reads. `wait` and `wait_sync` return once a read is being held."""

    def __init__(self) -> None:
        self._reached = shared_future()
        self._over = shared_future()

    async def wait(self, timeout: float = 60) -> None:
        with _bounded(timeout):
            await asyncio.wait_for(asyncio.wrap_future(self._reached), timeout)

    def wait_sync(self, timeout: float = 60) -> None:
        with _bounded(timeout):
            self._reached.result(timeout)

    async def _hold(self) -> None:
        with contextlib.suppress(InvalidStateError):  # another read came first
            self._reached.set_result(None)
        await asyncio.wrap_future(self._over)


class _Ends(Generic[C]):
    """The two open connectors of a pair, and the faults that a test can give them."""

    def __init__(self, prefill: C, decode: C) -> None:
        self.prefill: C = prefill
        self.decode: C = decode
        self._cores = {"prefill": prefill._core, "decode": decode._core}
        self._stall: Stall | None = None
        for core in self._cores.values():
            self._wrap_links(core.owners.links)

    def lapse(self, lease: Lease) -> None:
        """End a lease now, as if its time had run out. If it has ended, nothing happens."""
        core = next((core for core in self._cores.values() if core.address == lease.manifest.address), None)
        if not core:
            raise InvalidRequest("that lease is not from this pair")

        def expire() -> None:
            core.owner.end(lease._offer.record, "expired")

        async def expire_on_loop() -> None:
            expire()

        if lease.outcome:
            return
        if on_loop(core.loop):
            expire()
        else:
            LoopFuture(core.loop, expire_on_loop()).result_or_cancel()

    @contextlib.contextmanager
    def stall(self) -> Iterator[Stall]:
        """Inside the block, loads wait before their next read, and still renew their leases."""
        if self._stall:
            raise InvalidRequest("the pair is already stalled")
        stall = self._stall = Stall()
        try:
            yield stall
        finally:
            self._stall = None
            stall._over.set_result(None)

    def _wrap_links(self, links: LinkPool) -> None:
        """Make the reads of every link that `links` gives out wait while the pair is stalled."""
        best = links.best
        wrapped: WeakSet[PooledLink] = WeakSet()

        async def best_wrapped(peer: Peer, fallback_reason: str = "") -> PooledLink:
            link = await best(peer, fallback_reason)
            if link not in wrapped:
                wrapped.add(link)
                for way in ("read", "read_and_confirm", "read_by_key"):
                    if read := getattr(link, way):
                        setattr(link, way, functools.partial(self._read_unless_stalled, read))
            return link

        links.best = best_wrapped  # type: ignore[method-assign]

    async def _read_unless_stalled(self, read: Callable[..., Awaitable[T]], *arguments: object) -> T:
        if stall := self._stall:  # read once, since the test's thread may clear it
            await stall._hold()
        return await read(*arguments)

    def _check_is_end(self, end: C) -> None:
        if end is not self.prefill and end is not self.decode:
            raise InvalidRequest("drop takes the pair's prefill or its decode")

    def _check_leaks(self, seconds: float) -> Iterator[float]:
        """Wait `seconds` for leases and loads to end, or fail the test. The caller sleeps what it yields."""
        deadline = time.monotonic() + seconds
        lapsed_before = self._lapsed()
        while (leaks := self._leaks()) and time.monotonic() < deadline:
            yield POLL_SECONDS
        if lapsed := self._lapsed() - lapsed_before:
            leaks.append(f"{lapsed} lease(s) were left to lapse")
        if leaks:
            pytest.fail(
                f"pdmesh_pair leaked: {'; '.join(leaks)}. Load, release or cancel each.", pytrace=False
            )

    def _lapsed(self) -> int:
        return sum(core.stats().leases_ended["expired"] for core in self._cores.values())

    def _leaks(self) -> list[str]:
        return [
            f"{name} has {count} {what}"
            for name, core in self._cores.items()
            for count, what in ((core.leases, "lease(s) open"), (core.stats().loads, "load(s) running"))
            if count
        ]


class AsyncEnds(_Ends[Connector]):
    """The value of `async with pdmesh_pair(...)`."""

    async def drop(self, end: Connector) -> None:
        """Close one end with no word to the other, as if its process had died."""
        self._check_is_end(end)
        await end._endpoint.close()
        await end.__aexit__()


class SyncEnds(_Ends[SyncConnector]):
    """The value of `with pdmesh_pair(...)`."""

    def drop(self, end: SyncConnector) -> None:
        """Close one end with no word to the other, as if its process had died."""
        self._check_is_end(end)
        if not end._loop.is_closed():
            LoopFuture(end._loop, end._connector._endpoint.close()).result_or_cancel()
        end.close()


class Pair:
    """Two connectors, not yet open. `with` makes SyncConnectors, and `async with` makes Connectors."""

    def __init__(
        self, prefill: Pools, decode: Pools, options: Mapping[str, Any], leak_seconds: float
    ) -> None:
        self._pools = prefill, decode
        self._options = options
        self._leak_seconds = leak_seconds

    def __enter__(self) -> SyncEnds:
        with contextlib.ExitStack() as stack:
            prefill, decode = (
                stack.enter_context(SyncConnector(pool, **self._options)) for pool in self._pools
            )
            self._sync = SyncEnds(prefill, decode)
            self._close = stack.pop_all()
        return self._sync

    def __exit__(self, failure: object, *_: object) -> None:
        with self._close:
            if not failure:
                for seconds in self._sync._check_leaks(self._leak_seconds):
                    time.sleep(seconds)

    async def __aenter__(self) -> AsyncEnds:
        async with contextlib.AsyncExitStack() as stack:
            prefill, decode = [
                await stack.enter_async_context(Connector(pool, **self._options)) for pool in self._pools
            ]
            self._async = AsyncEnds(prefill, decode)
            self._aclose = stack.pop_all()
        return self._async

    async def __aexit__(self, failure: object, *_: object) -> None:
        async with self._aclose:
            if not failure:
                for seconds in self._async._check_leaks(self._leak_seconds):
                    await asyncio.sleep(seconds)


@contextlib.contextmanager
def _bounded(timeout: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Timeout(f"no read reached the stall in {timeout:g} s") from None
