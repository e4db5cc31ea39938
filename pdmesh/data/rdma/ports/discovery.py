"""The active RDMA ports of this machine, and the reason if there are none."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pdmesh.data.rdma.ports import locality
from pdmesh.data.rdma.ports.interfaces import IPAddress, Subnet, local_addresses
from pdmesh.data.rdma.ports.locality import Location
from pdmesh.data.rdma.verbs import LINK_LAYER_ETHERNET, MTUS, NODE_CA, PORT_ACTIVE, Verbs
from pdmesh.errors import Unavailable

LinkLayer = Literal["InfiniBand", "RoCE v1", "RoCE v2"]
LINK_LAYERS: tuple[LinkLayer, ...] = ("InfiniBand", "RoCE v1", "RoCE v2")  # as enum ibv_gid_type counts them
DEVICES = Path("/sys/class/infiniband")
FULL_MEMBER = 0x8000  # a P_Key's top bit; the other 15 name the partition
EFA_ADVICE = (
    "is an AWS EFA device, which pdmesh cannot use: KV goes over TCP, and since AWS limits each "
    "connection to 5 or 10 Gbit/s, set transfer.streams = 16"
)


@dataclass(frozen=True)
class Port:
    """An active port under one of its GIDs."""

    device: str
    port: int
    link_layer: LinkLayer
    gid_index: int
    address: str  # the GID, or the IPv4 address that it stands for
    subnet: Subnet  # the addresses that it reaches without a router
    lid: int
    mtu: int
    gbits: float
    location: Location
    pkey_index: int = 0

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def routable(self) -> bool:
        """False for a RoCE GID that is link-local, which a port has even if nobody gave it an address."""
        return self.link_layer == "InfiniBand" or not ipaddress.ip_address(self.address).is_link_local

    def __str__(self) -> str:
        node = "" if self.location.numa_node is None else f", NUMA node {self.location.numa_node}"
        return f"{self.name} ({self.link_layer}, GID {self.gid_index} = {self.address}, MTU {self.mtu}{node})"


def discover(verbs: Verbs) -> list[Port]:
    """Every GID of every active port that this network namespace may use."""
    try:
        devices = verbs.device.get_device_list()
    except verbs.Error:  # the kernel has no RDMA at all
        devices = []
    if not devices:
        raise Unavailable(_why_no_device())
    ports: list[Port] = []
    problems: list[str] = []
    local = local_addresses()
    for device in devices:
        name = device.name.decode()
        if device.node_type != NODE_CA:
            problems.append(f"{name} {EFA_ADVICE if _is_efa(name) else 'is neither InfiniBand nor RoCE'}")
            continue
        try:
            with verbs.device.Context(name=name) as context:
                ports += _active_ports(context, name, local, problems)
        except verbs.Error as error:
            problems.append(f"{name} cannot be used, so check access to /dev/infiniband ({error})")
    if not ports:
        raise Unavailable(f"no RDMA port is active: {'; '.join(problems)}")
    return ports


def pkey_index(port: Port, pkey: int) -> int | None:
    """Where the port's P_Key table has this partition, as a full member if it can. None if it does not."""
    table = (DEVICES / port.device / "ports" / str(port.port) / "pkeys").glob("*")
    keys = {int(entry.read_text(), 16): int(entry.name) for entry in table}
    keys.pop(0, None)  # an empty entry
    return keys.get(pkey | FULL_MEMBER, keys.get(pkey & ~FULL_MEMBER))


def _active_ports(
    context: Any, device: str, local: Mapping[IPAddress, Subnet], problems: list[str]
) -> list[Port]:
    numbers = range(1, context.query_device().phys_port_cnt + 1)
    attributes = {number: context.query_port(number) for number in numbers}
    gids = context.query_gid_table(sum(port.gid_tbl_len for port in attributes.values()))
    location = locality.of_device(DEVICES / device / "device")
    ports = []
    for number, port in attributes.items():
        if port.state != PORT_ACTIVE:
            needs = "`ip link set ... up`" if port.link_layer == LINK_LAYER_ETHERNET else "a subnet manager"
            problems.append(f"{device}:{number} is down, and needs a cable and {needs}")
            continue
        own = []
        gbits = _gbits(device, number)
        for entry in (entry for entry in gids if entry.port_num == number):
            link_layer = LINK_LAYERS[entry.gid_type]
            gid = ipaddress.IPv6Address(context.query_gid(number, entry.gid_index).gid)
            address = gid.ipv4_mapped or gid
            # The table lists the RoCE GIDs of every namespace: a pod sees its host's and its neighbours'.
            infiniband = link_layer == "InfiniBand"
            subnet = ipaddress.IPv6Network((gid, 64), strict=False) if infiniband else local.get(address)
            if subnet:
                own.append(
                    Port(
                        device=device,
                        port=number,
                        link_layer=link_layer,
                        gid_index=entry.gid_index,
                        address=str(address),
                        subnet=subnet,
                        lid=port.lid,
                        mtu=MTUS[port.active_mtu - 1],
                        gbits=gbits,
                        location=location,
                    )
                )
        if not own:
            problems.append(
                f"{device}:{number} has no GID, and needs an IP address in this network namespace"
            )
        ports += own
    return ports


def _is_efa(device: str) -> bool:
    return (DEVICES / device / "device" / "driver").resolve().name == "efa"


def _gbits(device: str, number: int) -> float:
    try:
        return float((DEVICES / device / "ports" / str(number) / "rate").read_text().split()[0])
    except OSError:
        return 0.0


def _why_no_device() -> str:
    known = sorted(path.name for path in DEVICES.glob("*"))
    if known and all(map(_is_efa, known)):
        return f"{known[0]} {EFA_ADVICE}"
    if known:
        return (
            f"the kernel has RDMA devices ({', '.join(known)}), but libibverbs sees none: install their "
            "provider (ibverbs-providers), run `modprobe ib_uverbs`, and give a container /dev/infiniband"
        )
    return (
        "this machine has no RDMA device: load the NIC's RDMA driver (such as mlx5_ib), and see `rdma link`"
    )
