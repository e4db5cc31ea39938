"""Zero-copy TCP: blocking sockets on worker threads, spliced from one pool and received into the other."""

from pdmesh.data.tcp.transport import TcpTransport

__all__ = ["TcpTransport"]
