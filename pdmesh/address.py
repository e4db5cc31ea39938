"""The one parser for addresses: host names, IPv4 and IPv6, with or without a port."""

import asyncio
import ipaddress
import re
import socket
from typing import NamedTuple

from pdmesh.errors import ConfigError, Remedy, Unavailable

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]{1,253}))(?::(?P<port>\d{1,5}))?", re.A)


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class Address(NamedTuple):
    """A host, by name or number, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        """Read `host:port` or `[ipv6]:port`. Given a default, the port may be left out."""
        if not isinstance(text, str):
            raise ConfigError(f"{text!r} is not an address: write a string, like '127.0.0.1:8001'")
        text = text.strip()
        match = _HOST_AND_PORT.fullmatch(f"[{text}]" if text.count(":") > 1 and _as_ip(text) else text)
        if not match or (match["ipv6"] and not _as_ip(match["ipv6"])):
            raise ConfigError(f"{text!r} is not an address: write host:port, or [::1]:port for IPv6")
        address = cls(match["ipv6"] or match["name"], int(match["port"] or default_port or 0))
        if not match["port"] and default_port is None:
            raise ConfigError(f"{text!r} has no port: write it like {address._replace(port=8001)}")
        if address.port > 65535:
            raise ConfigError(f"{text!r} has a port above 65535")
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        """No name is looked up: a name may be a client's, and a look-up would reach its owner's server."""
        ip = _as_ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    async def resolve(self) -> "Address":
        """The same address with a numeric host. IPv4 comes first, so that both ends of a name pick alike."""
        if _as_ip(self.host):
            return self
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"cannot resolve {self.host!r}: {error}") from None
        *_, sockaddr = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(sockaddr[0]), self.port)

    async def for_listening(self, *, insecure: bool) -> "Address":
        """Resolve an address to bind, and refuse one that other machines could reach unasked."""
        numeric = await self.resolve()
        if not insecure and not numeric.is_loopback:
            raise ConfigError(
                f"{self.host} is not a loopback address, and anyone who can reach it could read the KV cache",
                remedy=Remedy(
                    "set a secret (secret=, or security.secret), or insecure=True if the network is trusted",
                    "set a secret (--secret-file or PDMESH_SECRET), or --insecure if the network is trusted",
                ),
            )
        return numeric

    def advertised(self, advertise: str | None) -> "Address":
        """What peers should dial to reach this bound address. A wildcard becomes the host's name."""
        if advertise:
            return Address.parse(advertise, self.port)
        ip = _as_ip(self.host)
        return self._replace(host=socket.gethostname()) if ip and ip.is_unspecified else self
