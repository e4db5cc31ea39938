"""Both ends of RDMA."""

from collections.abc import Awaitable, Callable
from typing import Self

from pdmesh.data.transport import HangUp, Link, Site, Transport
from pdmesh.errors import Unavailable


class RdmaTransport(Transport[None, None]):
    name = "rdma"
    reaches_gpu = True
    ask_type = answer_type = type(None)

    @classmethod
    async def open(cls, site: Site) -> Self:
        raise Unavailable("RDMA needs pyverbs: install the system's python3-pyverbs")

    def accept(self, ask: None) -> tuple[None, HangUp]:
        raise Unavailable("RDMA is not open")

    async def connect(self, host: str, handshake: Callable[[None], Awaitable[None]]) -> Link:
        raise Unavailable("RDMA is not open")

    async def close(self) -> None:
        """Nothing is held."""
