"""The locality of memory and devices: their NUMA node and PCI path, as far as those can be found out."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pdmesh.data.memory import Region
from pdmesh.data.rdma.cuda import CudaDriver
from pdmesh.errors import Unavailable

PCI_DEVICES = Path("/sys/bus/pci/devices")


class Location(NamedTuple):
    """A place in the machine's topology."""

    numa_node: int | None
    pci_path: tuple[str, ...]  # from the root complex down; host memory has none

    def nearness(self, other: "Location") -> tuple[int, bool]:
        """Greater is nearer: first the PCI bridges that the two share, then the NUMA node."""
        # A bridge's name is unique, so two paths that have parted never meet again.
        shared = len(set(self.pci_path) & set(other.pci_path))
        return shared, self.numa_node is not None and self.numa_node == other.numa_node


UNKNOWN_LOCATION = Location(None, ())


def of_device(link: Path) -> Location:
    """Where the PCI device is that `link` in sysfs points to."""
    try:
        node = int((link / "numa_node").read_text())
    except OSError:
        return UNKNOWN_LOCATION
    parts = link.resolve().parts
    root = next((depth for depth, part in enumerate(parts) if re.fullmatch(r"pci\w+:\w+", part)), len(parts))
    return Location(node if node >= 0 else None, parts[root:])


def gpus_like(gpu: Location) -> list[Location]:
    """All the host's GPUs of this one's maker, by PCI address. sysfs also shows those of other containers."""

    def kind(device: Path) -> tuple[str, str]:
        # The base class tells a GPU from an NVSwitch, and the vendor from the board's own VGA controller.
        return (device / "vendor").read_text(), (device / "class").read_text()[:4]

    if not gpu.pci_path:
        return []
    try:
        ours = kind(PCI_DEVICES / gpu.pci_path[-1])
        return [of_device(device) for device in sorted(PCI_DEVICES.iterdir()) if kind(device) == ours]
    except OSError:
        return []


def of_memory(regions: Sequence[Region], device: torch.device | None = None) -> Location:
    """Where `device` is if it is a GPU, and otherwise where the largest region is."""
    largest = max(regions, key=lambda region: region.length, default=None)
    device = device or (largest.device if largest else None)
    with contextlib.suppress(OSError, Unavailable):
        if device and device.type == "cuda":
            return of_device(PCI_DEVICES / CudaDriver().bus_id(device.index))
        node = None
        if largest:
            node = node_holding(largest.address, Path("/proc/self/numa_maps").read_bytes())
        return Location(_current_node() if node is None else node, ())
    return UNKNOWN_LOCATION


def node_holding(address: int, numa_maps: bytes) -> int | None:
    """The node with most pages of the mapping that `address` is in. None if no page was touched yet."""
    below = [line for line in numa_maps.splitlines() if int(line.split()[0], 16) <= address]
    counts = re.findall(rb" N(\d+)=(\d+)", below[-1]) if below else []
    return int(max(counts, key=lambda count: int(count[1]))[0]) if counts else None


def _current_node() -> int | None:
    """This thread's NUMA node. Untouched pages land there, since this thread touches them by registering."""
    _, _, after_name = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")
    cpu = int(after_name.split()[36])  # `processor`, field 39 in proc(5)
    nodes = Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
    return next((int(node.name.removeprefix("node")) for node in nodes), None)
