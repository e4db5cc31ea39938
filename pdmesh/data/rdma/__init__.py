"""The RDMA transport: one-sided READs through pyverbs, which is imported only when it is needed."""

from pdmesh.data.rdma.ports import Port, describe
from pdmesh.data.rdma.transport import RdmaTransport

__all__ = ["Port", "RdmaTransport", "describe"]
