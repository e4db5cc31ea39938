"""Which ports a pool uses: those that the settings admit, ranked, and shared out among the host's GPUs."""

import dataclasses
import ipaddress
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import Region
from pdmesh.data.rdma.ports import discovery, locality
from pdmesh.data.rdma.ports.discovery import LinkLayer, Port
from pdmesh.data.rdma.ports.interfaces import Subnet
from pdmesh.data.rdma.ports.locality import UNKNOWN_LOCATION, Location
from pdmesh.data.rdma.verbs import Verbs
from pdmesh.errors import ConfigError, Unavailable


@dataclass(frozen=True)
class Selection:
    """The ports that a pool may use, best first, and those of them that it spreads its loads over."""

    own: tuple[Port, ...]  # the start of `ranked`; never empty
    ranked: tuple[Port, ...]  # each admitted port once, under its best GID
    gids: tuple[Port, ...]  # every admitted GID, in the order of `ranked`

    def on_subnet_of(self, link_layer: LinkLayer, address: str) -> list[Port]:
        """The ports that need no router to reach a peer's GID, best first, each under the GID that does."""
        peer = ipaddress.ip_address(address)
        found: dict[str, Port] = {}
        for port in self.gids:
            if port.link_layer == link_layer and peer in port.subnet:
                found.setdefault(port.name, port)
        return list(found.values())


class PortFilter(NamedTuple):
    """The conditions that the `transfer.rdma_*` settings put on a port. None matches anything."""

    device: tuple[str, ...] | None
    subnet: Subnet | None
    gid_index: int | None
    pkey: int | None

    @classmethod
    def of(cls, config: TransferConfig) -> "PortFilter":
        try:
            subnet = ipaddress.ip_network(config.rdma_subnet, strict=False) if config.rdma_subnet else None
        except ValueError:
            raise ConfigError(
                f"transfer.rdma_subnet must be like 10.0.0.0/16, not {config.rdma_subnet!r}"
            ) from None
        names = config.rdma_device or None
        return cls(
            (names,) if isinstance(names, str) else names, subnet, config.rdma_gid_index, config.rdma_pkey
        )

    def admitted(self, ports: Sequence[Port]) -> list[Port]:
        """Those that match, each with the index under which it has the P_Key."""
        matching = [
            port
            for port in ports
            if (self.device is None or port.device in self.device or port.name in self.device)
            and self.gid_index in (None, port.gid_index)
            and (self.subnet is None or ipaddress.ip_address(port.address) in self.subnet)
        ]
        if self.pkey is None:
            return matching
        indexes = ((port, discovery.pkey_index(port, self.pkey)) for port in matching)
        return [dataclasses.replace(port, pkey_index=index) for port, index in indexes if index is not None]

    def __str__(self) -> str:
        shown = self._asdict() | {
            "device": self.device and ",".join(self.device),
            "pkey": self.pkey and f"{self.pkey:#06x}",
        }
        return " and ".join(
            f"transfer.rdma_{key}={value}" for key, value in shown.items() if value is not None
        )


def describe() -> list[Port]:
    """Each usable port, under its default GID. If there is none, Unavailable says what is missing."""
    return _under_best_gids(discovery.discover(Verbs()))


def select(
    config: TransferConfig, regions: Sequence[Region] = (), device: torch.device | None = None
) -> Selection:
    """The ports that are active now for these regions. If they stage a GPU's pool, `device` is that GPU."""
    PortFilter.of(config)  # a bad setting is an error even where there is no RDMA
    ports = discovery.discover(Verbs())
    pool = locality.of_memory(regions, device)
    return rank(ports, config, pool, locality.gpus_like(pool))


def rank(
    ports: Sequence[Port],
    config: TransferConfig,
    pool: Location = UNKNOWN_LOCATION,
    gpus: Sequence[Location] = (),
) -> Selection:
    """Rank the ports for a pool. `gpus` are all of the host's, in PCI order, if the pool is on one of them.

    GPUs with the same best ports divide those in order. That takes nothing but the topology, so ranks in
    separate processes or pods agree without a word.
    """
    wanted = PortFilter.of(config)
    gids = wanted.admitted(ports)
    if not gids:
        active = ", ".join(map(str, _under_best_gids(ports)))
        raise Unavailable(f"no active RDMA port matches {wanted}; the active ones are {active}")
    candidates = _under_best_gids(gids)
    tiers = _tiers(candidates, pool)
    if pool in gpus:
        rivals = [gpu for gpu in gpus if _tiers(candidates, gpu)[0] == tiers[0]]
        share = max(1, len(tiers[0]) // len(rivals))
        tiers = [_rotated(tier, rivals.index(pool) * len(tier) // len(rivals)) for tier in tiers]
    else:  # every port pins the pool again, against the memlock limit, so a second has to be asked for
        share = len(wanted.device) if wanted.device else 1
    ranked = tuple(itertools.chain.from_iterable(tiers))
    order = [port.name for port in ranked]
    gids.sort(key=lambda port: (order.index(port.name), _gid_order(port)))
    return Selection(ranked[: config.rdma_ports or share], ranked, tuple(gids))


def _tiers(ports: Sequence[Port], pool: Location) -> list[list[Port]]:
    """Groups of equally good ports, best first: routable, then near, then fast. Each is in PCI order."""

    def merit(port: Port) -> tuple[bool, tuple[int, bool], float]:
        return port.routable, pool.nearness(port.location), port.gbits

    by_address = sorted(ports, key=lambda port: port.location.pci_path[-1:])
    return [list(tier) for _, tier in itertools.groupby(sorted(by_address, key=merit, reverse=True), merit)]


def _rotated(ports: list[Port], start: int) -> list[Port]:
    return ports[start:] + ports[:start]


def _under_best_gids(ports: Sequence[Port]) -> list[Port]:
    """Each port once, by name."""
    best = {port.name: port for port in sorted(ports, key=_gid_order, reverse=True)}
    return sorted(best.values(), key=lambda port: (port.device, port.port))


def _gid_order(port: Port) -> tuple[bool, bool, int, int]:
    """Less is better. Indexes differ from host to host, so a GID is chosen by how far it can be routed."""
    if port.link_layer == "InfiniBand":
        return False, False, 0, port.gid_index
    version = ipaddress.ip_address(port.address).version
    return port.link_layer == "RoCE v1", not port.routable, version, port.gid_index
