"""The ipc transport: GPU to GPU on one host, through a mapping of the owner's memory."""

from pdmesh.data.ipc.transport import IpcTransport

__all__ = ["IpcTransport"]
