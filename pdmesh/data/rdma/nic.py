"""An open port, and the memory registered with it."""

import errno
import os
import resource
from functools import cached_property
from typing import Any

from pdmesh.data.memory import Region
from pdmesh.data.rdma.cuda import CudaDriver
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.ports import Port
from pdmesh.data.rdma.posting import WorkRequestChain
from pdmesh.data.rdma.verbs import ACCESS_LOCAL_WRITE, ACCESS_RELAXED_ORDERING, ACCESS_REMOTE_READ, Verbs
from pdmesh.errors import Unavailable

QUEUE_DEPTH = 2048
HOW_TO_PIN = (
    "raise it with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's `--ulimit memlock=-1`"
)


class Nic:
    """A device context and protection domain on one port, with its limits and its memory regions."""

    def __init__(self, port: Port, traffic_class: int) -> None:
        self.port = port
        self.traffic_class = traffic_class
        self.verbs = Verbs()
        self.closed = False
        self._registered: list[Any] = []  # pyverbs deregisters an MR that nothing refers to
        _raise_memlock_limit()
        with self.verbs.failing_as(Unavailable, f"cannot open {port.name}"):
            self.context = self.verbs.device.Context(name=port.device)
            self.pd = self.verbs.pd.PD(self.context)
            device = self.context.query_device()
            self.max_message: int = self.context.query_port(port.port).max_msg_sz
        self.depth: int = min(QUEUE_DEPTH, device.max_qp_wr, device.max_cqe)
        self.max_reads_issued: int = device.max_qp_init_rd_atom
        self.max_reads_answered: int = device.max_qp_rd_atom
        self.sge = self.verbs.wr.SGE(0, 0, 0)

    @cached_property
    def chain(self) -> WorkRequestChain:
        return WorkRequestChain(self.verbs)

    def register(self, region: Region, *, shared: bool) -> tuple[RegisteredRegion, RegisteredRegion]:
        """The region under its local key and its remote key, which opens it only if it is `shared`."""
        # Nothing looks at the bytes before their completion, so PCIe may deliver them in any order.
        access = ACCESS_LOCAL_WRITE | ACCESS_RELAXED_ORDERING | (ACCESS_REMOTE_READ if shared else 0)
        try:  # this serves GPU memory too, if nvidia-peermem is loaded
            mr = self.verbs.mr.MR(self.pd, region.length, access, address=region.address)
            iova = region.address
        except self.verbs.Error as error:
            if region.device.type != "cuda":
                raise self._registration_error(region.length, error) from None
            mr, iova = self._register_dma_buf(region, access)
        self._registered.append(mr)
        local = RegisteredRegion(region.address, region.length, iova, mr.lkey)
        remote = RegisteredRegion(region.address, region.length, iova, mr.rkey)
        return local, remote

    def _register_dma_buf(self, region: Region, access: int) -> tuple[Any, int]:
        try:
            fd, offset = CudaDriver().export(region)
            try:
                return self.verbs.mr.DmaBufMR(self.pd, region.length, access, fd, offset), offset
            finally:
                os.close(fd)  # the registration holds the buffer
        except (Unavailable, self.verbs.Error) as error:
            raise Unavailable(
                f"{self.port.name} cannot reach the memory of {region.device}: {error}. GPUDirect needs "
                "`modprobe nvidia-peermem`, or NVIDIA's open kernel modules on Linux 5.12 or later"
            ) from None

    def buffer(self, nbytes: int, access: int) -> Any:
        """A small zeroed MR with memory of its own."""
        try:
            return self.verbs.mr.MR(self.pd, nbytes, access)
        except self.verbs.Error as error:
            raise self._registration_error(nbytes, error) from None

    def _registration_error(self, nbytes: int, error: Exception) -> Unavailable:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        may_be_memlock = getattr(error, "error_code", None) in (errno.ENOMEM, errno.EPERM)
        if may_be_memlock and limit != resource.RLIM_INFINITY:
            needed = nbytes + sum(mr.length for mr in self._registered)
            return Unavailable(
                f"RDMA must pin at least {needed / 2**20:,.1f} MiB, beside what else this process pins, "
                f"but its memlock limit is {limit / 2**20:,.1f} MiB: {HOW_TO_PIN}"
            )
        return Unavailable(f"cannot register {nbytes / 2**20:,.1f} MiB with {self.port.name}: {error}")

    def close(self) -> None:
        """Close the context. pyverbs closes all that was made from it too."""
        self.closed = True
        self.context.close()

    def check_open(self) -> None:
        """Raise Unavailable once closed, when pyverbs would follow a null pointer."""
        if self.closed:
            raise Unavailable("the RDMA transport is closed")


def _raise_memlock_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
