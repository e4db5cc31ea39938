"""The control path of a load: the calls to one owner (find, hello, link, read, release), with retries."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from pdmesh.address import Address
from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.slice_pump import SlicePump, keep_alive
from pdmesh.control.peer import Peer
from pdmesh.errors import Error, InvalidRequest, LeaseLost, ProtocolError, Timeout, TransferError, Unavailable
from pdmesh.layout import KVLayout, check_compatible

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_ATTEMPTS = 3  # in a row, with no slice gained


class RankLoad:
    """One manifest's share of a load: the conversation with the rank that owns it.

    Every call to that rank is made inside `_with_retries`, so a lost connection is made anew at any stage.
    """

    def __init__(self, context: ReaderContext, manifest: Manifest) -> None:
        self.address = manifest.address
        self.stage = "hello"  # for errors to name
        self.transport = "none"
        self.released = False
        self._context = context
        self._manifest = manifest
        self._pump: SlicePump | None = None
        self._link: PooledLink | None = None  # of the latest read
        self._fallback_reason = ""  # once it is set, this load keeps to TCP

    @property
    def keyed(self) -> bool:
        """Whether the manifest has only a key, so that its offer has yet to be found."""
        return not self._manifest.lease

    async def identify(self, spec: LoadSpec) -> KVLayout:
        """Return the owner's layout. A manifest that has only a key waits here for its offer."""
        if self.keyed:
            self._manifest = await self._find(spec.offer_timeout)
            self.stage = "hello"
        if not self._manifest.layout:
            raise ProtocolError("the manifest has no layout")
        check_compatible(self._context.layout, self._manifest.layout)
        return self._manifest.layout

    async def hold(self, spec: LoadSpec) -> None:
        """Renew the lease until cancelled. If that fails for good, so will the read, which says why."""

        async def attempt(peer: Peer) -> None:
            await self._check_epoch(peer)
            await keep_alive(peer, self._manifest, spec.deadline)

        with contextlib.suppress(Error):
            await self._with_retries("hello", attempt)

    async def read(self, owner_layout: KVLayout, heads: range, spec: LoadSpec) -> None:
        """Read the model's `heads`, and return only if the owner confirms that the lease held throughout."""
        pump = self._pump = SlicePump(self._context, self._manifest, owner_layout, heads, spec)

        async def attempt(peer: Peer) -> bool:
            await self._check_epoch(peer)
            self._context.endpoint.hello.check_kv(peer.hello)
            if peer.hello.layout != owner_layout:
                raise ProtocolError("the manifest's layout is not its owner's")
            if not pump.done:
                self.stage = "link"
                self._link = await self._context.links.best(peer, self._fallback_reason)
                self.stage = "read"
                self.transport = self._link.name
                await pump.run(peer, self._link)
            self.stage = "release"
            return await self._release(peer, protocol.digest(pump.blocks))

        intact = await self._with_retries("hello", attempt)
        if pump.positions and not intact:
            raise LeaseLost("the lease lapsed, or was revoked or released, before the read was confirmed")

    async def decline(self) -> None:
        """Release the lease, and ask for no confirmation."""
        await self._with_retries("release", lambda peer: self._release(peer, digest=0))

    async def _with_retries(self, stage: str, attempt: Callable[[Peer], Awaitable[T]]) -> T:
        """Connect to the owner and run `attempt`, which begins at `stage`; again if a connection fails."""
        address = Address.parse(self.address)
        failures = 0
        while True:
            self.stage = stage
            peer = None
            arrived_before = self._pump.slices_arrived if self._pump else 0
            try:
                peer = await self._context.endpoint.connect(address)
                return await attempt(peer)
            except (Unavailable, TransferError) as error:
                if peer and isinstance(peer.failure, Timeout):  # another try would only wait as long again
                    raise peer.failure from None
                gained = self._pump and self._pump.slices_arrived > arrived_before
                failures = 1 if gained else failures + 1
                if failures == MAX_ATTEMPTS or error.stage == "verify":
                    raise
                if peer and self.stage == "read":
                    self._on_failed_read(peer, error)

    def _on_failed_read(self, peer: Peer, error: Error) -> None:
        log.warning("a read from %s over %s failed: %s", self.address, self.transport, error.message)
        if self._link and isinstance(error, TransferError):
            reason = self._context.links.fall_back(peer, self._link, error)
            self._fallback_reason = reason or self._fallback_reason

    async def _find(self, timeout: float | None) -> Manifest:
        """Ask the owner for the whole manifest. `timeout` counts only the wait for the offer."""
        key = self._manifest.key
        if key is None:
            raise InvalidRequest("a manifest needs a lease or a key")
        loop = asyncio.get_running_loop()

        async def attempt(peer: Peer) -> Manifest:
            nonlocal timeout
            await self._check_epoch(peer)
            started = loop.time()
            try:
                found = await peer.call(protocol.FIND, key, timeout)
            except Timeout:
                if peer.failure:
                    raise
                raise LeaseLost("nothing is on offer under this key") from None
            finally:
                if timeout is not None:
                    timeout -= loop.time() - started
            return msgspec.structs.replace(found.to_manifest(), address=self.address)

        return await self._with_retries("find", attempt)

    async def _release(self, peer: Peer, digest: int) -> bool:
        load_id = self._pump.load_id if self._pump else ""
        release = protocol.Release(self._manifest.lease, self._manifest.key, load_id, digest)
        intact = await peer.call(protocol.RELEASE, release)
        self.released = True
        return intact

    async def _check_epoch(self, peer: Peer) -> None:
        if self._manifest.epoch in ("", peer.hello.epoch):
            return
        # Either the manifest or the pooled connection is from before a restart. If it is the connection,
        # any call raises Unavailable, and the next attempt makes a new one.
        with contextlib.suppress(LeaseLost):
            await peer.call(protocol.RENEW, protocol.Renew("", 0))
        raise LeaseLost("the owner has restarted since it made this offer")
