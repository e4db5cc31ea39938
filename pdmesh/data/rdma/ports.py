"""The RDMA ports of this machine, and which one to use."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import Region
from pdmesh.data.rdma import locality
from pdmesh.data.rdma.locality import UNKNOWN_LOCATION, Location
from pdmesh.data.rdma.verbs import LINK_LAYER_ETHERNET, MTUS, NODE_CA, PORT_ACTIVE, Verbs
from pdmesh.errors import ConfigError, Unavailable

LinkLayer = Literal["InfiniBand", "RoCE v1", "RoCE v2"]
LINK_LAYERS: tuple[LinkLayer, ...] = ("InfiniBand", "RoCE v1", "RoCE v2")  # as enum ibv_gid_type counts them
Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network
DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Port:
    """An active port under one of its GIDs."""

    device: str
    port: int
    link_layer: LinkLayer
    gid_index: int
    address: str  # the GID, or the IPv4 address that it stands for
    lid: int
    mtu: int
    gbits: float
    numa_node: int | None
    pci_path: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    def __str__(self) -> str:
        node = "" if self.numa_node is None else f", NUMA node {self.numa_node}"
        return f"{self.name} ({self.link_layer}, GID {self.gid_index} = {self.address}, MTU {self.mtu}{node})"


class PortFilter(NamedTuple):
    """The conditions that the `transfer.rdma_*` settings put on a port. None matches anything."""

    device: str | None = None
    subnet: Subnet | None = None
    gid_index: int | None = None

    @classmethod
    def of(cls, config: TransferConfig) -> "PortFilter":
        try:
            subnet = ipaddress.ip_network(config.rdma_subnet, strict=False) if config.rdma_subnet else None
        except ValueError:
            raise ConfigError(
                f"transfer.rdma_subnet must be like 10.0.0.0/16, not {config.rdma_subnet!r}"
            ) from None
        return cls(config.rdma_device or None, subnet, config.rdma_gid_index)

    def admits(self, port: Port) -> bool:
        return (
            self.device in (None, port.device, port.name)
            and self.gid_index in (None, port.gid_index)
            and (self.subnet is None or ipaddress.ip_address(port.address) in self.subnet)
        )


def describe() -> list[Port]:
    """Each usable port, under its default GID. If there is none, Unavailable says what is missing."""
    return _best_gids(discover(Verbs()))


def pick(config: TransferConfig, regions: Sequence[Region] = ()) -> Port:
    """The port that serves these regions under these settings."""
    wanted = PortFilter.of(config)
    ports = discover(Verbs())
    return choose(ports, wanted, locality.of_memory(regions))


def choose(ports: Sequence[Port], wanted: PortFilter, pool: Location = UNKNOWN_LOCATION) -> Port:
    """Of the ports that the settings admit, the nearest to the pool; among equals, the fastest."""
    admitted = _best_gids([port for port in ports if wanted.admits(port)])
    if not admitted:
        settings = (
            f"transfer.rdma_{key}={value}" for key, value in wanted._asdict().items() if value is not None
        )
        raise Unavailable(
            f"no active RDMA port matches {' and '.join(settings)}; "
            f"the active ones are {', '.join(map(str, _best_gids(ports)))}"
        )
    return max(
        admitted, key=lambda port: (pool.nearness(Location(port.numa_node, port.pci_path)), port.gbits)
    )


def _best_gids(ports: Sequence[Port]) -> list[Port]:
    """Each port once. Indexes differ from host to host, so the GID is chosen by how far it can be routed."""

    def rank(port: Port) -> tuple[bool, bool, int, int]:
        address = ipaddress.ip_address(port.address)
        if port.link_layer == "InfiniBand":
            return False, False, 0, port.gid_index
        return port.link_layer == "RoCE v1", address.is_link_local, address.version, port.gid_index

    best = {port.name: port for port in sorted(ports, key=rank, reverse=True)}
    return sorted(best.values(), key=lambda port: (port.device, port.port))


def discover(verbs: Verbs) -> list[Port]:
    """Every GID of every active port."""
    try:
        devices = verbs.device.get_device_list()
    except verbs.Error:  # the kernel has no RDMA at all
        devices = []
    if not devices:
        raise Unavailable(_why_no_device())
    ports: list[Port] = []
    problems: list[str] = []
    for device in devices:
        name = device.name.decode()
        if device.node_type != NODE_CA:
            problems.append(f"{name} is neither InfiniBand nor RoCE")
            continue
        try:
            with verbs.device.Context(name=name) as context:
                ports += _active_ports(context, name, problems)
        except verbs.Error as error:
            problems.append(f"{name} cannot be used, so check access to /dev/infiniband ({error})")
    if not ports:
        raise Unavailable(f"no RDMA port is active: {'; '.join(problems)}")
    return ports


def _active_ports(context: Any, device: str, problems: list[str]) -> list[Port]:
    numbers = range(1, context.query_device().phys_port_cnt + 1)
    attributes = {number: context.query_port(number) for number in numbers}
    gids = context.query_gid_table(sum(port.gid_tbl_len for port in attributes.values()))
    location = locality.of_device(DEVICES / device / "device")
    ports = []
    for number, port in attributes.items():
        own = [gid for gid in gids if gid.port_num == number]
        if port.state != PORT_ACTIVE:
            needs = "`ip link set ... up`" if port.link_layer == LINK_LAYER_ETHERNET else "a subnet manager"
            problems.append(f"{device}:{number} is down, and needs a cable and {needs}")
        elif not own:
            problems.append(
                f"{device}:{number} has no GID, and needs an IP address in this network namespace"
            )
        else:
            gbits = _gbits(device, number)
            for gid in own:
                address = ipaddress.IPv6Address(context.query_gid(number, gid.gid_index).gid)
                ports.append(
                    Port(
                        device=device,
                        port=number,
                        link_layer=LINK_LAYERS[gid.gid_type],
                        gid_index=gid.gid_index,
                        address=str(address.ipv4_mapped or address),
                        lid=port.lid,
                        mtu=MTUS[port.active_mtu - 1],
                        gbits=gbits,
                        numa_node=location.numa_node,
                        pci_path=location.pci_path,
                    )
                )
    return ports


def _gbits(device: str, number: int) -> float:
    try:
        return float((DEVICES / device / "ports" / str(number) / "rate").read_text().split()[0])
    except OSError:
        return 0.0


def _why_no_device() -> str:
    known = sorted(path.name for path in DEVICES.glob("*"))
    if known:
        return (
            f"the kernel has RDMA devices ({', '.join(known)}), but libibverbs sees none: install their "
            "provider (ibverbs-providers), run `modprobe ib_uverbs`, and give a container /dev/infiniband"
        )
    return (
        "this machine has no RDMA device: load the NIC's RDMA driver (such as mlx5_ib), and see `rdma link`"
    )
