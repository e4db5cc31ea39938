"""A reader's links: one pooled for each owner and transport, and the choice among them."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw
from msgspec.msgpack import Decoder

from pdmesh.address import Address
from pdmesh.backoff import Backoff
from pdmesh.config.schema import TransferConfig
from pdmesh.connector import protocol
from pdmesh.connector.causes import briefly, path_name
from pdmesh.connector.reader.pieces import count_pieces, worth_gathering
from pdmesh.connector.reader.shares import OwnerShare
from pdmesh.connector.transports import Transports
from pdmesh.control.messages import Hello, decode, encode
from pdmesh.control.peer import Peer
from pdmesh.data.staging.receive import ReceiveStaging
from pdmesh.data.transport import Confirmation, Link, Read, Verdict
from pdmesh.errors import Error, TransferError, Unavailable, with_context
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

# A better transport that has failed is tried again after a backoff.
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0


def was_silence(seconds: float, config: TransferConfig) -> bool:
    """Whether a connect that failed after so long is too dear to repeat, as a time-out or "no route" is."""
    return seconds > config.silence_seconds / 4


class PooledLink:
    """A link, and the staging at either end of it."""

    def __init__(
        self, name: str, link: Link, *, staged: bool, staging: ReceiveStaging | None, gathered: bool = False
    ) -> None:
        self.name = name
        self.link = link
        self.staged = staged  # at the owner's end
        self.gathered = gathered  # that staging is the one for small pieces
        self.min_piece_bytes = 0  # for loads with smaller pieces, there may be a gathered link
        self.through_host = staged or staging is not None  # at either end
        self.read = staging.staged_read(link) if staging else link.read
        self.read_and_confirm = self._read_then_confirm if staging else link.read_and_confirm
        self.read_by_key = link.read_by_key if link.reads_by_key and not staging else None
        self.shapes: dict[tuple[str, OwnerShare], Read] = {}  # short loads keep here what all have in common
        self._staging = staging

    @property
    def slice_bytes(self) -> int:
        return self._staging.slice_bytes(self.link) if self._staging else self.link.slice_bytes

    def should_gather(self, reads: Iterable[Read]) -> bool:
        """Whether these reads, which make up a load, have pieces too small for this link."""
        at_least = self.min_piece_bytes
        if not at_least:
            return False
        geometries, dense = self.link.geometries, (self.staged, self._staging is not None)
        return worth_gathering(
            [count_pieces(read.source(geometries), read.into, at_least, dense) for read in reads], at_least
        )

    async def _read_then_confirm(self, read: Read, confirmation: Confirmation) -> Verdict:
        await self.read(read)
        return await self.confirm(confirmation)

    async def confirm(self, confirmation: Confirmation) -> Verdict:
        try:
            return await self.link.confirm(confirmation)
        except TransferError:  # the bytes are here, and the control port can still confirm them
            return Verdict.UNKNOWN


@dataclass
class _LinkState:
    """The state of one transport to one owner: its link, or why it has none and when to try again."""

    pooled: PooledLink | None = None
    why_not: str = ""  # while it is set, loads pass this transport over
    failures: int = 0  # of connects, in a row
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS))
    retry_at: float = -math.inf
    connecting: asyncio.Task[PooledLink | Error] | None = None

    def may_connect(self, now: float) -> bool:
        return not self.why_not or now >= self.retry_at

    def back_off(self, reason: str, now: float) -> None:
        self.why_not = reason
        self.retry_at = now + self.backoff.next()

    def broke(self, reason: str, now: float) -> None:
        """Record a broken link. One that had long been sound is made again at once; a flapping one waits."""
        if now > self.retry_at + MAX_BACKOFF_SECONDS:
            self.backoff.reset()
            self.retry_at = now
        else:
            self.back_off(reason, now)


class LinkPool:
    """The links of one reader, which all its loads share. It picks the best transport to each owner.

    A transport that fails gives way to the next, and is tried again in the background. When the last one
    falls silent, or twice cannot be connected, `on_down` is told why.
    """

    def __init__(
        self,
        transports: Transports,
        hello: Hello,
        config: TransferConfig,
        on_down: Callable[[Peer, str], None],
    ) -> None:
        self.fallbacks = 0
        self.bytes_staged: Counter[str] = Counter()  # by transport
        self._transports = transports
        self._hello = hello
        self._config = config
        self._on_down = on_down
        self._states: dict[Peer, dict[str, _LinkState]] = {}
        self._gathered: dict[Peer, _LinkState] = {}
        self._last: dict[Peer, tuple[str, bool, str]] = {}  # see `in_use`
        self._advised: deque[str] = deque(maxlen=64)  # the latest causes
        self._connects = Tasks()
        self._closing = Tasks()

    @property
    def in_use(self) -> dict[Address, tuple[str, bool, str]]:
        """For each owner, the transport of the last read, whether it was staged, and why it was no better."""
        return {
            peer.address: (name, staged, briefly(reason))
            for peer, (name, staged, reason) in self._last.items()
        }

    async def best(self, peer: Peer, fallback_reason: str = "") -> PooledLink:
        """Return the best link that works, connecting if need be. With a `fallback_reason`, that is TCP."""
        if peer not in self._states:
            self._states[peer] = {name: _LinkState() for name in self._transports.choices}
            peer.ended.add_done_callback(lambda _: self._drop(peer))
        states = self._states[peer]
        names = ["tcp"] if fallback_reason else list(states)
        reasons = [fallback_reason] if fallback_reason else []
        for name in names:
            try:
                pooled = await self._get(peer, name, states[name])
            except Unavailable as error:
                if peer.failure:
                    raise
                reasons.append(f"no {name}: {error.message}")
                continue
            self._record_choice(peer, pooled, "; ".join(reasons))
            return pooled
        raise Unavailable("; ".join(reasons))

    async def gathered(self, peer: Peer, name: str) -> PooledLink | None:
        """A second link over this transport, to the owner's staging for small pieces, if there can be one."""
        if peer.failure:
            return None
        state = self._gathered.setdefault(peer, _LinkState())
        self._retire_gathered(peer)
        if not state.pooled:
            if not state.connecting or (state.connecting.done() and state.may_connect(time.monotonic())):
                state.connecting = self._connects.spawn(self._try_connect_gathered(peer, name, state))
            if not state.why_not:
                await asyncio.wait([state.connecting])
        return state.pooled

    async def _try_connect_gathered(self, peer: Peer, name: str, state: _LinkState) -> PooledLink | Error:
        try:
            state.pooled = await self._connect(peer, name, gathered=True)
        except Error as error:
            if not state.why_not:
                log.info("small pieces from %s are read one by one: %s", peer.address, error.message)
            state.back_off(error.message, time.monotonic())
            return error
        state.why_not = ""
        return state.pooled

    def _retire_gathered(self, peer: Peer) -> None:
        state = self._gathered.get(peer)
        if state and state.pooled and (breakage := state.pooled.link.breakage):
            self._closing.spawn(state.pooled.link.close())
            state.pooled = None
            if breakage.kind != "closed":
                state.back_off(breakage.reason, time.monotonic())

    def settled(self, peer: Peer) -> PooledLink | None:
        """What `best` returned last, if it would do so again and has no better transport to try."""
        last = self._last[peer][0] if peer in self._last else ""
        for name, state in self._states[peer].items() if last else ():
            if name == last:
                return state.pooled if state.pooled and not state.pooled.link.breakage else None
            possible = not self._why_missing(peer, name) or self._may_come_up(peer, name)
            if possible and state.may_connect(time.monotonic()):
                break
        return None

    def _record_choice(self, peer: Peer, pooled: PooledLink, reason: str) -> None:
        """Log a change of transport. The advice that comes with a cause is given once for all peers."""
        choice = (pooled.name, pooled.through_host, reason)
        if peer.failure or self._last.get(peer) == choice:
            return
        self._last[peer] = choice
        name = path_name(pooled.name, staged=pooled.through_host)
        causes = briefly(reason)
        told = causes if causes in self._advised else reason
        self._advised.append(causes)
        log.info("reading from %s over %s", peer.address, f"{name}; {told}" if told else name)

    def fall_back(self, peer: Peer, pooled: PooledLink, error: Error) -> str:
        """Record a failed read. Returns the reason for its load to go on over TCP, or "" if it cannot."""
        self._retire_if_broken(peer, pooled.name)
        if not self._has_fallback(peer, pooled.name):
            return ""
        self.fallbacks += 1
        return f"no {pooled.name}: {error.message}"

    def _why_missing(self, peer: Peer, name: str) -> str:
        """The reason that one end lacks this transport, or "" if both have it."""
        if ours := self._hello.transports[name]:
            return ours
        theirs = peer.hello.transports.get(name, "it does not know this transport")
        return f"at the peer, {theirs}" if theirs else ""

    def _may_come_up(self, peer: Peer, name: str) -> bool:
        """Whether only the peer's hello lacks this transport, and its port may have come up since."""
        return (
            name == "rdma"
            and name in self._transports.opened
            and peer.version >= 2
            and self._has_fallback(peer, name)
        )

    def _has_fallback(self, peer: Peer, name: str) -> bool:
        """Whether TCP could serve in its place."""
        return name != "tcp" and not self._why_missing(peer, "tcp")

    async def _get(self, peer: Peer, name: str, state: _LinkState) -> PooledLink:
        self._retire_if_broken(peer, name)
        if state.pooled:
            return state.pooled
        if reason := self._why_missing(peer, name):
            if not self._may_come_up(peer, name):
                raise Unavailable(reason)
            if not state.connecting:  # so that it is asked for in the background, and no load waits
                state.why_not = reason
        # All loads share one connect, which outlasts them, so that none waits for another's.
        if not state.connecting or (state.connecting.done() and state.may_connect(time.monotonic())):
            state.connecting = self._connects.spawn(self._try_connect(peer, name, state))
        if state.why_not:  # a trial can take seconds, so no load waits for it
            raise Unavailable(state.why_not)
        connecting = state.connecting
        await asyncio.wait([connecting])
        result = connecting.result()
        if isinstance(result, Error):
            raise type(result)(result.message, peer=result.peer, stage=result.stage)
        return result

    async def _try_connect(self, peer: Peer, name: str, state: _LinkState) -> PooledLink | Error:
        started = time.monotonic()
        try:
            state.pooled = await self._connect(peer, name)
        except Error as error:
            now = time.monotonic()
            log.debug("no %s to %s: %s", name, peer.address, error.message)
            unreachable = isinstance(error, Unavailable) and not peer.failure
            if state.why_not or (unreachable and self._has_fallback(peer, name)):
                state.back_off(error.message, now)
            elif unreachable:
                state.failures += 1
                if state.failures > 1 or was_silence(now - started, self._config):
                    self._on_down(peer, error.message)
            return error
        state.why_not = ""
        state.failures = 0
        return state.pooled

    async def _connect(self, peer: Peer, name: str, *, gathered: bool = False) -> PooledLink:
        staging: ReceiveStaging | None
        if gathered:
            transport, _, _, staging = await self._transports.gather_path(name)
        else:
            transport = self._transports.opened[name]
            await self._transports.prepare(name)
            staging = self._transports.receive_staging if name in self._transports.staged else None
        staged = False

        async def handshake(request: Any) -> Any:
            nonlocal staged
            reply = await peer.call(protocol.LINK, protocol.LinkRequest(name, Raw(encode(request)), gathered))
            staged = reply.staged
            return decode(Decoder(transport.reply_type), reply.answer)

        link = await transport.connect(peer.host, handshake)
        if peer.failure:
            self._closing.spawn(link.close())
            raise with_context(peer.failure, peer.address, "link")
        pooled = PooledLink(name, link, staged=staged, staging=staging, gathered=gathered)
        if gathered:
            link.on_break = lambda: self._retire_gathered(peer)
        else:
            link.on_break = lambda: self._retire_if_broken(peer, name)
            if peer.version >= 2 and self._config.gather_mib:
                pooled.min_piece_bytes = transport.min_piece_bytes
        return pooled

    def _retire_if_broken(self, peer: Peer, name: str) -> None:
        """Close a link that has broken, and count that once, however many loads have failed with it."""
        state = self._states.get(peer, {}).get(name)
        if not (state and state.pooled and (breakage := state.pooled.link.breakage)):
            return
        self._closing.spawn(state.pooled.link.close())
        state.pooled = None
        if not self._has_fallback(peer, name):
            if breakage.kind == "silence":
                self._on_down(peer, f"{breakage.reason}, over {name}")
        elif breakage.kind == "silence":
            state.back_off(breakage.reason, time.monotonic())
        elif breakage.kind == "error":
            state.broke(breakage.reason, time.monotonic())

    def _drop(self, peer: Peer) -> None:
        self._last.pop(peer, None)
        for state in (*self._states.pop(peer, {}).values(), self._gathered.pop(peer, None)):
            if state and state.pooled:
                self._closing.spawn(state.pooled.link.close())

    async def close(self) -> None:
        await self._connects.close()
        for peer in list(self._states):
            self._drop(peer)
        await self._closing.join()
