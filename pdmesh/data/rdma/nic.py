"""An open RDMA device, and the memory registered with it."""

import errno
import os
import resource
from functools import cached_property
from typing import Any, NamedTuple

from pdmesh.config.schema import TransferConfig
from pdmesh.data.device import is_gpu
from pdmesh.data.memory import Region
from pdmesh.data.rdma.cuda import CudaDriver
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.posting import WorkRequestChain
from pdmesh.data.rdma.verbs import ACCESS_LOCAL_WRITE, ACCESS_RELAXED_ORDERING, ACCESS_REMOTE_READ, Verbs
from pdmesh.errors import Unavailable

HOW_TO_PIN = (
    "raise it with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's `--ulimit memlock=-1`"
)


class Registration(NamedTuple):
    """A region under its local key and its remote key. It lasts until `mr` is closed, or is garbage."""

    mr: Any
    local: RegisteredRegion
    remote: RegisteredRegion
    is_dma_buf: bool


class Nic:
    """A device context and protection domain, with the device's limits.

    `event_fd` turns readable when there are asynchronous events.
    """

    def __init__(self, device: str, config: TransferConfig) -> None:
        self.name = device
        self.config = config
        self.verbs = verbs = Verbs()
        self.closed = False
        self._pinned = 0  # bytes
        _raise_memlock_limit()
        with verbs.failing_as(Unavailable, f"cannot open {device}"):
            self.context, self.event_fd = verbs.open_with_events(
                lambda: verbs.device.Context(name=device), "async_fd"
            )
            self.pd = verbs.pd.PD(self.context)
            limits = self.context.query_device()
            ports = map(self.context.query_port, range(1, limits.phys_port_cnt + 1))
            self.max_message: int = min(port.max_msg_sz for port in ports)
        self.max_requests: int = limits.max_qp_wr
        self.max_completions: int = limits.max_cqe
        self.max_reads_issued: int = limits.max_qp_init_rd_atom
        self.max_reads_answered: int = limits.max_qp_rd_atom
        self.sge = verbs.wr.SGE(0, 0, 0)

    @cached_property
    def chain(self) -> WorkRequestChain:
        return WorkRequestChain(self.verbs)

    def register(self, region: Region, *, shared: bool, as_dma_buf: bool = False) -> Registration:
        """Register `region`. Its remote key opens it only if it is `shared`.

        GPU memory is registered like any other if nvidia-peermem is loaded, and otherwise as a dma-buf.
        """
        # Nothing looks at the bytes before their completion, so PCIe may deliver them in any order.
        access = ACCESS_LOCAL_WRITE | ACCESS_RELAXED_ORDERING | (ACCESS_REMOTE_READ if shared else 0)
        if as_dma_buf:
            mr, iova = self._register_dma_buf(region, access)
        else:
            try:
                mr = self.verbs.mr.MR(self.pd, region.length, access, address=region.address)
            except self.verbs.Error as error:
                if is_gpu(region.device):
                    return self.register(region, shared=shared, as_dma_buf=True)
                raise self._registration_error(region.length, error) from None
            iova = region.address
            self._pinned += region.length
        local = RegisteredRegion(region.address, region.length, iova, mr.lkey)
        remote = RegisteredRegion(region.address, region.length, iova, mr.rkey)
        return Registration(mr, local, remote, as_dma_buf)

    def _register_dma_buf(self, region: Region, access: int) -> tuple[Any, int]:
        try:
            fd, offset = CudaDriver().export(region)
            try:
                return self.verbs.mr.DmaBufMR(self.pd, region.length, access, fd, offset), offset
            except (TypeError, AttributeError):  # older releases take no descriptor, or lack the class
                raise Unavailable("this pyverbs is older than release 44, and takes no dma-buf") from None
            finally:
                os.close(fd)  # the registration holds the buffer
        except (Unavailable, self.verbs.Error) as error:
            raise Unavailable(
                f"{self.name} cannot reach the memory of {region.device}: {error}. GPUDirect needs "
                "`modprobe nvidia-peermem`, or NVIDIA's open kernel modules on Linux 5.12 or later"
            ) from None

    def buffer(self, nbytes: int, access: int) -> Any:
        """A small zeroed MR with memory of its own."""
        self.check_open()
        try:
            return self.verbs.mr.MR(self.pd, nbytes, access)
        except self.verbs.Error as error:
            raise self._registration_error(nbytes, error) from None

    def _registration_error(self, nbytes: int, error: Exception) -> Unavailable:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        may_be_memlock = getattr(error, "error_code", None) in (errno.ENOMEM, errno.EPERM)
        if may_be_memlock and limit != resource.RLIM_INFINITY:
            return Unavailable(
                f"RDMA must pin at least {(nbytes + self._pinned) / 2**20:,.1f} MiB, beside what else this "
                f"process pins, but its memlock limit is {limit / 2**20:,.1f} MiB: {HOW_TO_PIN}"
            )
        return Unavailable(f"cannot register {nbytes / 2**20:,.1f} MiB with {self.name}: {error}")

    def events(self) -> set[int]:
        """The types of the asynchronous events since the last call."""
        types: set[int] = set()
        while True:
            try:
                event = self.context.get_async_event()
            except self.verbs.Error:  # none is waiting
                return types
            types.add(int(event.event_type))
            event.ack()  # or destroying the object that it is about would wait for ever

    def close(self) -> None:
        """Close the context. pyverbs closes all that was made from it too."""
        self.closed = True
        try:
            self.context.close()
        except self.verbs.Error:  # the device has been removed
            return

    def check_open(self) -> None:
        """Raise Unavailable once closed, when pyverbs would follow a null pointer."""
        if self.closed:
            raise Unavailable("the RDMA transport is closed")


def _raise_memlock_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
