"""The connector for engines that have no event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar, Unpack

import uvloop

from pdmesh.connector.arguments import BlockLists, Pools, Skips, snapshots
from pdmesh.connector.connector import Connector
from pdmesh.connector.future import LoopFuture, check_may_block
from pdmesh.connector.options import ConnectorOptions
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.reader.load import Loaded
from pdmesh.connector.reader.roster import Manifests
from pdmesh.data.device import After
from pdmesh.data.pool import KVPool
from pdmesh.errors import InvalidRequest

T = TypeVar("T")


class Hold:
    """Leases that a SyncConnector is renewing."""

    def __init__(self, renewing: Future[None]) -> None:
        self._renewing = renewing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop renewing, and release nothing. It never blocks, and may be called twice."""
        self._renewing.cancel()


class SyncConnector:
    """A Connector, with the same keywords, on a loop thread of its own. Any thread may call it.

    It is open from the start, until `close` or the end of its `with` block. The done-callbacks of its
    futures run on its own thread, so they may start a load or a release, but not wait for anything.
    """

    def __init__(self, pool: Pools, **options: Unpack[ConnectorOptions]) -> None:
        self._connector = Connector(pool, **options)
        self._core = self._connector._core
        self._lock = threading.Lock()  # so that no call is queued on a loop that has stopped
        self._closed = False
        self._pending: set[Future[Any]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="pdmesh-connector", daemon=True)
        self._thread.start()
        try:
            self._call(self._connector.__aenter__()).result_or_cancel()
        except BaseException:
            self._stop()
            raise
        self.pools = self._connector.pools
        self.address = self._connector.address
        self.bytes_read = self._connector.bytes_read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def pool(self) -> KVPool:
        """See Connector.pool."""
        return self._connector.pool

    @property
    def leases(self) -> int:
        """The number of open leases."""
        return self._connector.leases

    def offer(
        self,
        blocks: BlockLists,
        *,
        ready: bool = True,
        readers: int | None = 1,
        key: str | None = None,
        growing: bool = False,
        attachment: bytes | None = None,
        after: After = "stream",
    ) -> Lease:
        """See Connector.offer. Wait for the lease with `wait_sync`, or poll its `outcome`."""
        check_may_block(self._loop, "offer")
        self._core.check_offer_after(after, ready=ready)
        lease = self._call(
            self._connector.offer(
                blocks, ready=False, readers=readers, key=key, growing=growing, attachment=attachment
            )
        ).result_or_cancel()
        if ready:
            lease.mark_ready(after=after)  # on this thread, whose CUDA stream wrote the blocks
        return lease

    def flush(self) -> None:
        """See Connector.flush."""
        self._connector.flush()

    def load(
        self,
        manifest: Manifests,
        into: BlockLists,
        *,
        skip: Skips = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
        after: After = "stream",
    ) -> Future[Loaded]:
        """Start Connector.load. The future ends, even when cancelled, only once nothing writes to `into`."""
        with contextlib.suppress(TypeError):  # the load refuses it, and releases the manifests
            into = snapshots(into)
        load = self._core.load(
            manifest, into, skip=skip, timeout=timeout, offer_timeout=offer_timeout, after=after
        )
        return self._call(load)

    def load_sync(
        self,
        manifest: Manifests,
        into: BlockLists,
        *,
        skip: Skips = 0,
        timeout: float | None = None,
        offer_timeout: float | None = None,
        after: After = "stream",
    ) -> Loaded:
        """`load`, waiting for its result."""
        check_may_block(self._loop, "load_sync")
        load = self._core.load(
            manifest, into, skip=skip, timeout=timeout, offer_timeout=offer_timeout, after=after
        )
        return self._call(load).result_or_cancel()

    def hold(self, manifest: Manifests) -> Hold:
        """Start Connector.hold, without waiting. It lasts until it is closed, or its `with` block ends."""
        return Hold(self._call(self._core.hold(manifest)))

    def release(self, manifest: Manifests) -> Future[None]:
        """Start Connector.release."""
        return self._call(self._connector.release(manifest))

    def close(self) -> None:
        """Revoke the leases, end the loads and stop the thread. It may be called twice."""
        check_may_block(self._loop, "close")
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            LoopFuture(self._loop, self._connector.__aexit__()).result_or_cancel()
            wait(self._pending.copy())
        finally:
            self._stop()

    def _call(self, work: Coroutine[Any, Any, T]) -> LoopFuture[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise InvalidRequest("the connector is closed")
            future = LoopFuture(self._loop, work)
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
