"""Keeps a router's list of nodes true: it hears heartbeats, dials each node back and follows its cache."""

import asyncio
import logging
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
from pdmesh.errors import Error, Mismatch, Timeout, Unavailable
from pdmesh.mesh.protocol.kv_events import follow
from pdmesh.mesh.protocol.membership import (
    HEARTBEAT,
    TOKENIZER,
    Heartbeat,
    LentTokenizer,
    fingerprint,
    retry_backoff,
)
from pdmesh.mesh.protocol.messages import Nothing
from pdmesh.mesh.router.registry import Member, ModelGroup, Registry
from pdmesh.tasks import Tasks
from pdmesh.text.tokenizer import Tokenizer, rebuild_tokenizer
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
TOKENIZER_SECONDS = 60.0


@dataclass
class _Watch:
    task: asyncio.Task[None]
    sessions: set[Session] = field(default_factory=set)  # a node may be back before its old one has ended


class NodeWatcher:
    """It sets `complete` once `expected` nodes, or else one, have joined and been dialled."""

    def __init__(
        self,
        endpoint: Endpoint,
        routing: RoutingConfig,
        members: Registry,
        expected: int,
        complete: asyncio.Event,
    ) -> None:
        self.resyncs = 0
        self._endpoint = endpoint
        self._uses_caches = routing.policy == "cache_aware"
        self._members = members
        self._expected = expected
        self._complete = complete
        self._watches: dict[Member, _Watch] = {}
        self._owners: dict[Address, Member] = {}  # who last answered there
        self._fetches: WeakKeyDictionary[ModelGroup, asyncio.Task[None]] = WeakKeyDictionary()
        self._tasks = Tasks()
        self._closed = False
        endpoint.server.answer(HEARTBEAT, self._hear)

    async def __aenter__(self) -> Self:
        self._tasks.spawn(self._keep_time())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        await self._tasks.close()

    async def tokenizer(self, cohort: ModelGroup) -> Tokenizer | None:
        """Waits for one that is on its way."""
        if fetch := self._fetches.get(cohort):
            await asyncio.wait([fetch])
        return cohort.tokenizer

    async def _keep_time(self) -> None:
        """Time is counted, not read from a clock, so a router that was paused does not blame its nodes."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._members.now += TICK_SECONDS

    def _hear(self, session: Session, heartbeat: Heartbeat) -> None:
        if self._closed:
            raise Unavailable("the router is shutting down")
        if member := self._members.get(session.hello.epoch):
            self._members.heard(member, heartbeat)
            self._want_tokenizer(member)
        else:
            member = self._members.add(session.hello, heartbeat)
            self._watches[member] = _Watch(self._tasks.spawn(self._watch(member)))
            log.info("the %s node %r joined from %s", member.node.role, member.node.id, member.address)
        if session not in (sessions := self._watches[member].sessions):
            sessions.add(session)
            session.on_end.callback(self._on_session_end, member, session)

    def _on_session_end(self, member: Member, session: Session) -> None:
        if watch := self._watches.get(member):
            watch.sessions.discard(session)
            if not watch.sessions:
                self._remove(member)

    def _remove(self, member: Member) -> None:
        self._watches.pop(member).task.cancel()
        self._members.remove(member)
        if self._owners.get(member.address) is member:
            del self._owners[member.address]
        log.info("the node %r left", member.node.id)

    async def _watch(self, member: Member) -> None:
        """Keep a connection to the node. That it can reach the router does not show the reverse."""
        backoff = retry_backoff()
        while True:
            try:
                peer = await self._endpoint.connect(member.address)
                if peer.hello.epoch != member.hello.epoch:
                    raise Unavailable(f"another process answers at {member.address}")
                self._on_reached(member, peer)
                backoff.reset()
                await self._follow(member, peer)
                trouble = str(peer.failure)
            except Error as error:
                trouble = str(error)
            if trouble != member.trouble:
                level = logging.INFO if member.peer else logging.WARNING  # most likely it has stopped
                log.log(level, "cannot reach the node %r, and will keep trying: %r", member.node.id, trouble)
            self._members.lost(member, trouble)
            self._count_joined()
            await asyncio.sleep(backoff.next())

    def _on_reached(self, member: Member, peer: Peer) -> None:
        if (former := self._owners.get(member.address)) and former is not member:
            self._remove(former)
        self._owners[member.address] = member
        self._members.reached(member, peer)
        self._want_tokenizer(member)
        self._count_joined()

    def _count_joined(self) -> None:
        if self._complete.is_set() or len(self._watches) < self._expected:
            return
        if sum(bool(member.peer or member.trouble) for member in self._members) >= self._expected:
            self._complete.set()

    async def _follow(self, member: Member, peer: Peer) -> None:
        """Index the node's cache until the connection ends."""
        if not (self._uses_caches and member.heartbeat.prefix_caching):
            await asyncio.wait([peer.ended])
        placement = member.cohort.placement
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

    def _want_tokenizer(self, member: Member) -> None:
        if member.peer and member.heartbeat.tokenizer and member.cohort not in self._fetches:
            self._fetches[member.cohort] = self._tasks.spawn(self._fetch_tokenizer(member, member.peer))

    async def _fetch_tokenizer(self, member: Member, peer: Peer) -> None:
        try:
            lent = await peer.call(TOKENIZER, Nothing(), TOKENIZER_SECONDS)
            member.cohort.tokenizer = await in_thread(partial(_rebuild, lent, member.model.name))
        except (Unavailable, Timeout):
            del self._fetches[member.cohort]  # the next heartbeat tries again
        except Error as error:
            log.warning("nodes of %r are sent text, and placed by load: %r", member.model.name, str(error))


def _rebuild(lent: LentTokenizer, name: str) -> Tokenizer:
    tokenizer = rebuild_tokenizer(lent.files, name)
    if fingerprint(tokenizer) != lent.fingerprint:
        raise Mismatch("the router's copy of the tokenizer gives other tokens than the node's")
    return tokenizer
