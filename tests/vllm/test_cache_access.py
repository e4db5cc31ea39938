"""Whether vLLM's own rules, on a CUDA platform, give the adapter an extensible cache."""

from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


@pytest.fixture
def extensible(monkeypatch):
    from vllm.config import CacheConfig, KVTransferConfig, VllmConfig
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_cuda_alike", lambda _: True)
    monkeypatch.setattr("vllm.utils.vmm_driver.imex_channel_available", lambda: False)

    def resolve(flag, **extra):
        config = SimpleNamespace(
            cache_config=CacheConfig(enable_extensible_kv_cache=flag),
            parallel_config=SimpleNamespace(enable_elastic_ep=False),
            kv_transfer_config=KVTransferConfig(
                kv_connector="PdmeshConnector",
                kv_connector_module_path="pdmesh.integrations.vllm",
                kv_role="kv_both",
                kv_connector_extra_config=extra,
            ),
        )
        VllmConfig._resolve_extensible_kv_cache(config)
        assert extra.get("transport") == "ipc" or config.kv_transfer_config.registers_kv_cache_memory()
        return config.cache_config.enable_extensible_kv_cache

    return resolve


@pytest.mark.parametrize(
    ("extra", "variable", "expected"),
    [
        ({}, "auto", False),
        ({"transport": "ipc"}, "tcp", False),
        ({}, "rdma", True),
        ({"force_staging": True}, "auto", True),
    ],
)
def test_by_default_it_is_off_only_if_ipc_may_be_used(monkeypatch, extensible, extra, variable, expected):
    monkeypatch.setenv("PDMESH_TRANSFER_TRANSPORT", variable)
    assert extensible(None, **extra) is expected


def test_a_user_who_asks_for_it_gets_it_unless_the_transport_is_ipc(extensible):
    assert extensible(True)
    with pytest.raises(ValueError, match="legacy CUDA IPC"):
        extensible(True, transport="ipc")
