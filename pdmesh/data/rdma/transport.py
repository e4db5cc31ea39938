"""Both ends of RDMA: the pools are registered once with each NIC, and each reader gets its queue pairs."""

import contextlib
import ipaddress
import secrets
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

import numpy as np

from pdmesh.backoff import Backoff
from pdmesh.data.device import is_gpu
from pdmesh.data.memory import HOST, Region
from pdmesh.data.rdma.cuda import write_flusher
from pdmesh.data.rdma.handshake import (
    PROOF_BYTES,
    TOKEN_BYTES,
    PathReply,
    QueuePairInfo,
    RdmaHandshakeReply,
    RdmaHandshakeRequest,
    validate_reply,
    validate_request,
)
from pdmesh.data.rdma.link import RdmaLink
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.nic_set import NicSet, OpenNic
from pdmesh.data.rdma.path import Path
from pdmesh.data.rdma.ports import Port
from pdmesh.data.rdma.posting import KeyedRequests
from pdmesh.data.rdma.queues import Requester, Responder
from pdmesh.data.rdma.requests import BatchLimit, RequestPlanner, Windows
from pdmesh.data.rdma.slot_reads import SlotBuffers
from pdmesh.data.rdma.verbs import ACCESS_LOCAL_WRITE
from pdmesh.data.transport import Breakage, Disconnect, Link, Transport, TransportContext
from pdmesh.errors import TransferError, Unavailable

REPEATS = PROOF_BYTES // TOKEN_BYTES
# A link that lacks a path is made again after a backoff. A dead path can stall that for a second.
FIRST_RENEWAL_SECONDS = 10.0
MAX_RENEWAL_SECONDS = 900.0

Handshake = Callable[[RdmaHandshakeRequest], Awaitable[RdmaHandshakeReply]]


