"""Reliable connected queue pairs: the owner's, which only answers, and the reader's, which only posts."""

import contextlib
import ipaddress
import os
import secrets
import threading
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

from pdmesh.data.rdma import verbs as abi
from pdmesh.data.rdma.handshake import LinkLimits, QueuePairInfo, negotiate
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.posting import post_extended
from pdmesh.data.rdma.requests import Requests
from pdmesh.errors import TransferError, Unavailable

# A silent peer is given up after 7 tries of 4.096 us * 2**16, about 2 s. To Soft-RoCE, 7 retries is endless.
ACK_TIMEOUT = 16
RETRIES = 6
HOP_LIMIT = 64


class QueuePair(ABC):
    """One end of a reliable connection. `info` is what the peer needs to connect to it."""

    access: ClassVar[int]  # what the peer may do through it

    def __init__(self, nic: Nic, max_reads: int) -> None:
        nic.check_open()
        self._nic = nic
        with (
            nic.verbs.failing_as(Unavailable, f"cannot create a queue pair on {nic.port.name}"),
            contextlib.ExitStack() as resources,
        ):
            self._qp = resources.enter_context(self._create(resources))
            self._resources = resources.pop_all()
        port = nic.port
        self.info = QueuePairInfo(
            link_layer=port.link_layer,
            address=port.address,
            lid=port.lid,
            qpn=self._qp.qp_num,
            psn=secrets.randbits(24),
            mtu=port.mtu,
            max_message=nic.max_message,
            max_reads=max_reads,
        )

    @abstractmethod
    def _create(self, resources: contextlib.ExitStack) -> Any:
        """The QP. What it needs goes on `resources`, to be closed after it."""

    def _create_plain(self, cq: Any, depth: int) -> Any:
        qp = self._nic.verbs.qp
        capacity = qp.QPCap(max_send_wr=depth)
        return qp.QP(
            self._nic.pd, qp.QPInitAttr(qp_type=abi.QPT_RC, scq=cq, rcq=cq, cap=capacity, sq_sig_all=0)
        )

    def connect(self, peer: QueuePairInfo) -> LinkLimits:
        """Bring the queue pair to ready-to-send, under the limits that both ends can keep."""
        self._nic.check_open()
        limits = negotiate(self.info, peer)
        verbs, port = self._nic.verbs, self._nic.port
        address = ipaddress.ip_address(peer.address)
        # An IPv4 address goes into a GID as ::ffff:a.b.c.d.
        packed = address.packed if address.version == 6 else bytes(10) + b"\xff\xff" + address.packed
        route = verbs.addr.GlobalRoute(
            dgid=verbs.addr.GID(packed.hex(":", 2)),
            sgid_index=port.gid_index,
            hop_limit=HOP_LIMIT,
            traffic_class=self._nic.traffic_class,
        )
        attr = verbs.qp.QPAttr(port_num=port.port)
        # InfiniBand switches by LID and RoCE by GID. Both accept a global route, and some ports need one.
        attr.ah_attr = verbs.addr.AHAttr(port_num=port.port, dlid=peer.lid, is_global=1, gr=route)
        attr.qp_access_flags = self.access
        attr.dest_qp_num = peer.qpn
        attr.rq_psn = peer.psn
        attr.sq_psn = self.info.psn
        attr.path_mtu = abi.MTUS.index(limits.mtu) + 1
        is_responder = bool(self.access)
        attr.max_rd_atomic = 1 if is_responder else limits.max_reads
        attr.max_dest_rd_atomic = limits.max_reads if is_responder else 1
        attr.timeout = ACK_TIMEOUT
        attr.retry_cnt = RETRIES
        with verbs.failing_as(Unavailable, f"{port.name} at {port.address} has no path to {peer.address}"):
            self._qp.to_rts(attr)
        return limits

    def close(self) -> None:
        """Destroy the queue pair, after which the NIC touches no memory for it. It may be called twice."""
        self._resources.close()


