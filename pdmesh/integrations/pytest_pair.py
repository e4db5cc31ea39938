"""The `pdmesh_pair` fixture: two real connectors, and faults that come exactly when a test says."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import InvalidStateError
from typing import Any, Generic, TypeVar

import pytest

from pdmesh.connector import hooks
from pdmesh.connector.connector import Connector
from pdmesh.connector.future import LoopFuture, on_loop
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.sync import SyncConnector
from pdmesh.data.pool import KVPool
from pdmesh.errors import InvalidRequest, Timeout
from pdmesh.threads import shared_future

C = TypeVar("C", Connector, SyncConnector)
POLL_SECONDS = 0.01


class Stall:
    """`wait` and `wait_sync` return once a read is being held."""

    def __init__(self) -> None:
        self._reached, self._over = shared_future(), shared_future()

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
    def __init__(self, prefill: C, decode: C, cores: tuple[Connector, Connector]) -> None:
        self.prefill: C = prefill
        self.decode: C = decode
        self._cores = dict(zip(("prefill", "decode"), cores, strict=True))
        self._stall: Stall | None = None
        for core in cores:
            hooks.gate_reads(core, self._gate)

    def lapse(self, lease: Lease) -> None:
        """End a lease now, as if its time had run out. If it has ended, nothing happens."""
        owner = next((core for core in self._cores.values() if core.address == lease.manifest.address), None)
        if not owner:
            raise InvalidRequest("that lease is not from this pair")

        async def end() -> None:
            hooks.lapse(owner, lease)

        if lease.outcome:
            return
        if on_loop(loop := hooks.loop_of(owner)):
            hooks.lapse(owner, lease)
        else:
            LoopFuture(loop, end()).outwait()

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

    async def _gate(self) -> None:
        if stall := self._stall:
            await stall._hold()

    def _core(self, end: C) -> Connector:
        if end is not self.prefill and end is not self.decode:
            raise InvalidRequest("drop takes the pair's prefill or its decode")
        return self._cores["prefill" if end is self.prefill else "decode"]

    def _check(self, seconds: float) -> Iterator[float]:
        """Yields how long to sleep, until nothing is open; or fails the test."""
        deadline, lapsed = time.monotonic() + seconds, self._lapsed()
        while (leaks := self._open()) and time.monotonic() < deadline:
            yield POLL_SECONDS
        if late := self._lapsed() - lapsed:
            leaks.append(f"{late} lease(s) were left to lapse")
        if leaks:
            pytest.fail(
                f"pdmesh_pair leaked: {'; '.join(leaks)}. Load, release or cancel each.", pytrace=False
            )

    def _lapsed(self) -> int:
        return sum(core._core.stats().leases_ended["expired"] for core in self._cores.values())

    def _open(self) -> list[str]:
        return [
            f"{name} has {count} {what}"
            for name, core in self._cores.items()
            for count, what in ((core.leases, "lease(s) open"), (core._core.stats().loads, "load(s) running"))
            if count
        ]


class AsyncEnds(_Ends[Connector]):
    async def drop(self, end: Connector) -> None:
        """Close one end with no word to the other, as if its process had died."""
        await self._core(end)._endpoint.close()
        await end.__aexit__()


class SyncEnds(_Ends[SyncConnector]):
    def drop(self, end: SyncConnector) -> None:
        """Close one end with no word to the other, as if its process had died."""
        core = self._core(end)
        if not (loop := hooks.loop_of(core)).is_closed():
            LoopFuture(loop, core._endpoint.close()).outwait()
        end.close()


class Pair:
    """`with` opens SyncConnectors, and `async with` opens Connectors on the running loop."""

    def __init__(
        self, prefill: KVPool, decode: KVPool, options: Mapping[str, Any], leak_seconds: float
    ) -> None:
        self._pools = prefill, decode
        self._options = options
        self._leak_seconds = leak_seconds

    def __enter__(self) -> SyncEnds:
        with contextlib.ExitStack() as stack:
            prefill, decode = (
                stack.enter_context(SyncConnector(pool, **self._options)) for pool in self._pools
            )
            self._sync = SyncEnds(prefill, decode, (hooks.connector_of(prefill), hooks.connector_of(decode)))
            self._close = stack.pop_all()
        return self._sync

    def __exit__(self, failure: object, *_: object) -> None:
        with self._close:
            for seconds in () if failure else self._sync._check(self._leak_seconds):
                time.sleep(seconds)

    async def __aenter__(self) -> AsyncEnds:
        async with contextlib.AsyncExitStack() as stack:
            prefill, decode = [
                await stack.enter_async_context(Connector(pool, **self._options)) for pool in self._pools
            ]
            self._async = AsyncEnds(prefill, decode, (prefill, decode))
            self._aclose = stack.pop_all()
        return self._async

    async def __aexit__(self, failure: object, *_: object) -> None:
        async with self._aclose:
            for seconds in () if failure else self._async._check(self._leak_seconds):
                await asyncio.sleep(seconds)


@contextlib.contextmanager
def _bounded(timeout: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Timeout(f"no read reached the stall in {timeout:g} s") from None
