"""The addresses of this network namespace, from getifaddrs(3)."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator

from pdmesh.errors import Unavailable

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network

LINK_LOCAL = ipaddress.IPv6Network("fe80::/64")
# Where sockaddr_in, sockaddr_in6 and sockaddr_ll hold their address: (offset, bytes).
ADDRESS_FIELD: dict[int, tuple[int, int]] = {
    socket.AF_INET: (4, 4),
    socket.AF_INET6: (8, 16),
    socket.AF_PACKET: (12, 6),
}


class _IfAddrs(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def local_addresses() -> dict[IPAddress, Subnet]:
    """Each address that a RoCE GID of this namespace can stand for, with its subnet."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise Unavailable(f"cannot list the network interfaces: {os.strerror(ctypes.get_errno())}")
    try:
        return dict(_walk(first.value))
    finally:
        libc.freeifaddrs(first)


def default_gid(mac: bytes) -> ipaddress.IPv6Address:
    """The link-local GID that the kernel makes of an interface's MAC address, even where IPv6 is off."""
    eui64 = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    return LINK_LOCAL[int.from_bytes(eui64)]


def _walk(pointer: int | None) -> Iterator[tuple[IPAddress, Subnet]]:
    while pointer:
        entry = _IfAddrs.from_address(pointer)
        pointer = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else None
        if family not in ADDRESS_FIELD:
            continue
        offset, nbytes = ADDRESS_FIELD[family]
        packed = ctypes.string_at(entry.address + offset, nbytes)
        if family == socket.AF_PACKET:
            yield default_gid(packed), LINK_LOCAL
        else:
            prefix = int.from_bytes(ctypes.string_at(entry.netmask + offset, nbytes)).bit_count()
            yield ipaddress.ip_address(packed), ipaddress.ip_network((packed, prefix), strict=False)
