"""Reading settings, as people write them."""

import re
from pathlib import Path

import pytest

from pdmesh import Config, ConfigError
from pdmesh.config import sources
from pdmesh.config.schema import CacheConfig

ROOT = Path(__file__).parents[2]
FILE = '[model]\nname = "Org/Name"\ndtype = "float32"\n\n[cache]\nblock_size = 32\n'


def read(tmp_path, data):
    path = tmp_path / "mesh.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return sources.as_config(path)


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        *(FILE.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be")),
        FILE.replace("[model]", "[Model]").replace("dtype", "DTYPE").replace("float32", "Float32"),
        FILE.replace("block_size = 32", 'block-size = " 32 "'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    config = read(tmp_path, data)
    assert config == read(tmp_path, FILE)
    assert (config.model.name, config.model.dtype, config.cache.block_size) == ("Org/Name", "float32", 32)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("[cache]\nblokcs = 1", "unknown key 'cache.blokcs'; did you mean 'cache.blocks'"),
        ("[cahce]\nblocks = 1", "unknown key 'cahce.blocks'; did you mean 'cache.blocks'"),
        ("transport = 'tcp'", "did you mean 'transfer.transport'"),
        ("model = 'x'", "'model' is a section; its keys are model.name"),
        ("[model]\ndtype = 'float23'", "model.dtype cannot be 'float23'.*did you mean 'float32'"),
        ("[cache]\nblocks = 0", "cache.blocks cannot be 0: Expected `int` >= 1"),
        ("[cache]\nblocks = 1.5", "cache.blocks cannot be 1.5"),
        ("[cache]\nblocks = true", "cache.blocks cannot be True"),
        ("[transfer]\nlease_seconds = nan", "transfer.lease_seconds cannot be nan"),
        ("[cache]\nblocks = 1\nBLOCKS = 2", "'cache.BLOCKS' is set twice"),
        ("version = 2", "version cannot be 2: choose from 1"),
        ("[cache\n", "not valid TOML.*line 1"),
        (b"a = '\xff'", "byte 5 of the config file is not UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 2**21, "at most 1,048,576 bytes", id="large"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, data, message):
    with pytest.raises(ConfigError, match=f"mesh.toml: .*{message}"):
        read(tmp_path, data)


def test_variables_are_strings_and_may_be_someone_elses():
    environment = {
        "PDMESH_CACHE_BLOCK_SIZE": "8",
        "PDMESH_CACHE_BLOCKS": "",
        "PDMESH_NODE_ROUTERS": "a:1, [::1]:2",
        "PDMESH_NODE_INSECURE": "Yes",
        "PDMESH_NODE_ID": "7",
        "PDMESH_PORT": "tcp://127.0.0.1:80",
        "CACHE_BLOCKS": "junk",
    }
    config = sources.apply(Config(cache=CacheConfig(blocks=3)), sources.from_environment(environment))
    assert config.cache == CacheConfig(block_size=8)
    assert (config.node.routers, config.node.insecure, config.node.id) == (("a:1", "[::1]:2"), True, "7")
    with pytest.raises(ConfigError, match=r"PDMESH_CACHE_BLOKS: unknown key.*did you mean 'cache.blocks'"):
        sources.apply(Config(), sources.from_environment({"PDMESH_CACHE_BLOKS": "1"}))


@pytest.mark.parametrize("service", [*sorted(sources.SECTIONS), "node-0", "node-control", "cache-store-1"])
def test_the_variables_of_a_kubernetes_service_are_no_settings(service):
    prefix = f"PDMESH_{service.upper().replace('-', '_')}"
    links = {
        "SERVICE_HOST": "10.0.0.7",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP_ALT": "8000",
        "PORT": "tcp://10.0.0.7:8000",
        "PORT_8000_TCP": "tcp://10.0.0.7:8000",
        "PORT_8000_TCP_ADDR": "10.0.0.7",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_4791_UDP_PROTO": "udp",
    }
    environment = {f"{prefix}_{name}": value for name, value in links.items()}
    own = {"PDMESH_NODE_DATA_PORT": "9002", "PDMESH_EVENTS_ENDPOINT": "tcp://127.0.0.1:5557"}
    assert [each.source for each in sources.from_environment(environment | own)] == list(own)
    for typo in ("SERVICE", "HOTS", "PORT_8000", "PORT"):
        with pytest.raises(ConfigError, match=f"{prefix}_{typo}: "):
            sources.apply(Config(), sources.from_environment(environment | {f"{prefix}_{typo}": "80a"}))


def test_a_dict_may_be_nested_or_dotted_and_a_config_is_checked_too():
    expected = Config(cache=CacheConfig(blocks=8))
    for config in ({"cache": {"blocks": 8}}, {"cache.blocks": 8}, expected):
        assert sources.as_config(config) == expected
    with pytest.raises(ConfigError, match=r"cache\.blocks cannot be -1"):
        sources.as_config(Config(cache=CacheConfig(blocks=-1)))
    with pytest.raises(ConfigError, match="cannot read the config file"):
        sources.as_config("no-such.toml")


def test_the_manual_has_every_key_with_its_default():
    sim = (ROOT / "docs/operate/engines.md").read_text().partition("\n### Sim keys\n")[2]
    rows = re.findall(
        r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/operate/configuration.md").read_text() + sim, re.M
    )
    assert sorted(key for key, _ in rows) == sorted(sources.KEYS)
    for key, default in rows:
        value = default.strip("`") if default.startswith("`") else None if key == "security.api_key" else ""
        assert sources.override(Config(), {key: value}) == Config(), key


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("mlx5_0:1", "mlx5_0:1"),
        ("mlx5_0, mlx5_1:2", ("mlx5_0", "mlx5_1:2")),
        (["mlx5_0", "mlx5_1"], ("mlx5_0", "mlx5_1")),
        ("none", None),
    ],
)
def test_rdma_device_is_one_name_or_a_list(given, expected):
    assert sources.as_config({"transfer.rdma_device": given}).transfer.rdma_device == expected


def test_a_pkey_may_be_written_in_hexadecimal_as_fabric_tools_show_it():
    def pkey(text):
        settings = sources.from_environment({"PDMESH_TRANSFER_RDMA_PKEY": text})
        return sources.apply(Config(), settings).transfer.rdma_pkey

    assert [pkey(text) for text in ("0x800A", "5", "")] == [0x800A, 5, None]
    with pytest.raises(ConfigError, match="rdma_pkey cannot be '0x10000'"):
        pkey("0x10000")
