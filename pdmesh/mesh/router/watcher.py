"""The I/O behind a router's registry: heartbeats, a connection back to each node, and its KV events."""

import asyncio
import logging
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

from pdmesh.address import Address
from pdmesh.config.schema import RoutingConfig
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.control.server import Session
from pdmesh.errors import Error, Mismatch, ProtocolError, Timeout, Unavailable
from pdmesh.mesh.protocol.kv_events import follow
from pdmesh.mesh.protocol.membership import (
    HEARTBEAT,
    TOKENIZER,
    Heartbeat,
    LentTokenizer,
    Unreached,
    fingerprint,
    retry_backoff,
)
from pdmesh.mesh.protocol.messages import Nothing
from pdmesh.mesh.router.lost import LostNodes
from pdmesh.mesh.router.placement import POLICIES
from pdmesh.mesh.router.registry import Member, ModelGroup, Registry
from pdmesh.tasks import Tasks
from pdmesh.text.tokenizer import Tokenizer, rebuild_tokenizer
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
TOKENIZER_SECONDS = 60.0


@dataclass
class _Watch:
    """The task that keeps a connection to one node, and the sessions on which that node sends heartbeats."""

    task: asyncio.Task[None]
    sessions: set[Session] = field(default_factory=set)  # a node may be back before its old one has ended


