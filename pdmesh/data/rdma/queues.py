"""Reliable connected queue pairs: the owner's, which only answer, and the reader's, which only post."""

import contextlib
import ipaddress
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pdmesh.data.rdma import verbs as abi
from pdmesh.data.rdma.handshake import QueuePairInfo, negotiate
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.ports import Port
from pdmesh.data.rdma.posting import KeyedRequests, post_extended
from pdmesh.errors import TransferError, Unavailable

# A queue pair has at most 16 READs outstanding on common NICs, which is too few for the line rate, and a bond
# gives it one member. So a path has four for large reads, beside the first, which is for small ones.
QUEUE_PAIRS = 5
QUEUE_DEPTH = 2048
# A silent peer is given up after 7 tries of 4.096 us * 2**16, about 2 s. To Soft-RoCE, 7 retries is endless.
ACK_TIMEOUT = 16
RETRIES = 6
HOP_LIMIT = 64


class QueuePairs(ABC):
    """One end of some reliable connections between two ports. `info` is what the peer needs to connect."""

    access: ClassVar[int]  # what the peer may do through them

    def __init__(self, nic: Nic, port: Port, count: int, max_reads: int) -> None:
        nic.check_open()
        self.nic = nic
        self.port = port
        self.max_message = nic.max_message  # once connected, the lesser of the two ends'
        with (
            nic.verbs.failing_as(Unavailable, f"cannot create a queue pair on {port.name}"),
            contextlib.ExitStack() as resources,
        ):
            self._cq = self._create_cq(resources, count)
            self._qps = [resources.enter_context(self._create_qp()) for _ in range(count)]
            self._resources = resources.pop_all()
        first, *more = (qp.qp_num for qp in self._qps)
        self.info = QueuePairInfo(
            link_layer=port.link_layer,
            address=port.address,
            lid=port.lid,
            qpn=first,
            psn=secrets.randbits(24),
            mtu=port.mtu,
            max_message=nic.max_message,
            max_reads=max_reads,
            more_qpns=tuple(more),
        )

    @property
    def count(self) -> int:
        return len(self._qps)

    @abstractmethod
    def _create_cq(self, resources: contextlib.ExitStack, count: int) -> Any:
        """The completion queue that `count` queue pairs share. It goes on `resources`."""

    @abstractmethod
    def _create_qp(self) -> Any: ...

    def _create_plain(self, depth: int) -> Any:
        qp, cq = self.nic.verbs.qp, self._cq
        capacity = qp.QPCap(max_send_wr=depth)
        return qp.QP(
            self.nic.pd, qp.QPInitAttr(qp_type=abi.QPT_RC, scq=cq, rcq=cq, cap=capacity, sq_sig_all=0)
        )

    def connect(self, peer: QueuePairInfo) -> None:
        """Connect as many queue pairs as the peer has, under the limits that both ends can keep."""
        self.nic.check_open()
        limits = negotiate(self.info, peer)
        self.max_message = limits.max_message
        verbs, port, config = self.nic.verbs, self.port, self.nic.config
        address = ipaddress.ip_address(peer.address)
        # An IPv4 address goes into a GID as ::ffff:a.b.c.d.
        packed = address.packed if address.version == 6 else bytes(10) + b"\xff\xff" + address.packed
        route = verbs.addr.GlobalRoute(
            dgid=verbs.addr.GID(packed.hex(":", 2)),
            sgid_index=port.gid_index,
            hop_limit=HOP_LIMIT,
            traffic_class=config.rdma_traffic_class,
        )
        attr = verbs.qp.QPAttr(port_num=port.port)
        # InfiniBand switches by LID and RoCE by GID. Both accept a global route, and some ports need one.
        attr.ah_attr = verbs.addr.AHAttr(
            port_num=port.port, dlid=peer.lid, sl=config.rdma_service_level, is_global=1, gr=route
        )
        attr.pkey_index = port.pkey_index
        attr.qp_access_flags = self.access
        attr.rq_psn = peer.psn
        attr.sq_psn = self.info.psn
        attr.path_mtu = abi.MTUS.index(limits.mtu) + 1
        is_responder = bool(self.access)
        attr.max_rd_atomic = 1 if is_responder else limits.max_reads
        attr.max_dest_rd_atomic = limits.max_reads if is_responder else 1
        attr.timeout = ACK_TIMEOUT
        attr.retry_cnt = RETRIES
        with verbs.failing_as(Unavailable, f"{port.name} at {port.address} has no path to {peer.address}"):
            while len(self._qps) > len(peer.qpns):
                self._qps.pop().close()
            for qp, number in zip(self._qps, peer.qpns, strict=False):
                attr.dest_qp_num = number
                qp.to_rts(attr)

    def close(self) -> None:
        """Destroy the queue pairs, after which the NIC touches no memory for them. It may be called twice."""
        # That fails only if the device has been removed, and then it writes nothing either.
        with contextlib.suppress(self.nic.verbs.Error):
            self._resources.close()


