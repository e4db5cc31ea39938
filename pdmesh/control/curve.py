"""Encryption and authentication on the control plane, from the shared secret.

A caller proves a secret with its CURVE key pair, which is derived from it. A ZeroMQ server has only one key
pair, which could not stand for two secrets, so every server has the same one, and it proves nothing. The
server proves a secret in its hello instead, by signing the caller's challenge. Nobody in the middle can have
that signed: CURVE's session keys are ephemeral, and only a caller's secret key opens a session.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

import zmq
from zmq.utils import z85

from pdmesh.address import Address
from pdmesh.control.keys import Keys
from pdmesh.control.sockets import AsyncSocket, Socket
from pdmesh.errors import ConfigError, Remedy, Unauthorized

PROOF = "hello"  # the purpose of a server's signature
PROBE_SECONDS = 2.0
LINGER_SECONDS = 0.1  # for a server to see who is calling, which it can only while the connection is open
# The start of ZMTP 3's greeting. A peer answers it with its own, whose next bytes name its mechanism.
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
_GIVE_SECRET = Remedy(
    "pass secret=, or under vLLM set PDMESH_SECRET", "pass --secret-file, or set PDMESH_SECRET"
)


class KeyPair(NamedTuple):
    """A CURVE key pair, which its repr does not show."""

    public: bytes
    secret: bytes

    @classmethod
    def of(cls, secret: bytes) -> "KeyPair":
        return cls(z85.decode(zmq.curve_public(z85.encode(secret))), secret)

    def __repr__(self) -> str:
        return "KeyPair(...)"


class Curve:
    """The CURVE settings of an endpoint's sockets. Without a secret it leaves them as they are."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.callers: list[KeyPair] = []
        if keys:
            if not zmq.has("curve"):
                raise ConfigError("a secret needs a libzmq with CURVE: install pyzmq's own wheel")
            self.callers = [KeyPair.of(key) for key in keys.derive("curve caller")]
            self._server = KeyPair.of(Keys(None).derive("curve server")[0])

    def call_as(self, sock: Socket, caller: KeyPair) -> None:
        sock.curve_serverkey = self._server.public
        sock.curve_publickey, sock.curve_secretkey = caller

    def guard(self, sock: Socket, before_refusal: Callable[[], None]) -> AsyncSocket | None:
        """Have a server's socket admit only our callers, for as long as the result is open.

        Close the socket first: without an authenticator, ZeroMQ admits any key.
        """
        if not self.callers:
            return None
        admitted = {caller.public for caller in self.callers}

        def authenticate(request: list[bytes]) -> None:
            version, number, _domain, _host, _identity, mechanism, *key = request
            status = b"200" if mechanism == b"CURVE" and key[0] in admitted else b"400"
            if status != b"200":
                before_refusal()
            authenticator.send(version, number, status, b"", b"", b"")

        zap = sock.context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")
        authenticator = AsyncSocket(zap, authenticate)
        sock.curve_server = True
        sock.curve_secretkey = self._server.secret
        return authenticator

    async def explain_hang_up(self, numeric: Address) -> Unauthorized | None:
        """Return the error to raise if a peer hung up because only one end has a secret.

        ZeroMQ often closes without a reason, so this reads the mechanism from the peer's ZMTP greeting.
        """
        mechanism = b""
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(PROBE_SECONDS):
                reader, writer = await asyncio.open_connection(*numeric)
                with contextlib.closing(writer):
                    writer.write(_GREETING)
                    mechanism = (await reader.readexactly(32))[12:].rstrip(b"\0")
                    if mechanism == (b"NULL" if self.callers else b"CURVE"):
                        await asyncio.sleep(LINGER_SECONDS)
        if mechanism == b"CURVE" and not self.callers:
            return Unauthorized("the peer needs a secret, and none is set here", remedy=_GIVE_SECRET)
        if mechanism == b"NULL" and self.callers:
            return Unauthorized("a secret is set here, but the peer has none: give both ends the same")
        return None
