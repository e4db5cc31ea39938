"""Choosing a port, and saying what is missing. tests/rdma has what needs a device."""

import ipaddress
import sys

import pytest

from pdmesh import ConfigError, Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.rdma import describe, perftest
from pdmesh.data.rdma.ports import Port, locality
from pdmesh.data.rdma.ports.locality import Location
from pdmesh.data.rdma.ports.selection import rank


def port(device, address="10.0.0.1", *, number=1, layer="RoCE v2", gid=3, gbits=400, node=None, pci=()):
    subnet = ipaddress.ip_network((address, 64 if ":" in address else 24), strict=False)
    return Port(device, number, layer, gid, address, subnet, 0, 4096, gbits, Location(node, pci))


def chosen(ports, pool=locality.UNKNOWN_LOCATION, **settings):
    (only,) = rank(ports, TransferConfig(**settings), pool).own
    return only


GIDS = [
    port("a", "fe80::1", layer="RoCE v1", gid=0),
    port("a", "fe80::1", gid=1),
    port("a", "fd00::1", gid=2),
    port("a", "10.0.0.1", layer="RoCE v1", gid=4),
    port("a", "10.0.0.1", gid=5),
    port("a", "10.9.0.1", gid=7),
]


@pytest.mark.parametrize(
    ("ports", "settings", "index"),
    [
        (GIDS, {}, 5),
        (GIDS[:4], {}, 2),
        (GIDS[:2], {}, 1),
        (GIDS, {"rdma_subnet": "10.9.0.5/16"}, 7),
        (GIDS, {"rdma_subnet": "fd00::/8"}, 2),
        (GIDS, {"rdma_gid_index": 0}, 0),
        (
            [
                port("a", "fec0::2", layer="InfiniBand", gid=1),
                port("a", "fe80::1", layer="InfiniBand", gid=0),
            ],
            {},
            0,
        ),
    ],
)
def test_the_gid_is_chosen_by_its_type_unless_a_setting_names_one(ports, settings, index):
    assert chosen(ports, **settings).gid_index == index


def test_the_nearest_port_wins_then_the_fastest_then_the_first():
    ports = [
        port("a", gbits=25, node=0, pci=("pci0", "root0", "slow")),
        port("b", node=0, pci=("pci1", "root1", "switch1", "b")),
        port("c", node=0, pci=("pci1", "root2", "switch2", "c")),
        port("d", gbits=200, node=1, pci=("pci2", "root3", "d")),
        port("d", gbits=200, node=1, pci=("pci2", "root3", "d"), number=2),
    ]
    assert chosen(ports).name == "b:1"
    assert chosen(ports, Location(1, ())).name == "d:1"
    assert chosen(ports, Location(0, ("pci1", "root2", "switch2", "gpu"))).name == "c:1"
    assert chosen(ports, Location(1, ()), rdma_device="a").name == "a:1"
    assert chosen(ports, rdma_device="d:2").name == "d:2"


def test_settings_that_match_nothing_are_named_beside_what_there_is():
    with pytest.raises(Unavailable, match=r"rdma_device=a and transfer.rdma_gid_index=9; .* a:1 \(RoCE v2"):
        chosen(GIDS, rdma_device="a", rdma_gid_index=9)
    with pytest.raises(ConfigError, match=r"rdma_subnet .* not 'storage'"):
        chosen(GIDS, rdma_subnet="storage")


def test_a_device_is_placed_by_its_link_in_sysfs(tmp_path):
    path = ("pci0000:16", "0000:16:02.0", "0000:17:00.0")
    device = tmp_path.joinpath("devices", *path)
    device.mkdir(parents=True)
    (tmp_path / "device").symlink_to(device)
    assert locality.of_device(tmp_path / "device") == locality.UNKNOWN_LOCATION
    for text, node in ("1\n", 1), ("-1\n", None):
        (device / "numa_node").write_text(text)
        assert locality.of_device(tmp_path / "device") == (node, path)


def test_host_memory_is_on_the_node_with_most_of_its_pages():
    maps = b"1000 default file=/a\\040N7=9 N0=5\n5000 default anon=12 N0=3 N1=9\n9000 default\n"
    assert [locality.node_holding(at, maps) for at in (0, 0x1000, 0x6000, 0x9000)] == [None, 0, 1, None]


def test_without_pyverbs_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs.device", None)
    with pytest.raises(Unavailable, match="python3-pyverbs"):
        describe()


def test_perftest_output_gives_its_average_or_its_complaint():
    header = " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]\n"
    assert (
        perftest.gigabytes_per_second(header + " 32768      749000           0.00    96.00 \t\t   0.366211\n")
        == 12
    )
    with pytest.raises(Unavailable, match="Couldn't connect"):
        perftest.gigabytes_per_second("Couldn't connect to 127.0.0.1:18515\n")
