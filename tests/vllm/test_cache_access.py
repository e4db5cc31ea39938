"""What the adapter asks of the memory that vLLM allocates for its cache."""

import pytest

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("extra", "variable", "shared"),
    [
        ({}, "auto", True),
        ({"transport": "ipc"}, "tcp", True),
        ({}, "rdma", False),
        ({"force_staging": True}, "auto", False),
    ],
)
def test_it_must_be_shareable_only_if_ipc_may_be_used(monkeypatch, extra, variable, shared):
    from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig

    monkeypatch.setenv("PDMESH_TRANSFER_TRANSPORT", variable)
    access = KVTransferConfig(
        kv_connector="PdmeshConnector",
        kv_connector_module_path="pdmesh.integrations.vllm",
        kv_role="kv_both",
        kv_connector_extra_config=extra,
    ).kv_cache_access()
    assert (KVCacheAccess.REGISTERS in access, KVCacheAccess.LEGACY_IPC in access) == (True, shared)
