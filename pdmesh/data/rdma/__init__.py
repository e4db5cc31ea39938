"""One-sided READs through pyverbs, which is imported only when a transport is opened."""

from pdmesh.data.rdma.transport import RdmaTransport

__all__ = ["RdmaTransport"]
