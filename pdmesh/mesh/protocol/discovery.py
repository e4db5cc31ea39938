"""Finding a daemon's control port, from what a person would write."""

import asyncio
import socket
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec

from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import ConfigError, ProtocolError, Unavailable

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
        self._is_url = bool(is_url)
        self._address = Address.parse(rest.partition("/")[0], 80) if is_url else Address.parse(rest)

    def __str__(self) -> str:
        return f"http://{self._address}" if self._is_url else str(self._address)

    async def each(self) -> list["DaemonAddress"]:
        """A target for every address that the name has now. As in `Address.resolve`, IPv4 hides IPv6."""
        hosts = await _hosts_of(self._address.host)
        hosts = {host for host in hosts if ":" not in host} or hosts
        scheme = "http://" if self._is_url else ""
        return [DaemonAddress(f"{scheme}{Address(host, self._address.port)}") for host in sorted(hosts)]

    async def connect(self, endpoint: Endpoint) -> Peer:
        if self._is_url:
            return await endpoint.connect(await self.look_up())
        try:
            return await endpoint.connect(self._address)
        except (Unavailable, ProtocolError):
            with suppress(Unavailable):  # it may be a URL that lacks its http://
                return await endpoint.connect(await self.look_up())
            raise

    async def look_up(self) -> Address:
        """The control address of the daemon that serves HTTP here."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REPLY_SECONDS)) as session,
                session.get(f"http://{self._address}/live", allow_redirects=False) as response,
            ):
                is_small = response.status == 200 and (response.content_length or 0) in range(1, 4096)
                body = await response.read() if is_small else b""
            port = msgspec.json.decode(body, type=Live).control_port
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach {self}: {str(error) or 'no answer'}") from None
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise Unavailable(f"{self} is not a pdmesh daemon") from None
        if port is None:
            raise Unavailable(f"{self} is still starting")
        return self._address._replace(port=port)


async def _hosts_of(name: str) -> set[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot resolve {name!r}: {error}") from None
    return {str(sockaddr[0]) for *_, sockaddr in found}
