"""The adapters' options, as vLLM's users write them."""

import pytest

import pdmesh
from pdmesh.integrations.options import AdapterOptions
from pdmesh.integrations.vllm.options import EXTRA_CONFIG
from tests.integrations.vllm.fakes import SECRET


def test_options_come_from_the_extra_config_and_then_the_environment():
    environment = {
        "PDMESH_SECRET": SECRET,
        "PDMESH_TRANSFER_STREAMS": "3",
        "PDMESH_TRANSFER_TRANSPORT": "shm",
        "PDMESH_NODE_HOST": "a daemon's setting",
        "VLLM_HOST_IP": "192.0.2.1",
    }
    options = AdapterOptions.read(
        EXTRA_CONFIG, {"transport": "tcp", "listen": "0.0.0.0:7000", "data_port": 7100}, environment
    )
    expected = {"listen": "0.0.0.0:7002", "advertise": "192.0.2.1", "data_port": 7102, "secret": (SECRET,)}
    assert options.keywords(worker=2).items() >= (expected | {"transport": "tcp", "streams": 3}).items()
    assert SECRET not in repr(options)


def test_a_secret_file(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\r\nthe one before\r\n", "utf-8-sig")
    assert AdapterOptions.read(EXTRA_CONFIG, {"secret_file": str(tmp_path / "secret")}, {}).secrets == (
        SECRET,
        "the one before",
    )


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"secret": SECRET}, "vLLM logs its arguments"),
        ({"lease_second": 3}, "did you mean 'lease_seconds'"),
        ({"transport": "udp"}, "^kv_connector_extra_config: transport cannot be 'udp'"),
        ({"model_id": 5}, "^kv_connector_extra_config: model_id cannot be 5"),
        ({"listen": 5}, "^kv_connector_extra_config: listen cannot be 5"),
        ({"listen": "127.0.0.1:port"}, "^kv_connector_extra_config: listen: "),
        ({"advertise": "127.0.0.1:port"}, "^kv_connector_extra_config: advertise: "),
        ({"data_port": 65536}, "^kv_connector_extra_config: data_port cannot be 65536"),
        ({"secret_file": [SECRET]}, "^kv_connector_extra_config: secret_file cannot be that"),
        ({"listen": "0.0.0.0"}, "PDMESH_SECRET"),
        ({"advertise": "prefill.example"}, "PDMESH_SECRET"),
        ({"listen": "127.0.0.1:65535"}, "no port for worker 1"),
    ],
)
def test_a_bad_option_names_its_cause(extra, cause):
    with pytest.raises(pdmesh.ConfigError, match=cause) as raised:
        AdapterOptions.read(EXTRA_CONFIG, extra, {}).keywords(worker=1)
    assert SECRET not in str(raised.value)