class NodeWatcher:
    """The tasks that keep a Registry up to date. They run inside `async with`.

    It sets `complete` once `expected` nodes, or else one, have joined and been dialled.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        routing: RoutingConfig,
        registry: Registry,
        expected: int,
        complete: asyncio.Event,
    ) -> None:
        self.resyncs = 0
        self.lost = LostNodes(time.monotonic)
        self._endpoint = endpoint
        self._uses_caches = POLICIES[routing.policy].uses_caches
        self._registry = registry
        self._expected = expected
        self._complete = complete
        self._watches: dict[Member, _Watch] = {}
        self._by_address: dict[Address, Member] = {}  # who last answered there
        self._tokenizer_fetches: WeakKeyDictionary[ModelGroup, asyncio.Task[None]] = WeakKeyDictionary()
        self._tasks = Tasks()
        self._closed = False
        endpoint.server.answer(HEARTBEAT, self._on_heartbeat)

    async def __aenter__(self) -> Self:
        self._tasks.spawn(self._advance_clock())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        await self._tasks.close()

    async def tokenizer(self, group: ModelGroup) -> Tokenizer | None:
        """The group's tokenizer, after waiting for one that is being fetched."""
        if fetch := self._tokenizer_fetches.get(group):
            await asyncio.wait([fetch])
        return group.tokenizer

    async def _advance_clock(self) -> None:
        """Time is counted, not read from a clock, so a router that was paused does not blame its nodes."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._registry.now += TICK_SECONDS

    def _on_heartbeat(self, session: Session, heartbeat: Heartbeat) -> Unreached | None:
        if self._closed:
            raise Unavailable("the router is shutting down")
        member = self._registry.get(session.hello.epoch)
        if member and not member.is_still(heartbeat):
            self._remove(member)
            member = None
        if member:
            self._registry.record_heartbeat(member, heartbeat)
            self._ensure_tokenizer(member)
        else:
            member = self._registry.add(session.hello, heartbeat)
            member.host = session.host
            self.lost.came_back(member.node)
            self._watches[member] = _Watch(self._tasks.spawn(self._watch(member)))
        sessions = self._watches[member].sessions
        if session not in sessions:
            sessions.add(session)
            session.on_end.callback(self._on_session_end, member, session)
        return Unreached(member.dial_error) if member.dial_error and heartbeat.hears_why else None

    def _on_session_end(self, member: Member, session: Session) -> None:
        if watch := self._watches.get(member):
            watch.sessions.discard(session)
            if not watch.sessions:
                self._remove(member)
                self._record_departure(member, session)

    def _record_departure(self, member: Member, session: Session) -> None:
        reason = _why_lost(member, session)
        if reason and not self._closed and not self._registry.has_successor(member):
            self.lost.add(member.node, reason)
            level = logging.INFO if member.node.state == "stopped" else logging.WARNING
            log.log(level, "lost the node %r: %r", member.node.id, reason)
        else:
            log.info("the node %r left", member.node.id)

    def _remove(self, member: Member) -> None:
        self._watches.pop(member).task.cancel()
        self._registry.remove(member)
        if self._by_address.get(member.address) is member:
            del self._by_address[member.address]

    async def _watch(self, member: Member) -> None:
        """Keep a connection to the node. That it can reach the router does not show the reverse."""
        backoff = retry_backoff()
        while True:
            try:
                peer = await self._endpoint.connect(member.address)
                if peer.hello.epoch != member.hello.epoch:
                    raise Unavailable("another process answers there")
                self._on_reached(member, peer)
                backoff.reset()
                await self._index_cache(member, peer)
                dial_error = (
                    f"the connection to {member.address} ended: {peer.failure and peer.failure.message}"
                )
            except Error as error:
                dial_error = _why_unreachable(member, error)
            if dial_error != member.dial_error:
                level = logging.INFO if member.peer else logging.WARNING  # most likely it has stopped
                log.log(
                    level, "cannot reach the node %r, and will keep trying: %r", member.node.id, dial_error
                )
            self._registry.mark_lost(member, dial_error)
            self._check_complete()
            await asyncio.sleep(backoff.next())

    def _on_reached(self, member: Member, peer: Peer) -> None:
        former = self._by_address.get(member.address)
        if former and former is not member:
            self._remove(former)
            log.info("the node %r left its address to %r", former.node.id, member.node.id)
        log.info("the %s node %r joined from %s", member.node.role, member.node.id, member.address)
        self._by_address[member.address] = member
        self._registry.mark_reached(member, peer)
        self._ensure_tokenizer(member)
        self._check_complete()

    def _check_complete(self) -> None:
        if self._complete.is_set() or len(self._watches) < self._expected:
            return
        if sum(bool(member.peer or member.dial_error) for member in self._registry) >= self._expected:
            self._complete.set()

    async def _index_cache(self, member: Member, peer: Peer) -> None:
        """Index the node's cache until the connection ends."""
        if not (self._uses_caches and member.heartbeat.prefix_caching):
            await asyncio.wait([peer.ended])
        placement = member.group.placement
        backoff = retry_backoff()
        while not peer.failure:
            try:
                async with aclosing(follow(peer)) as replies:
                    async for reply in replies:
                        for change in reply.changes:
                            apply = placement.stored if change.kind == "stored" else placement.removed
                            apply(member, change.medium, change.hashes)
            except Error as error:
                if not peer.failure:
                    self.resyncs += 1
                    log.info("reading the cache of %r anew: %r", member.node.id, str(error))
            placement.forget(member)
            if not peer.failure:
                await asyncio.wait([peer.ended], timeout=backoff.next())

    def _ensure_tokenizer(self, member: Member) -> None:
        if member.peer and member.heartbeat.tokenizer and member.group not in self._tokenizer_fetches:
            self._tokenizer_fetches[member.group] = self._tasks.spawn(
                self._fetch_tokenizer(member, member.peer)
            )

    async def _fetch_tokenizer(self, member: Member, peer: Peer) -> None:
        try:
            lent = await peer.call(TOKENIZER, Nothing(), TOKENIZER_SECONDS)
            member.group.tokenizer = await in_thread(partial(_rebuild, lent, member.model.name))
        except (Unavailable, Timeout):
            del self._tokenizer_fetches[member.group]  # the next heartbeat tries again
        except Error as error:
            log.warning("nodes of %r are sent text, and placed by load: %r", member.model.name, str(error))


def _why_unreachable(member: Member, error: Error) -> str:
    """The cause of a failed dial, and what to change. Both the router and the node show it."""
    address = member.address
    if address.is_loopback and member.host and not Address(member.host, 0).is_loopback:
        return f"the node advertises the loopback address {address}, but is at {member.host}: set its --host"
    if isinstance(error, Timeout):
        return f"the router gets no answer at {address}: check firewalls, and the node's --advertise"
    cause = error.message.removeprefix("cannot connect: ")
    if isinstance(error, ProtocolError):
        cause = "what answers there is no pdmesh control port"
    return f"the router cannot dial {address}: {cause}; check the node's --host and --advertise"


def _why_lost(member: Member, session: Session) -> str | None:
    """None if the node left on purpose. An idle one may be gone before the end of its drain is read."""
    if member.last_state in ("draining", "drained"):
        return None
    return "it was stopped without a drain" if member.node.state == "stopped" else session.why_ended


def _rebuild(lent: LentTokenizer, name: str) -> Tokenizer:
    tokenizer = rebuild_tokenizer(lent.files, name)
    if fingerprint(tokenizer) != lent.fingerprint:
        raise Mismatch("the router's copy of the tokenizer gives other tokens than the node's")
    return tokenizer