class Responder(QueuePairs):
    """The owner's end. Its NIC answers reads by itself, so nothing is ever posted or completed here."""

    access = abi.ACCESS_REMOTE_READ

    def __init__(self, nic: Nic, port: Port, count: int) -> None:
        super().__init__(nic, port, count, nic.max_reads_answered)

    def _create_cq(self, resources: contextlib.ExitStack, count: int) -> Any:
        return resources.enter_context(self.nic.verbs.cq.CQ(self.nic.context, 1))

    def _create_qp(self) -> Any:
        return self._create_plain(depth=1)


class Requester(QueuePairs):
    """The reader's end. `fd` turns readable when any of its queue pairs has completions."""

    access = 0

    def __init__(self, nic: Nic, port: Port, count: int = QUEUE_PAIRS) -> None:
        self.depth = min(QUEUE_DEPTH, nic.max_requests, nic.max_completions // count)  # of each queue pair
        super().__init__(nic, port, count, nic.max_reads_issued)

    def _create_cq(self, resources: contextlib.ExitStack, count: int) -> Any:
        verbs, context = self.nic.verbs, self.nic.context
        self._channel, self.fd = verbs.open_with_events(lambda: verbs.cq.CompChannel(context), "fd")
        resources.enter_context(self._channel)
        # An error completes every request, signalled or not.
        self._capacity = count * self.depth
        cq = resources.enter_context(verbs.cq.CQ(context, self._capacity, None, self._channel))
        cq.req_notify()
        return cq

    def _create_qp(self) -> Any:
        return self._create_extended() or self._create_plain(self.depth)

    def _create_extended(self) -> Any:
        """An extended queue pair, or None if the provider has none."""
        nic, qp = self.nic, self.nic.verbs.qp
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

    def post(self, index: int, batch: Sequence[KeyedRequests], tag: int, flags: int) -> None:
        """Post on the queue pair of this index."""
        nic, qp = self.nic, self._qps[index]
        try:
            if isinstance(qp, nic.verbs.qp.QPEx):
                post_extended(qp, nic.sge, batch, tag, flags)
            else:
                nic.chain.post(qp, batch, tag, flags)
        except nic.verbs.Error as error:
            raise TransferError(f"cannot post reads: {error}") from None

    def completions(self) -> list[tuple[int, str | None]]:
        """The tag of each completion so far, with its error if it has one. Later ones will signal `fd`."""
        verbs = self.nic.verbs
        try:
            with contextlib.suppress(verbs.Error):  # no event is waiting
                self._channel.get_cq_event(self._cq)
                self._cq.ack_events(1)
            self._cq.req_notify()  # before the poll, or a completion between the two would go unnoticed
            _, done = self._cq.poll(self._capacity)
        except verbs.Error as error:
            raise TransferError(f"cannot poll for completions: {error}") from None
        return [(wc.wr_id, verbs.cq.cqe_status_to_str(wc.status) if wc.status else None) for wc in done]

    def flush(self) -> None:
        """Stop the NIC. Every request that is still posted completes with an error."""
        verbs = self.nic.verbs
        for qp in self._qps:
            with contextlib.suppress(verbs.Error):  # the device is gone, and closing is all that is left
                qp.modify(verbs.qp.QPAttr(qp_state=abi.QPS_ERR), abi.QP_STATE)
