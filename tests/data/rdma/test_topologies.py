"""Which NICs eight GPUs get, and which GIDs a pod may use, on described sysfs trees and GID tables."""

import contextlib
import ipaddress
import socket
from types import SimpleNamespace

import pytest
import torch

from pdmesh import Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import Region
from pdmesh.data.rdma import perftest
from pdmesh.data.rdma.ports import describe, discovery, interfaces, locality, select, selection

INFINIBAND, ROCE_V2 = 0, 2
NVIDIA, MELLANOX = "0x10de", "0x15b3"


class Host:
    """A sysfs tree and the devices that pyverbs would list, in place of this machine's."""

    def __init__(self, root, monkeypatch):
        self.root, self.gpus, self.gids, self.node_types, self.local = root, [], {}, {}, {}
        for folder in "pci", "infiniband":
            (root / folder).mkdir()
        device = SimpleNamespace(get_device_list=self._devices, Context=self._context)
        monkeypatch.setattr(selection, "Verbs", lambda: SimpleNamespace(device=device, Error=OSError))
        monkeypatch.setattr(discovery, "DEVICES", root / "infiniband")
        monkeypatch.setattr(discovery, "local_addresses", lambda: self.local)
        monkeypatch.setattr(locality, "PCI_DEVICES", root / "pci")
        monkeypatch.setattr(locality, "CudaDriver", lambda: SimpleNamespace(bus_id=self.gpus.__getitem__))

    def pci(self, path, node, vendor, kind):
        device = self.root / "devices" / path
        device.mkdir(parents=True)
        for name, value in ("numa_node", node), ("vendor", vendor), ("class", kind):
            (device / name).write_text(f"{value}\n")
        (self.root / "pci" / device.name).symlink_to(device)
        return device

    def gpu(self, path, node=0):
        self.gpus.append(self.pci(path, node, NVIDIA, "0x030200").name)

    def nic(self, name, path, *addresses, node=0, gbits=400, kind=ROCE_V2, foreign=()):
        """Its GID table has the `foreign` addresses first, as a pod's has its host's."""
        folder = self.root / "infiniband" / name
        (folder / "ports/1").mkdir(parents=True)
        (folder / "ports/1/rate").write_text(f"{gbits} Gb/sec (4X NDR)\n")
        (folder / "device").symlink_to(self.pci(path, node, MELLANOX, "0x020700"))
        own = [ipaddress.ip_interface(address) for address in addresses]
        self.gids[name] = kind, [*map(ipaddress.ip_address, foreign), *(each.ip for each in own)]
        if kind != INFINIBAND:
            self.local |= {each.ip: each.network for each in own}
        return folder

    def _devices(self):
        return [
            SimpleNamespace(name=name.encode(), node_type=self.node_types.get(name, 1)) for name in self.gids
        ]

    def _context(self, name):
        kind, addresses = self.gids[name]
        gids = [f"::ffff:{each}" if each.version == 4 else str(each) for each in addresses]
        table = [SimpleNamespace(port_num=1, gid_index=index, gid_type=kind) for index in range(len(gids))]
        return contextlib.nullcontext(
            SimpleNamespace(
                query_device=lambda: SimpleNamespace(phys_port_cnt=1),
                query_port=lambda number: SimpleNamespace(state=4, gid_tbl_len=8, lid=0, active_mtu=5),
                query_gid_table=lambda most: table,
                query_gid=lambda number, index: SimpleNamespace(gid=gids[index]),
            )
        )

    def shares(self, **settings):
        """The numbers of each GPU's NICs. A pool gets the same ones directly and through staging memory."""
        config, shares = TransferConfig(**settings), []
        for index in range(len(self.gpus)):
            gpu = torch.device("cuda", index)
            own = select(config, [Region(4096, 4096, gpu)]).own
            assert select(config, [Region(4096, 4096, torch.device("cpu"))], gpu).own == own
            shares.append([int(port.device.removeprefix("mlx5_")) for port in own])
        return shares


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def flat(host, nics=8):
    """As in a cloud VM: each device has a root complex of its own, on one of two NUMA nodes."""
    for n in range(8):
        host.gpu(f"vmbus/pci{n + 1:04x}:00/{n + 1:04x}:00:00.0", node=n // 4)
    for n in range(nics):
        path = f"vmbus/pci{n + 257:04x}:00/{n + 257:04x}:00:00.0"
        host.nic(f"mlx5_{n}", path, f"fe80::{n + 1}", node=2 * n // nics, kind=INFINIBAND)
    host.nic("mlx5_99", "vmbus/pci00ff:00/00ff:00:00.0", "10.1.0.4/24", gbits=100)  # for ordinary traffic
    host.pci("vmbus/pci0000:00/0000:00:08.0", 0, "0x1414", "0x030000")  # the console's VGA
    host.pci("vmbus/pci0000:00/0000:00:09.0", 0, NVIDIA, "0x068000")  # an NVSwitch


def switched(host, gpus_a_switch, nics_a_switch, has_address=lambda nic: True):
    def below_switch(switch, slot):
        bus = 0x10 * (switch + 1)
        bridges = f"0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}:{slot:02x}.0"
        return f"pci0000:{bus:02x}/{bridges}/0000:{bus + 3 + slot:02x}:00.0"

    for n in range(8):
        host.gpu(below_switch(*divmod(n, gpus_a_switch)), node=n // 4)
    nics = 8 // gpus_a_switch * nics_a_switch
    for n in range(nics):
        switch, slot = divmod(n, nics_a_switch)
        addresses = [f"fe80::{n + 1}/64", *[f"10.0.{n}.1/24"] * has_address(n)]
        host.nic(f"mlx5_{n}", below_switch(switch, gpus_a_switch + slot), *addresses, node=2 * n // nics)


def test_on_flat_pci_each_gpu_gets_a_nic_of_its_own_on_its_numa_node(host):
    flat(host)
    assert host.shares() == [[n] for n in range(8)]


def test_two_gpus_on_a_switch_take_one_each_of_its_two_nics(host):
    switched(host, 2, 2)
    assert host.shares() == [[n] for n in range(8)]
    assert host.shares(rdma_ports=2) == [[n, n ^ 1] for n in range(8)]


def test_of_two_equally_near_ports_a_gpu_takes_the_one_with_an_address(host):
    switched(host, 1, 2, has_address=lambda nic: nic % 2)
    assert host.shares() == [[2 * n + 1] for n in range(8)]


def test_a_link_local_fabric_loses_to_a_management_nic_unless_its_subnet_is_named(host):
    switched(host, 1, 1, has_address=lambda nic: False)
    host.nic("mlx5_99", "pci0000:f0/0000:f0:00.0", "fe80::99/64", "10.1.0.4/24", gbits=25)
    assert host.shares() == [[99]] * 8
    assert host.shares(rdma_subnet="fe80::/64") == [[n] for n in range(8)]


def test_a_gpu_takes_all_the_nearest_nics_that_no_other_needs(host):
    flat(host, nics=16)
    assert host.shares() == [[2 * n, 2 * n + 1] for n in range(8)]
    assert host.shares(rdma_ports=1) == [[2 * n] for n in range(8)]


def test_gpus_share_a_list_of_fewer_nics_evenly(host):
    flat(host)
    assert host.shares(rdma_device=("mlx5_0", "mlx5_2:1", "mlx5_7")) == [
        [0],
        [0],
        [2],
        [2],
        [7],
        [7],
        [7],
        [7],
    ]
    assert host.shares(rdma_device="mlx5_3") == [[3]] * 8


def test_a_container_that_sees_one_gpu_takes_that_gpus_nic(host):
    flat(host)
    host.gpus[:] = [host.gpus[6]]
    assert host.shares() == [[6]]


def test_host_memory_takes_one_port_unless_more_are_asked_for(host):
    switched(host, 2, 2)
    for settings, count in ({}, 1), ({"rdma_device": ("mlx5_1", "mlx5_6")}, 2), ({"rdma_ports": 16}, 8):
        assert len(select(TransferConfig(**settings)).own) == count


def test_a_port_on_a_peers_subnet_is_found_under_whichever_gid_is_there(host):
    switched(host, 2, 2)
    host.nic("mlx5_8", "pci0000:f0/0000:f0:00.0", "10.7.0.1/24", "10.0.5.2/24")
    chosen = select(TransferConfig(), device=torch.device("cuda", 4))
    assert [port.address for port in chosen.on_subnet_of("RoCE v2", "10.0.5.9")] == ["10.0.5.1", "10.0.5.2"]
    assert chosen.on_subnet_of("RoCE v2", "10.9.9.9") == chosen.on_subnet_of("InfiniBand", "fe80::9") == []


def test_a_pod_leaves_its_hosts_and_its_neighbours_gids_alone(host):
    host.nic("mlx5_0", "pci0000:10/0000:10:00.0", "10.0.0.7/24", foreign=["fe80::1", "10.0.0.1", "10.0.0.6"])
    assert [(port.gid_index, port.address) for port in describe()] == [(3, "10.0.0.7")]
    host.local.clear()
    with pytest.raises(Unavailable, match="mlx5_0:1 has no GID, and needs an IP address in this network"):
        describe()


def test_this_namespaces_addresses_are_those_that_can_be_bound():
    local = interfaces.local_addresses()
    assert local[ipaddress.ip_address("127.0.0.1")] == ipaddress.ip_network("127.0.0.0/8")
    assert interfaces.default_gid(bytes(6)) in local  # of the loopback interface
    for address in (each for each in local if each.version == 4):
        with socket.socket() as bound:
            bound.bind((str(address), 0))
    assert str(interfaces.default_gid(bytes.fromhex("0c42a1123456"))) == "fe80::e42:a1ff:fe12:3456"


def test_a_pkey_admits_the_ports_that_have_it_each_under_its_own_index(host):
    for n, table in enumerate([["0xffff", "0x0000"], ["0x7fff", "0x0005", "0x8005"], ["0x7fff", "0x0005"]]):
        folder = host.nic(f"mlx5_{n}", f"pci0000:1{n}/0000:1{n}:00.0", f"fe80::{n + 1}", kind=INFINIBAND)
        (folder / "ports/1/pkeys").mkdir()
        for index, key in enumerate(table):
            (folder / f"ports/1/pkeys/{index}").write_text(f"{key}\n")
    config = TransferConfig(rdma_pkey=5, rdma_service_level=3)
    assert [(port.device, port.pkey_index) for port in select(config).ranked] == [
        ("mlx5_1", 2),
        ("mlx5_2", 1),
    ]
    assert {"--ib-dev=mlx5_1", "--pkey_index=2", "--sl=3"} <= set(perftest.command(config, 4096, 18515))
    for absent in 0x8009, 0x8000:  # the second is what an empty entry would match
        with pytest.raises(Unavailable, match=f"matches transfer.rdma_pkey={absent:#x}; the active ones"):
            select(TransferConfig(rdma_pkey=absent))


def test_efa_is_named_with_advice_for_tcp_whether_or_not_its_provider_is_installed(host):
    folder = host.nic("rdmap16s27", "pci0000:10/0000:10:1b.0")
    host.node_types["rdmap16s27"] = 7
    with pytest.raises(Unavailable, match="neither InfiniBand nor RoCE"):
        describe()
    (folder / "device/driver").symlink_to("../../bus/pci/drivers/efa")
    for listed in host.gids, {}:
        host.gids = listed
        with pytest.raises(Unavailable, match=r"rdmap16s27 is an AWS EFA device.*transfer.streams = 16"):
            describe()
