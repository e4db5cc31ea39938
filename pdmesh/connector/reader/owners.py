"""The owners that a reader talks to: a control connection to each, and the health of the link."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.reader.health import FIRST_PROBE_SECONDS, LinkHealth
from pdmesh.connector.reader.links import LinkPool, was_silence
from pdmesh.connector.transports import Transports
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import Method, Request, Response
from pdmesh.control.peer import Peer, Replies
from pdmesh.errors import Error, Timeout, TransferError, Unavailable, with_context
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_ATTEMPTS = 3  # in a row, with no progress between them
MAX_OWNERS = 4096  # beyond it, the one that was used longest ago is forgotten
FORGET_SECONDS = 300.0  # an owner whose control port has been silent for so long is taken to be gone


class LinkReport(NamedTuple):
    """The state of the link to one owner."""

    transport: str  # of the last read; "none" while the link is down
    reason: str  # why it is down, or else why that was no better transport
    down: bool
    bytes_per_second: float | None
    staged: bool = False  # the last read passed through staging memory at either end


@dataclass
class _Remote:
    """All that is kept of one owner. It outlives a control connection."""

    health: LinkHealth = field(default_factory=lambda: LinkHealth(time.monotonic))
    peer: Peer | None = None
    dial: asyncio.Task[Peer | Error] | None = None
    probe: asyncio.Task[None] | None = None


class RemoteOwners:
    """A reader's way to each owner. It makes lost connections anew, and knows which links are down.

    A link goes down when its control port or its last transport falls silent or cannot be connected. Then
    `check` refuses it, and it is probed in the background until it heals, or its owner restarts or is gone.
    """

    def __init__(self, endpoint: Endpoint, transports: Transports, config: TransferConfig) -> None:
        self.links = LinkPool(transports, endpoint.hello, config, self._on_data_down)
        self.on_change: Callable[[], None] = lambda: None  # a link has gone down, or is down no more
        self._endpoint = endpoint
        self._config = config
        self._remotes: dict[Address, _Remote] = {}  # the one that was used longest ago first
        self._tasks = Tasks()
        self._closed = False

    def health(self, address: Address) -> LinkHealth:
        return self._remote(address).health

    def down(self) -> list[Address]:
        return [address for address, remote in self._remotes.items() if remote.health.why_down]

    def reports(self) -> dict[str, LinkReport]:
        in_use = self.links.in_use
        reports = {}
        for address, remote in self._remotes.items():
            rate = remote.health.rate.bytes_per_second
            if remote.health.why_down:
                reports[str(address)] = LinkReport("none", remote.health.why_down, True, rate)
            elif address in in_use:
                transport, staged, reason = in_use[address]
                reports[str(address)] = LinkReport(transport, reason, False, rate, staged)
        return reports

    def check(self, address: Address, epoch: str = "") -> None:
        """Raise Unavailable if the link is down, unless `epoch` is of another life of the owner."""
        health = self.health(address)
        if health.why_down and not (epoch and health.epoch and epoch != health.epoch):
            raise Unavailable(f"the link is down: {health.why_down}", peer=str(address), stage="link")

    def open_peer(self, address: Address) -> Peer | None:
        """The control connection, if it is open and the link is not down."""
        remote = self._remotes.get(address)
        if not (remote and remote.peer) or remote.peer.failure or remote.health.why_down:
            return None
        return remote.peer

    def raise_if_silent(self, peer: Peer) -> None:
        """For a call outside `with_peer` that has failed: another try would only wait as long again."""
        if isinstance(peer.failure, Timeout):
            self._mark_down(peer.address, f"the control port does not answer: {peer.failure.message}")
            raise peer.failure from None

    async def with_peer(
        self, address: Address, attempt: Callable[[Peer], Awaitable[T]], progress: Callable[[], int] = int
    ) -> T:
        """Run `attempt` on the control connection, and again on a new one if that turns out to be lost.

        So it must be safe to repeat. Losses count against it only while `progress` stands still.
        """
        failures = 0
        while True:
            peer = None
            progress_before = progress()
            try:
                peer = await self._connect(address)
                return await attempt(peer)
            except (Unavailable, TransferError):
                if peer and isinstance(peer.failure, Timeout):  # another try would only wait as long again
                    raise peer.failure from None
                lost = peer.failure if peer else not self.health(address).why_down
                failures = 1 if progress() > progress_before else failures + 1
                if not lost or failures == MAX_ATTEMPTS:
                    raise
            finally:
                # An idle connection's silence does not count: its owner may be busy with its next offer.
                if peer and isinstance(peer.failure, Timeout):
                    self._mark_down(address, f"the control port does not answer: {peer.failure.message}")

    @contextlib.asynccontextmanager
    async def call(
        self, address: Address, method: Method[Request, Response], request: Request, timeout: float
    ) -> AsyncIterator[tuple[Response, Replies[Response]]]:
        """Make a call that leads to a load, unless the link is down. Gives its first reply, and the rest.

        It is repeated only until that reply has come. Whatever it starts must end with its connection.
        """
        self.check(address)
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as calls:

            async def attempt(peer: Peer) -> tuple[Response, Replies[Response]]:
                replies = calls.enter_context(peer.open(method, request, deadline - time.monotonic()))
                return await replies.one(), replies

            yield await self.with_peer(address, attempt)

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        await self.links.close()

    def _remote(self, address: Address) -> _Remote:
        remote = self._remotes.pop(address) if address in self._remotes else _Remote()
        self._remotes[address] = remote
        if len(self._remotes) > MAX_OWNERS:
            self._forget(next(iter(self._remotes)))
        return remote

    def _forget(self, address: Address) -> None:
        remote = self._remotes.pop(address)
        if remote.probe:
            remote.probe.cancel()
            self.on_change()

    async def _connect(self, address: Address) -> Peer:
        """The control connection. A dial is shared, and outlasts its callers, so its silence is noticed."""
        remote = self._remote(address)
        if remote.peer and not remote.peer.failure:
            return remote.peer
        if not remote.dial or remote.dial.done():
            remote.dial = self._tasks.spawn(self._dial(address))
        dial = remote.dial
        await asyncio.wait([dial])
        result = Unavailable("the connector was closed") if dial.cancelled() else dial.result()
        if isinstance(result, Error):
            raise with_context(result, address, "hello")
        return result

    async def _dial(self, address: Address) -> Peer | Error:
        started = time.monotonic()
        try:
            peer = await self._endpoint.connect(address)
        except Error as error:
            if isinstance(error, Timeout) or was_silence(time.monotonic() - started, self._config):
                self._mark_down(address, f"the control port does not answer: {error.message}")
            elif self.health(address).why_down:  # it refuses at once, which costs a load nothing
                self._forget(address)
            return error
        if self.health(address).epoch not in ("", peer.hello.epoch):
            self._forget(address)  # it has restarted
        remote = self._remote(address)
        remote.peer = peer
        remote.health.epoch = peer.hello.epoch
        return peer

    def _on_data_down(self, peer: Peer, reason: str) -> None:
        if self.health(peer.address).epoch == peer.hello.epoch:
            self._mark_down(peer.address, reason)

    def _mark_down(self, address: Address, reason: str) -> None:
        if self._closed:
            return
        remote = self._remote(address)
        remote.health.went_down(reason)
        if not remote.probe:
            log.warning("the link to %s is down, and is probed until it heals: %s", address, reason)
            remote.probe = self._tasks.spawn(self._probe(address, remote))
            self.on_change()

    async def _probe(self, address: Address, remote: _Remote) -> None:
        """Connect to the control port and then to a transport, until both work. `_forget` cancels this."""
        health = remote.health
        answered_at = time.monotonic()
        while True:
            try:
                peer = await self._connect(address)
                answered_at = time.monotonic()
                # An owner that restarts hangs up, and is then dialled without waiting for the probe's time.
                await asyncio.wait([peer.ended], timeout=max(0, health.probe_at - answered_at))
                if not peer.failure:
                    await self.links.best(peer)
                    break
            except (Unavailable, Timeout):
                health.probe_failed()
            except Error:  # it answers, and a load will hear at once what is wrong
                break
            if time.monotonic() - answered_at > FORGET_SECONDS:
                log.warning("%s has been silent for %g s, and is forgotten", address, FORGET_SECONDS)
                self._forget(address)
                return
            await asyncio.sleep(FIRST_PROBE_SECONDS)
        log.info("the link to %s is up again", address)
        health.healed()
        remote.probe = None
        self.on_change()
