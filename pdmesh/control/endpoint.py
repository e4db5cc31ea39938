"""One party to the control plane: a server, and one pooled connection to each peer that it calls."""

import secrets
from collections.abc import Mapping
from typing import Any, Self

import zmq

from pdmesh.address import Address
from pdmesh.control.curve import Curve
from pdmesh.control.keys import Keys, Secrets
from pdmesh.control.messages import MAX_GROUP_NAME, MAX_GROUPS, VERSIONS, Hello, LayoutMessage
from pdmesh.control.peer import Peer
from pdmesh.control.server import Server
from pdmesh.control.sockets import Socket
from pdmesh.errors import ConfigError, Unavailable, with_context
from pdmesh.layout import KVLayout, protocol_version
from pdmesh.threads import in_thread

MAX_SOCKETS = 32768  # a connection takes three: its own, and the two ends of its monitor


class Endpoint:
    """A control-plane server, and a pool of connections to other servers.

    It holds the KV of one `layout`, or of `layouts` by group, or none. Further keywords are fields of its
    Hello. Until `server.listen` is called, it only calls out.
    """

    def __init__(
        self,
        *,
        secret: Secrets = None,
        layout: KVLayout | None = None,
        layouts: Mapping[str, KVLayout] | None = None,
        **hello: Any,
    ) -> None:
        hello = _describe_kv({"": layout} if layout else layouts or {}) | hello
        self.keys = Keys(secret)
        self._curve = Curve(self.keys)
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._peers: dict[Address, Peer] = {}
        self._closing = False
        self.hello = Hello(epoch=secrets.token_hex(8), **hello)
        self.server = Server(self._context, self._curve, self.hello)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def connect(self, address: Address) -> Peer:
        """Return the connection to `address`, or a new one if the last has failed. The wait is bounded."""
        peer = self._live(address)
        if not peer:
            numeric = await address.resolve()
            peer = self._live(address) or self._dial(address, numeric)
        await peer.greeted.wait()
        if peer.failure:
            cause = await self._curve.explain_hang_up(peer.numeric) if peer.closed_before_hello else None
            raise with_context(cause or peer.failure, address, "hello")
        return peer

    def _live(self, address: Address) -> Peer | None:
        peer = self._peers.get(address)
        return peer if peer and not peer.failure else None

    def _dial(self, address: Address, numeric: Address) -> Peer:
        if self._closing:
            raise with_context(Unavailable("this end is shutting down"), address, "hello")
        try:
            peer = self._peers[address] = Peer(self._context, self._curve, self.hello, address, numeric)
        except zmq.ZMQError as error:
            raise with_context(Unavailable(f"cannot connect: {error}"), address, "hello") from None

        def forget(_: object) -> None:
            if self._peers.get(address) is peer:
                del self._peers[address]

        peer.ended.add_done_callback(forget)
        return peer

    async def close(self) -> None:
        """Cancel the calls being served and await their handlers, which may still call out; then hang up."""
        try:
            await self.server.close()
        finally:
            self._closing = True
            for peer in list(self._peers.values()):
                peer.close(Unavailable("this end is shutting down"), flush=peer.greeted.is_set())
            await in_thread(self._context.destroy)


def _describe_kv(layouts: Mapping[str, KVLayout]) -> dict[str, Any]:
    """The fields of a Hello for these groups. If version 1 cannot express them, it is not spoken at all."""
    if len(layouts) > MAX_GROUPS:
        raise ConfigError(f"{len(layouts)} groups are over the limit of {MAX_GROUPS}")
    if not all(isinstance(name, str) and len(name) <= MAX_GROUP_NAME for name in layouts):
        raise ConfigError(f"a group's name must be a string of at most {MAX_GROUP_NAME} characters")
    messages = {name: LayoutMessage.of(layout) for name, layout in layouts.items()}
    if not layouts:
        return {}
    if "" not in layouts:
        return {"groups": messages, "versions": (2, VERSIONS[1])}
    if len(layouts) > 1:
        raise ConfigError("one of several groups has an empty name")
    return {"layout_message": messages[""], "versions": (protocol_version(layouts[""]), VERSIONS[1])}