class Responder(QueuePair):
    """The owner's end. Its NIC answers reads by itself, so nothing is ever posted or completed here."""

    access = abi.ACCESS_REMOTE_READ

    def __init__(self, nic: Nic) -> None:
        super().__init__(nic, nic.max_reads_answered)

    def _create(self, resources: contextlib.ExitStack) -> Any:
        return self._create_plain(
            resources.enter_context(self._nic.verbs.cq.CQ(self._nic.context, 1)), depth=1
        )


class Requester(QueuePair):
    """The reader's end. `fd` turns readable when there are completions."""

    access = 0
    _channel_lock = threading.Lock()  # descriptors are numbered per process, across all transports

    def __init__(self, nic: Nic) -> None:
        self.depth = nic.depth
        super().__init__(nic, nic.max_reads_issued)

    def _create(self, resources: contextlib.ExitStack) -> Any:
        nic = self._nic
        self._open_channel(resources)
        # An error completes every request, signalled or not.
        self._cq = resources.enter_context(nic.verbs.cq.CQ(nic.context, self.depth, None, self._channel))
        self._cq.req_notify()
        qp = self._create_extended()
        if qp:
            self._post = partial(post_extended, qp, nic.sge)
        else:
            qp = self._create_plain(self._cq, self.depth)
            self._post = partial(nic.chain.post, qp)
        return qp

    def _create_extended(self) -> Any:
        """An extended queue pair, or None if the provider has none."""
        nic, qp = self._nic, self._nic.verbs.qp
        attr = qp.QPInitAttrEx(
            qp_type=abi.QPT_RC,
            scq=self._cq,
            rcq=self._cq,
            cap=qp.QPCap(max_send_wr=self.depth),
            pd=nic.pd,
            comp_mask=abi.QP_INIT_ATTR_PD | abi.QP_INIT_ATTR_SEND_OPS_FLAGS,
            send_ops_flags=abi.QP_EX_WITH_RDMA_READ,
        )
        try:
            return qp.QPEx(nic.context, attr)
        except nic.verbs.Error:
            return None

    def _open_channel(self, resources: contextlib.ExitStack) -> None:
        """Open the completion channel, and find its descriptor.

        Older releases of pyverbs do not tell it. Then it is the one that is new in /proc/self/fd.
        """
        channel_class = self._nic.verbs.cq.CompChannel
        with self._channel_lock:
            before = set() if hasattr(channel_class, "fd") else _blocking_channels()
            self._channel = resources.enter_context(channel_class(self._nic.context))
            new = {self._channel.fd} if hasattr(channel_class, "fd") else _blocking_channels() - before
            if len(new) != 1:
                raise Unavailable("cannot find the completion channel's descriptor in /proc/self/fd")
            self.fd: int = new.pop()
            os.set_blocking(self.fd, False)

    def post(self, batch: Requests, tag: int) -> None:
        try:
            self._post(batch, tag)
        except self._nic.verbs.Error as error:
            raise TransferError(f"cannot post reads: {error}") from None

    def completions(self) -> list[tuple[int, str | None]]:
        """The tag of each completion so far, with its error if it has one. Later ones will signal `fd`."""
        verbs = self._nic.verbs
        try:
            with contextlib.suppress(verbs.Error):  # no event is waiting
                self._channel.get_cq_event(self._cq)
                self._cq.ack_events(1)
            self._cq.req_notify()  # before the poll, or a completion between the two would go unnoticed
            _, done = self._cq.poll(self.depth)
        except verbs.Error as error:
            raise TransferError(f"cannot poll for completions: {error}") from None
        return [(wc.wr_id, verbs.cq.cqe_status_to_str(wc.status) if wc.status else None) for wc in done]

    def flush(self) -> None:
        """Stop the NIC. Every request that is still posted completes with an error."""
        verbs = self._nic.verbs
        with contextlib.suppress(verbs.Error):  # the device is gone, and closing is all that is left
            self._qp.modify(verbs.qp.QPAttr(qp_state=abi.QPS_ERR), abi.QP_STATE)


def _blocking_channels() -> set[int]:
    """The completion channels that no Requester has claimed."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # closed meanwhile
            if os.readlink(f"/proc/self/fd/{fd}").endswith("[infinibandevent]") and os.get_blocking(fd):
                found.add(fd)
    return found
