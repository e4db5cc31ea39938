"""A daemon's address as a person writes it, and the way from that to its control port."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec

from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import ConfigError, Error, ProtocolError, Unavailable

REPLY_SECONDS = 10.0  # the timeout of a call that a daemon answers at once


class Live(msgspec.Struct, frozen=True):
    """The body of `GET /live`."""

    control_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None  # None while the daemon starts


class DaemonAddress:
    """A daemon, named by its control address `host:port` or by its URL `http://host:port`."""

    def __init__(self, text: str) -> None:
        scheme, is_url, rest = text.strip().rpartition("://")
        if is_url and scheme.lower() != "http":
            raise ConfigError(f"{text!r} is neither a control address host:port nor an http:// URL")
        self.is_url = bool(is_url)
        self._address = Address.parse(rest.partition("/")[0], 80) if is_url else Address.parse(rest)

    def __str__(self) -> str:
        return f"http://{self._address}" if self.is_url else str(self._address)

    async def each(self) -> list["DaemonAddress"]:
        """One for every address that the name has now. As in `Address.resolve`, IPv4 hides IPv6."""
        hosts = await _hosts_of(self._address.host)
        hosts = {host for host in hosts if ":" not in host} or hosts
        scheme = "http://" if self.is_url else ""
        return [DaemonAddress(f"{scheme}{Address(host, self._address.port)}") for host in sorted(hosts)]

    def as_url(self) -> "DaemonAddress":
        """The same host and port, known to be the HTTP port."""
        return DaemonAddress(f"http://{self._address}")

    async def connect_if_control(
        self, endpoint: Endpoint, get_live: Callable[[], Awaitable[Live]]
    ) -> Peer | None:
        """Find out which port this is. Return a connection if it is the control port, and None if HTTP.

        A bare `host:port` is tried as the control port first, but may be a URL that lacks its http://.
        `get_live` finds that out, in the way that the caller would go on to speak HTTP.
        """
        if self.is_url:
            return None
        try:
            return await endpoint.connect(self._address)
        except (Unavailable, ProtocolError):
            with suppress(Error):
                await get_live()
                return None
            raise

    async def connect(self, endpoint: Endpoint) -> Peer:
        """Connect to the daemon's control port, whichever of its ports this is."""
        peer = await self.connect_if_control(endpoint, self._live)
        return peer or await endpoint.connect(await self.look_up())

    async def look_up(self) -> Address:
        """The control address of the daemon that serves HTTP here."""
        port = (await self._live()).control_port
        if port is None:
            raise Unavailable(f"{self} is still starting")
        return self._address._replace(port=port)

    async def _live(self) -> Live:
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REPLY_SECONDS)) as session,
                session.get(f"http://{self._address}/live", allow_redirects=False) as response,
            ):
                is_small = response.status == 200 and (response.content_length or 0) in range(1, 4096)
                body = await response.read() if is_small else b""
            return msgspec.json.decode(body, type=Live)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise cannot_reach(str(self), error) from None
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise Unavailable(f"{self} is not a pdmesh daemon") from None


def cannot_reach(url: str, error: Exception) -> Unavailable:
    """The error for an HTTP request that got no response, without aiohttp's particulars."""
    number = error.errno if isinstance(error, OSError) else None  # negative if the look-up failed
    cause = os.strerror(number) if number and number > 0 else str(error) or "no answer"
    return Unavailable(f"cannot reach {url}: {cause}")


async def _hosts_of(name: str) -> set[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot resolve {name!r}: {error}") from None
    return {str(sockaddr[0]) for *_, sockaddr in found}
