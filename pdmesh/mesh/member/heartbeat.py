"""A node's side of membership: it finds its routers, sends them heartbeats, and lends them its tokenizer."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from pdmesh.backoff import Backoff
from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.control.server import Session
from pdmesh.errors import Error, InvalidRequest, Timeout, Unauthorized, Unavailable
from pdmesh.mesh.protocol.discovery import DaemonAddress
from pdmesh.mesh.protocol.membership import (
    HEARTBEAT,
    TOKENIZER,
    Heartbeat,
    LentTokenizer,
    NodeReport,
    Unreached,
    digest_of,
    fingerprint,
    retry_backoff,
)
from pdmesh.mesh.protocol.messages import Nothing, RouterStatus
from pdmesh.tasks import Tasks
from pdmesh.text.tokenizer import Tokenizer
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
DIAL_BACK_SECONDS = 2.0  # a router that takes longer is worth a warning
JOINED = RouterStatus("joined")
_STATES: dict[type[Error], str] = {
    Unavailable: "unreachable",
    Timeout: "unreachable",
    Unauthorized: "unauthorized",
}


def routers_of(config: Config) -> list[DaemonAddress]:
    return [DaemonAddress(router) for router in config.node.routers]


def _failed(error: Error) -> RouterStatus:
    remedy = f": {error.remedy.in_commands}" if error.remedy else ""
    return RouterStatus(_STATES.get(type(error), "refused"), error.message + remedy)


@dataclass
class _Registration:
    """A connection on which a router takes this node's heartbeats."""

    address: str
    peer: Peer
    unreached: Unreached | None = None  # the latest reply


class HeartbeatSender:
    """The tasks that keep a node joined to its routers.

    Inside `async with`, the node is a member of every router of `node.routers` that it can reach. It has
    joined one only once that router has dialled it back, since it gets no work before.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        config: Config,
        tokenizer: Tokenizer | None,
        describe: Callable[[], NodeReport],
    ) -> None:
        self._endpoint = endpoint
        self._config = config
        self._tokenizer = tokenizer
        self._describe = describe
        self._tokenizer_digest = ""
        self._registrations: dict[str, _Registration] = {}  # by the router's epoch
        self._statuses: dict[str, RouterStatus] = {}  # by address, as last logged
        self._tasks = Tasks()
        endpoint.server.stream(TOKENIZER, self._lend_tokenizer)

    async def __aenter__(self) -> Self:
        routers = routers_of(self._config)
        if routers and self._tokenizer:
            files = await in_thread(self._tokenizer.files)
            self._tokenizer_digest = digest_of(files).hex() if files else ""
        for router in routers:
            self._statuses[str(router)] = RouterStatus("unreachable", "its name is being looked up")
            self._tasks.spawn(self._resolve_forever(router))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._tasks.close()

    def routers(self) -> dict[str, RouterStatus]:
        """For each router's address, whether the node has joined it, and why not."""
        return self._statuses | {each.address: self._status_of(each) for each in self._registrations.values()}

    def announce(self) -> None:
        """Send a heartbeat now, since the node's state, role or links have changed.

        It is queued before this returns, so a router hears of a drain even if the node then exits at once.
        """
        for registration in self._registrations.values():
            with suppress(Error):
                registration.peer.open(HEARTBEAT, self._heartbeat()).cancel()

    async def _resolve_forever(self, name: DaemonAddress) -> None:
        """Keep a task for each of the name's addresses. A failed look-up leaves the last one in force."""
        listed: set[str] = set()
        tasks: dict[str, asyncio.Task[None]] = {}
        while True:
            try:
                routers = await name.each()
            except Unavailable as error:
                self._record(str(name), _failed(error))
            else:
                listed.clear()
                listed.update(map(str, routers))
                tasks = {address: task for address, task in tasks.items() if not task.done()}
                if str(name) not in listed:  # its addresses speak for it
                    self._statuses.pop(str(name), None)
                for router in routers:
                    if str(router) not in tasks:
                        self._statuses[str(router)] = RouterStatus("unreachable", "it has not answered yet")
                        tasks[str(router)] = self._tasks.spawn(self._stay_joined(router, listed))
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _stay_joined(self, router: DaemonAddress, listed: set[str]) -> None:
        """Join one router, and join it again after each failure, for as long as it is `listed`.

        One that is no longer listed may be finishing its streams, so it is kept until it hangs up.
        """
        address = str(router)
        backoff = retry_backoff()
        while address in listed:
            try:
                peer = await router.connect(self._endpoint)
                if other := self._registrations.get(peer.hello.epoch):  # one router under two names
                    if other.address != address:
                        self._statuses.pop(address, None)
                    await asyncio.wait([other.peer.ended])
                else:
                    await self._send_heartbeats(_Registration(address, peer), backoff)
            except Error as error:
                self._record(address, _failed(error))
            await asyncio.sleep(backoff.next())
        self._statuses.pop(address, None)

    async def _send_heartbeats(self, registration: _Registration, backoff: Backoff) -> None:
        """Send heartbeats until the connection ends, which raises its failure."""
        peer = registration.peer
        if self._config.model.is_upstream:
            peer.require(2, f"a node beside {self._config.model.engine}")
        self._registrations[peer.hello.epoch] = registration  # first, so that `announce` misses no router
        seconds = self._config.routing.heartbeat_seconds
        waited = 0.0
        try:
            while True:
                registration.unreached = await peer.call(HEARTBEAT, self._heartbeat())
                backoff.reset()
                status = self._status_of(registration)
                if status == JOINED or registration.unreached or waited >= DIAL_BACK_SECONDS:
                    self._record(registration.address, status)
                await asyncio.wait([peer.ended], timeout=seconds)
                waited += seconds
        finally:
            del self._registrations[peer.hello.epoch]

    def _status_of(self, registration: _Registration) -> RouterStatus:
        """The router's own session here shows that it has dialled back, whatever its version."""
        if registration.unreached:
            return RouterStatus("not_dialled_back", registration.unreached.reason)
        epoch = registration.peer.hello.epoch
        if any(session.hello.epoch == epoch for session in self._endpoint.server.sessions.values()):
            return JOINED
        own = self._describe().node.address
        return RouterStatus("not_dialled_back", f"the router has not dialled this node back at {own}")

    def _record(self, address: str, status: RouterStatus) -> None:
        if self._statuses.get(address) == status:
            return
        self._statuses[address] = status
        if status == JOINED:
            log.info("joined the router at %s", address)
        else:
            alone = "" if JOINED in self.routers().values() else "this node is on no router: "
            log.warning(
                "%scannot join the router at %s, and will keep trying: %r", alone, address, status.reason
            )

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(
            self._describe(),
            self._config.routing.heartbeat_seconds,
            len(self._registrations),
            self._config.cache.prefix_caching,
            self._tokenizer_digest,
            hears_why=True,
        )

    async def _lend_tokenizer(self, session: Session, _: Nothing) -> AsyncGenerator[LentTokenizer, None]:
        if not self._tokenizer:
            raise InvalidRequest("only this node's server has a tokenizer")
        files = await asyncio.to_thread(self._tokenizer.files)
        if not files:
            raise InvalidRequest("the model's tokenizer has code of its own, and cannot be lent")
        yield LentTokenizer(files, await asyncio.to_thread(fingerprint, self._tokenizer))
