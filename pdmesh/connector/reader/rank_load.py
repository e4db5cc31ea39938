"""The control path of a load: the calls to one owner (hello, find, link, read, release), with retries."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import msgspec

from pdmesh.address import Address
from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest, groups_of
from pdmesh.connector.ranks import Layouts
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.lease_pump import LeasePump, keep_alive
from pdmesh.connector.reader.owners import MAX_ATTEMPTS
from pdmesh.connector.reader.shares import OwnerShare
from pdmesh.control.peer import Peer
from pdmesh.errors import (
    Error,
    InvalidRequest,
    LeaseLost,
    ProtocolError,
    Timeout,
    TransferError,
    Unavailable,
    with_context,
)
from pdmesh.layout import check_groups

log = logging.getLogger(__name__)

T = TypeVar("T")


class RankLoad:
    """One manifest's share of a load: the conversation with the rank that owns it.

    Every call to that rank is made inside `_with_retries`, so a lost connection is made anew at any stage.
    """

    def __init__(self, context: ReaderContext, manifest: Manifest, listed: int) -> None:
        self.address = manifest.address
        self.stage = ""  # for errors to name; empty while nothing is asked of this owner
        self.transport = "none"
        self.staged = False
        self.released = False
        self.attachment: bytes | None = None
        self.layouts: Layouts = _layouts_in(manifest)  # for a key, empty until the owner's hello
        self.neighbours_suffice = True  # see Roster
        self._context = context
        self._manifest = manifest
        self._parsed: Address | None = None
        self._listed = listed  # how many manifests the call was given
        self._pump: LeasePump | None = None
        self._fallback_reason = ""  # once it is set, this load keeps to TCP

    @property
    def keyed(self) -> bool:
        """Whether the manifest has only a key, so that its offer has yet to be found."""
        return not self._manifest.lease

    @property
    def by_rank(self) -> bool:
        return self._manifest.by_rank

    def named(self, error: Error) -> Error:
        """A copy of `error` that names this rank's address and stage."""
        return with_context(error, self.address, self.stage or "hello")

    async def greet(self, *, check_link: bool) -> Layouts:
        """Return the owner's layouts: a whole manifest's, or else those of the owner's hello."""

        async def attempt(peer: Peer) -> Layouts:
            self._context.endpoint.hello.check_kv(peer.hello)
            return peer.hello.layouts

        if self.keyed:
            if self._manifest.key is None:
                raise InvalidRequest("a manifest needs a lease or a key")
            if check_link:
                self._check_link()
            self.layouts = await self._with_retries("hello", attempt)
            self.stage = ""
        elif not self.layouts:
            raise ProtocolError("the manifest has no layout")
        else:
            check_groups(self._context.layouts, self.layouts)
        return self.layouts

    async def find(self, timeout: float | None) -> None:
        """If the manifest has only a key, wait for its offer."""
        if self.keyed:
            self._manifest = await self._find(self._manifest.key or "", timeout)
            self.stage = ""

    async def renew(self, deadline: float) -> None:
        """Keep the lease alive until cancelled, but not past `deadline`."""

        async def attempt(peer: Peer) -> None:
            await self._check_epoch(peer)
            await keep_alive(peer, self._manifest, deadline)

        await self._context.owners.with_peer(self._parsed_address(), attempt)

    async def read(self, shares: Mapping[str, OwnerShare], spec: LoadSpec) -> None:
        """Read these shares, and return only if the owner confirms that the lease held throughout."""
        manifest = self._manifest
        if manifest.key is not None and _layouts_in(manifest) != self.layouts:
            raise LeaseLost("the owner has restarted with another layout")
        pump = self._pump = LeasePump(self._context, manifest, shares, spec)
        needs_confirmation = pump.takes_blocks or manifest.growing or manifest.attached

        async def attempt(peer: Peer) -> None:
            await self._check_epoch(peer)
            if manifest.growing or manifest.attached:
                peer.require(2, "a growing lease" if manifest.growing else "an attachment")
            self._context.endpoint.hello.check_kv(peer.hello)
            if peer.hello.layouts != self.layouts:
                raise ProtocolError("the manifest's layout is not its owner's")
            try:
                await self._run_pump(peer, pump)
                self.stage = "release"
                if not await self._release(peer, "read", pump.digest()) and needs_confirmation:
                    raise LeaseLost("the owner did not confirm the read")
            except LeaseLost as error:
                raise error if error.peer else await self._ask_why(peer, error) from None

        if not pump.done:
            self._check_link()
        await self._with_retries("hello", attempt)

    async def release(self, reason: protocol.Reason) -> None:
        """Release the lease, and ask for no confirmation."""
        await self._with_retries("release", lambda peer: self._release(peer, reason))

    async def _with_retries(self, stage: str, attempt: Callable[[Peer], Awaitable[T]]) -> T:
        """Run `attempt`, which begins at `stage`, and again if the control connection is lost."""

        def from_stage(peer: Peer) -> Awaitable[T]:
            self.stage = stage
            return attempt(peer)

        self.stage = stage
        return await self._context.owners.with_peer(
            self._parsed_address(), from_stage, lambda: self._pump.slices_arrived if self._pump else 0
        )

    async def _run_pump(self, peer: Peer, pump: LeasePump) -> None:
        """Read what is left, over a new link whenever one breaks, until the owner's link is down."""
        owners = self._context.owners
        failures = 0
        while not pump.done:
            link = None
            arrived_before = pump.slices_arrived
            self.stage = "link"
            owners.check(peer.address)
            try:
                link = await owners.links.best(peer, self._fallback_reason)
                self.stage = "read"
                self.transport = link.name if pump.takes_blocks else "none"
                self.staged = link.through_host and pump.takes_blocks
                await pump.run(peer, link)
                owners.health(peer.address).load_succeeded()
            except (Unavailable, TransferError) as error:
                if peer.failure or error.stage == "verify":
                    raise
                if link and link.link.breakage and link.link.breakage.kind == "closed":
                    continue  # it was given up to end another load's read, which is no fault of this one
                if link:
                    log.warning("a read from %s over %s failed: %s", self.address, link.name, error.message)
                    self._fallback_reason = owners.links.fall_back(peer, link, error) or self._fallback_reason
                failures = 1 if pump.slices_arrived > arrived_before else failures + 1
                if failures == MAX_ATTEMPTS:
                    raise

    def _parsed_address(self) -> Address:
        """It is parsed late, so that one bad address does not keep the other manifests from their release."""
        self._parsed = self._parsed or Address.parse(self.address)
        return self._parsed

    def _check_link(self) -> None:
        self._context.owners.check(self._parsed_address(), self._manifest.epoch)

    async def _ask_why(self, peer: Peer, error: LeaseLost) -> LeaseLost:
        """A transport and a release say only that the lease has ended. A renewal is told why."""
        try:
            await peer.call(protocol.RENEW, protocol.Renew(self._manifest.lease, 0))
        except LeaseLost as why:
            return LeaseLost(why.message)
        except Error as failure:
            log.debug("cannot ask why a lease ended: %s", failure)
        return error

    async def _find(self, key: str, timeout: float | None) -> Manifest:
        """Ask the owner for the whole manifest. `timeout` counts only the wait for the offer."""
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

    async def _release(self, peer: Peer, reason: protocol.Reason, digest: int = 0) -> bool:
        load_id = self._pump.load_id if self._pump else ""
        # A release may come before the roster has met any owner. A list that is too short still shows.
        neighbours = self.neighbours_suffice and self._listed >= peer.hello.ranks
        release = protocol.Release(
            self._manifest.lease, self._manifest.key, load_id, digest, reason, neighbours
        )
        reply = await peer.call(protocol.RELEASE, release)
        self.released = True
        if isinstance(reply, protocol.Attached):
            self.attachment = reply.attachment
            return True
        return reply

    async def _check_epoch(self, peer: Peer) -> None:
        if self._manifest.epoch in ("", peer.hello.epoch):
            return
        # Either the manifest or the pooled connection is from before a restart. If it is the connection,
        # any call raises Unavailable, and the next attempt makes a new one.
        with contextlib.suppress(LeaseLost):
            await peer.call(protocol.RENEW, protocol.Renew("", 0))
        raise LeaseLost("the owner has restarted since it made this offer")


def _layouts_in(manifest: Manifest) -> Layouts:
    return {name: layout for name, layout, _ in groups_of(manifest)} if manifest.lease else {}
