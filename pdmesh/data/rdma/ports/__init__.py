"""The RDMA ports of this machine, and which of them a pool uses."""

from pdmesh.data.rdma.ports.discovery import LinkLayer, Port
from pdmesh.data.rdma.ports.selection import Selection, describe, select

__all__ = ["LinkLayer", "Port", "Selection", "describe", "select"]