class RdmaTransport(Transport[RdmaHandshakeRequest, RdmaHandshakeReply]):
    """The transport over InfiniBand or RoCE. The owner's NIC answers reads without its processor."""

    name = "rdma"
    reaches_gpu = True
    min_piece_bytes = 16 << 10  # one core cannot post smaller ones as fast as a NIC reads them
    request_type = RdmaHandshakeRequest
    reply_type = RdmaHandshakeReply

    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._proof = np.frombuffer(bytearray(self._token * REPEATS), dtype=np.uint8)
        self._buffers = SlotBuffers()
        proof = Region(self._proof.ctypes.data, PROOF_BYTES, HOST)
        self._nics = NicSet(context, proof, self._buffers.region, self._on_new_ports)
        self._own: list[Port] = []  # those that the links were last told to use
        self._flush: Callable[[], None] | None = None
        self._served: Counter[str] = Counter()  # readers' paths, by port
        self._links: weakref.WeakSet[RdmaLink] = weakref.WeakSet()
        self._renewals: dict[str, Backoff] = {}  # by host

    @classmethod
    async def open(cls, context: TransportContext) -> Self:
        transport = cls(context)
        try:
            await transport._nics.start()
            transport._own = transport._nics.own
            if any(is_gpu(region.device) for region in context.regions):
                transport._flush = write_flusher(context.device)
        except BaseException:
            await transport.close()
            raise
        return transport

    def accept(self, request: RdmaHandshakeRequest) -> tuple[RdmaHandshakeReply, Disconnect]:
        """Answer each of the reader's ports from one of ours. A version 1 reader has one, and no `ends`."""
        validate_request(request)
        paths: list[PathReply] = []
        taken: Counter[str] = Counter()
        with contextlib.ExitStack() as stack:
            for end in request.ends or [request.end]:
                port = min(self._facing(end), key=lambda port: (taken[port.name], self._served[port.name]))
                opened = self._nics[port]
                responder = Responder(opened.nic, port, len(end.qpns))
                stack.callback(responder.close)
                refusal = None
                try:
                    responder.connect(end)
                    taken[port.name] += 1
                except Unavailable as error:
                    if not request.ends:
                        raise
                    responder.close()
                    refusal = error.message
                paths.append(
                    PathReply(responder.info, tuple(opened.shared), opened.proof, opened.slots, refusal)
                )
            self._served.update(taken)
            stack.callback(self._served.subtract, taken)
            disconnect = stack.pop_all().close
        first, *more = self._context.sources
        reply = RdmaHandshakeReply(
            end=paths[0].end,
            geometry=first,
            windows=paths[0].windows,
            proof=paths[0].proof,
            token=self._token,
            more_geometries=tuple(more) or None,
            paths=tuple(paths) if request.ends else None,
            short_of_ports=self._nics.is_short or None,
        )
        return reply, disconnect

    def _facing(self, end: QueuePairInfo) -> list[Port]:
        """Those of our ports that are on the subnet of `end`; or if none is, all of them."""
        own = self._nics.require_ports()
        names = {port.name for port in own}
        return [port for port in self._on_subnet_of(end) if port.name in names] or own

    def _on_subnet_of(self, end: QueuePairInfo) -> list[Port]:
        selection = self._nics.selection
        return selection.on_subnet_of(end.link_layer, end.address) if selection else []

    async def connect(self, host: str, handshake: Handshake) -> Link:
        """Link from our own ports. If they are on another rail and fail, link from one on the owner's."""
        own = self._nics.require_ports()
        answered: list[QueuePairInfo] = []

        async def noting_ports(request: RdmaHandshakeRequest) -> RdmaHandshakeReply:
            reply = await handshake(request)
            validate_reply(reply, len(request.ends or ()))
            answered.extend(path.end for path in reply.all_paths)
            return reply

        try:
            return await self._connect(host, own, noting_ports)
        except Unavailable:
            near = {port.name: port for end in answered for port in self._on_subnet_of(end)[:1]}
            if not near or any(ipaddress.ip_address(e.address) in p.subnet for e in answered for p in own):
                raise
        for port in near.values():
            await self._nics.open(port)
        return await self._connect(host, list(near.values()), noting_ports)

    async def _connect(self, host: str, ports: Sequence[Port], handshake: Handshake) -> RdmaLink:
        async with contextlib.AsyncExitStack() as on_failure:
            nics = [self._nics[port] for port in ports]
            requesters = [
                on_failure.enter_context(contextlib.closing(Requester(opened.nic, port)))
                for opened, port in zip(nics, ports, strict=True)
            ]
            ends = tuple(requester.info for requester in requesters)
            reply = await handshake(RdmaHandshakeRequest(ends[0], ends))
            trials: dict[Path, tuple[Nic, PathReply]] = {}
            problems = []
            for unanswered in requesters[len(reply.all_paths) :]:  # by a version 1 owner
                unanswered.close()
            for opened, requester, answer in zip(nics, requesters, reply.all_paths, strict=False):
                try:
                    path = self._path(opened, requester, answer)
                except Unavailable as error:
                    problems.append(error.message)
                    requester.close()
                else:
                    on_failure.push_async_callback(path.close)
                    trials[path] = opened.nic, answer
            if not trials:
                raise Unavailable(problems[0])
            link = self._link(list(trials), reply)
            link.on_degraded = lambda: self._renew_later(host, link)
            on_failure.push_async_callback(link.close)
            await link.start(lambda path: _trial_read(path, *trials[path], reply.token))
            on_failure.pop_all()
        self._links.add(link)
        if problems:
            link.degrade(problems[0])
        elif reply.short_of_ports:
            self._renew_later(host, link)
        return link

    def _path(self, opened: OpenNic, requester: Requester, answer: PathReply) -> Path:
        if answer.refusal:
            raise Unavailable(f"at the peer, {answer.refusal}")
        requester.connect(answer.end)
        theirs = [*answer.windows, *filter(None, [answer.slots])]
        return Path(
            requester, theirs, [*opened.local, opened.slot_buffers], self._context.config.silence_seconds
        )

    def _link(self, paths: Sequence[Path], reply: RdmaHandshakeReply) -> RdmaLink:
        """A link whose batches fit each of these paths."""
        limit = BatchLimit(*map(min, zip(*(path.batch_limit for path in paths), strict=True)))
        theirs, ours = Windows(reply.windows), Windows(self._context.regions)
        planner = RequestPlanner(reply.geometries, theirs, ours, limit)
        slots = reply.all_paths[0].slots
        return RdmaLink(planner, paths, self._buffers, slots.address if slots else None, self._flush)

    def _renew_later(self, host: str, link: RdmaLink) -> None:
        backoff = self._renewals.setdefault(host, Backoff(FIRST_RENEWAL_SECONDS, MAX_RENEWAL_SECONDS))
        link.renew_after(backoff.next())

    def _on_new_ports(self) -> None:
        """Fail the paths whose port is gone, without waiting for a time-out, and move links to new ports."""
        active = self._nics.selection.gids if self._nics.selection else ()
        moved, self._own = self._nics.own != self._own, self._nics.own
        if moved:
            self._renewals.clear()
        for link in list(self._links):
            for path in list(link.paths):
                if path.port not in active:
                    path.fail(Breakage("error", f"{path.port.name} is down, or has changed its address"))
            if moved and not link.broken and not set(self._own) <= {path.port for path in link.paths}:
                link.renew_after(0)

    async def close(self) -> None:
        await self._nics.close()


async def _trial_read(path: Path, nic: Nic, answer: PathReply, token: bytes) -> None:
    """Read the owner's token, and one byte of its pool, which may lie behind another PCI path."""
    proof, pool = answer.proof, answer.windows[0]
    with nic.buffer(PROOF_BYTES + 1, ACCESS_LOCAL_WRITE) as scratch:
        requests = [
            KeyedRequests(proof.key, scratch.lkey, [proof.iova], [scratch.buf], [PROOF_BYTES]),
            KeyedRequests(pool.key, scratch.lkey, [pool.iova], [scratch.buf + PROOF_BYTES], [1]),
        ]
        try:
            await path.trial(requests)
            if scratch.read(PROOF_BYTES, 0) != token * REPEATS:
                raise TransferError("the wrong bytes came")
        except TransferError as error:
            raise Unavailable(
                f"a trial read from {answer.end.address} through {path.port} did not work: {error}. "
                "Check the route and the MTU between them, or choose other ports with "
                "transfer.rdma_device or transfer.rdma_subnet"
            ) from None
