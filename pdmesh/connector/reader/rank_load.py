"""The control path of a load: the calls to one owner (hello, find, link, read, release), with retries."""

import asyncio
import contextlib
import functools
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
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.owners import MAX_ATTEMPTS, MAX_OWNERS
from pdmesh.connector.reader.shares import OwnerShare
from pdmesh.control.peer import Peer
from pdmesh.data.slots import LEASE_BYTES, key_hash, lease_token
from pdmesh.data.transport import Confirmation, Verdict
from pdmesh.errors import (
    ConfigError,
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
REMEMBERED_RELEASES = 4096
_parse = functools.lru_cache(maxsize=MAX_OWNERS)(Address.parse)


class RankLoad:
    """One manifest's share of a load: the conversation with the rank that owns it.

    Its calls are made inside `_with_retries`, so a lost connection is made anew at any stage.
    """

    def __init__(self, context: ReaderContext, manifest: Manifest, listed: int) -> None:
        self.manifest = manifest  # for a key, replaced by the whole one once that is found
        self.address = manifest.address
        self.stage = ""  # for errors to name; empty while nothing is asked of this owner
        self.transport = "none"
        self.staged = False
        self.released = False
        self.short_load_id = ""  # a LeasePump reads anew, and so has an id of its own
        self.attachment: bytes | None = None
        self.layouts: Layouts = _layouts_in(manifest)  # for a key, empty until the owner's hello
        self.neighbours_suffice = True  # see Roster
        self._context = context
        self._listed = listed  # how many manifests the call was given
        self._pump: LeasePump | None = None
        self._may_gather = True
        self._fallback_reason = ""  # once it is set, this load keeps to TCP

    @property
    def keyed(self) -> bool:
        """Whether the manifest has only a key, so that its offer has yet to be found."""
        return not self.manifest.lease

    @property
    def by_rank(self) -> bool:
        return self.manifest.by_rank

    def named(self, error: Error) -> Error:
        """A copy of `error` that names this rank's address and stage."""
        return with_context(error, self.address, self.stage or "hello")

    def open_route(self) -> tuple[Peer, PooledLink] | None:
        """The open connection and link to an owner that has these layouts. A link proves that KV agrees."""
        owners = self._context.owners
        peer = owners.open_peer(self._parsed_address())
        link = owners.links.settled(peer) if peer and peer.hello.layouts == self.layouts else None
        return (peer, link) if peer and link else None

    def is_like_us(self) -> bool:
        """Whether the owner is connected, and has our own layouts. If so, it needs no greeting."""
        try:
            peer = self._context.owners.open_peer(self._parsed_address())
        except ConfigError:  # a bad address, which the greeting or the read will name
            return False
        if not peer or peer.hello.layouts != self._context.layouts:
            return False
        if self.keyed and self.manifest.key is not None:
            self.layouts = peer.hello.layouts
        return self.layouts == peer.hello.layouts

    def adopt(self, entry: bytes | None) -> bool:
        """Take the whole manifest from the key's entry in the owner's slots. Says whether there was one."""
        if not entry:
            return False
        found = Manifest.from_bytes(entry[LEASE_BYTES:])
        if found.key != self.manifest.key or self.manifest.epoch not in ("", found.epoch):
            return False
        if _layouts_in(found) != self.layouts:
            raise ProtocolError("the manifest's layout is not its owner's")
        self.manifest = msgspec.structs.replace(found, address=self.address)
        return True

    async def greet(self, *, check_link: bool) -> Layouts:
        """Return the owner's layouts: a whole manifest's, or else those of the owner's hello."""

        async def attempt(peer: Peer) -> Layouts:
            self._context.endpoint.hello.check_kv(peer.hello)
            return peer.hello.layouts

        if self.keyed:
            if self.manifest.key is None:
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
            key = self.manifest.key or ""
            if not await self._look_up(key):
                self.manifest = await self._find(key, timeout)
                if self.layouts and _layouts_in(self.manifest) != self.layouts:
                    raise LeaseLost("the owner has restarted with another layout")
            self.stage = ""

    async def renew(self, deadline: float) -> None:
        """Keep the lease alive until cancelled, but not past `deadline`."""

        async def attempt(peer: Peer) -> None:
            await self._check_epoch(peer)
            await keep_alive(peer, self.manifest, deadline)

        await self._context.owners.with_peer(self._parsed_address(), attempt)

    async def read(self, shares: Mapping[str, OwnerShare], spec: LoadSpec) -> None:
        """Read these shares, and return only if the owner confirms that the lease held throughout."""
        manifest = self.manifest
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
                link = await self._run_pump(peer, pump)
                digest = pump.digest()
                confirmation = self.confirmation(peer, link, digest) if link else None
                verdict = Verdict.UNKNOWN
                if link and confirmation:
                    self.stage = "release"
                    verdict = await link.confirm(confirmation)
                if not await self.conclude(peer, confirmation, verdict, digest) and needs_confirmation:
                    raise LeaseLost("the owner did not confirm the read")
            except LeaseLost as error:
                raise error if error.peer else await self.ask_why(peer, error) from None

        if not pump.done:
            self._check_link()
        await self._with_retries("hello", attempt)

    def confirmation(self, peer: Peer, link: PooledLink, digest: int) -> Confirmation | None:
        """The question for the data path, unless only the `release` call can confirm this lease.

        A second load of a lease makes that call too, so that it comes after the first one's release.
        """
        manifest = self.manifest
        if not link.link.confirms or manifest.growing or manifest.attached:
            return None
        if manifest.lease in self._context.released:
            return None
        release = protocol.RELEASE.notification(self._release_message(peer, "read", digest))
        return Confirmation(lease_token(manifest.lease, digest), release)

    async def conclude(
        self, peer: Peer, confirmation: Confirmation | None, verdict: Verdict, digest: int
    ) -> bool:
        """Release a lease that has been read, one way if the data path confirmed it. Says whether it held."""
        self.stage = "release"
        if confirmation and (
            verdict is Verdict.RELEASED or (verdict is Verdict.INTACT and peer.notify(confirmation.release))
        ):
            released = self._context.released
            released[self.manifest.lease] = confirmation.release
            if len(released) > REMEMBERED_RELEASES:
                released.popitem(last=False)
            self.released = True
            return True
        if self._pump:  # whose attempt is repeated as a whole
            return await self._release(peer, "read", digest)
        return await self._with_retries("release", lambda peer: self._release(peer, "read", digest))

    def note_failed_read(self, peer: Peer, link: PooledLink, error: Error) -> bool:
        """Turn to TCP, if this load can. Returns False if the link was only closed by this end."""
        if link.link.breakage and link.link.breakage.kind == "closed":
            return False  # it was given up to end another load's read, which is no fault of this one
        log.warning("a read from %s over %s failed: %s", self.address, link.name, error.message)
        self._fallback_reason = (
            self._context.owners.links.fall_back(peer, link, error) or self._fallback_reason
        )
        return True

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

    async def _run_pump(self, peer: Peer, pump: LeasePump) -> PooledLink | None:
        """Read what is left, over a new link whenever one breaks, until the owner's link is down.

        Returns the last link, if anything was left.
        """
        link = None
        owners = self._context.owners
        failures = 0
        while not pump.done:
            link = None
            arrived_before = pump.slices_arrived
            self.stage = "link"
            owners.check(peer.address)
            try:
                link = await owners.links.best(peer, self._fallback_reason)
                if self._may_gather and link.should_gather(pump.whole_reads(peer)):
                    link = await owners.links.gathered(peer, link.name) or link
                self.stage = "read"
                self.transport = link.name if pump.takes_blocks else "none"
                self.staged = link.through_host and pump.takes_blocks
                await pump.run(peer, link)
                owners.health(peer.address).load_succeeded()
            except (Unavailable, TransferError) as error:
                if peer.failure or error.stage == "verify":
                    raise
                if link and link.gathered:
                    log.info("a load from %s goes on without gathering: %s", self.address, error.message)
                    self._may_gather = False
                    continue
                if link and not self.note_failed_read(peer, link, error):
                    continue
                failures = 1 if pump.slices_arrived > arrived_before else failures + 1
                if failures == MAX_ATTEMPTS:
                    raise
        return link

    def _parsed_address(self) -> Address:
        """It is parsed late, so that one bad address does not keep the other manifests from their release."""
        return _parse(self.address) if isinstance(self.address, str) else Address.parse(self.address)

    def _check_link(self) -> None:
        self._context.owners.check(self._parsed_address(), self.manifest.epoch)

    async def ask_why(self, peer: Peer, error: LeaseLost) -> LeaseLost:
        """A transport and a release say only that the lease has ended. A renewal is told why."""
        try:
            await peer.call(protocol.RENEW, protocol.Renew(self.manifest.lease, 0))
        except LeaseLost as why:
            return LeaseLost(why.message)
        except Error as failure:
            log.debug("cannot ask why a lease ended: %s", failure)
        return error

    async def _look_up(self, key: str) -> bool:
        """Look for the whole manifest in the owner's slots, if a link that reads them is open."""
        route = self.open_route()
        if not route:
            return False
        self.stage = "find"
        try:
            return self.adopt(await route[1].link.find(key_hash(key)))
        except TransferError:
            return False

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

    def _release_message(self, peer: Peer, reason: protocol.Reason, digest: int) -> protocol.Release:
        load_id = self._pump.load_id if self._pump else self.short_load_id
        # A release may come before the roster has met any owner. A list that is too short still shows.
        neighbours = self.neighbours_suffice and self._listed >= peer.hello.ranks
        lease = self.manifest.lease
        return protocol.Release(
            lease, None if lease else self.manifest.key, load_id, digest, reason, neighbours
        )

    async def _release(self, peer: Peer, reason: protocol.Reason, digest: int = 0) -> bool:
        # This call could overtake an earlier release that went over a link. A repeated one counts once.
        if earlier := self._context.released.get(self.manifest.lease):
            peer.notify(earlier)
        reply = await peer.call(protocol.RELEASE, self._release_message(peer, reason, digest))
        self.released = True
        if isinstance(reply, protocol.Attached):
            self.attachment = reply.attachment
            return True
        return reply

    async def _check_epoch(self, peer: Peer) -> None:
        if self.manifest.epoch in ("", peer.hello.epoch):
            return
        # Either the manifest or the pooled connection is from before a restart. If it is the connection,
        # any call raises Unavailable, and the next attempt makes a new one.
        with contextlib.suppress(LeaseLost):
            await peer.call(protocol.RENEW, protocol.Renew("", 0))
        raise LeaseLost("the owner has restarted since it made this offer")


def _layouts_in(manifest: Manifest) -> Layouts:
    return {name: layout for name, layout, _ in groups_of(manifest)} if manifest.lease else {}
