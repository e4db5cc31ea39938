"""Which releases of vLLM the adapter runs in: the tested one, and a newer one that has all that it uses."""

import inspect
import pkgutil
from collections.abc import Iterator

from pdmesh.errors import ConfigError
from pdmesh.integrations.identity import release_of

TESTED = (0, 35)
ADAPTER = "pdmesh.integrations.vllm.adapter:PdmeshConnector"
CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# What the adapter reads of vLLM's objects. Its imports, and the hooks that it overrides, are checked too.
USED_ATTRIBUTES = {
    "vllm.config:VllmConfig": "num_hash_lookahead_tokens num_reprefillable_tokens speculative_config",
    "vllm.config:ParallelConfig": "data_parallel_index data_parallel_size decode_context_parallel_size "
    "pipeline_parallel_size prefill_context_parallel_size tensor_parallel_size",
    f"{CONNECTORS}:KVConnectorBase_V1": "_get_connector_metadata _kv_cache_config _kv_cache_manager "
    "_kv_transfer_config _vllm_config bind_kv_cache_manager",
    f"{CONNECTORS}:KVConnectorTransferResults": "failed_recving finished_recving finished_sending",
    "vllm.v1.core.block_pool:BlockPool": "blocks free_blocks touch",
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "blocks",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool get_block_ids",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_hash block_id",
    "vllm.v1.core.sched.output:SchedulerOutput": "has_sync_kv_loads num_scheduled_tokens preempted_req_ids",
    "vllm.v1.kv_cache_interface:AttentionSpec": "head_size head_size_v kv_quant_mode max_tp_shards "
    "num_head_slots num_heads num_states page_size_bytes state_content_bytes state_content_size_bytes "
    "tokens_per_state unpadded_page_size_bytes",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "hash_block_size kv_cache_groups transfer_group_ids",
    "vllm.v1.kv_cache_interface:KVCacheGroup": "block_size distinct_specs enable_kv_transfer host_resident "
    "kv_cache_specs manager_cls manager_config sliding_window_reach",
    "vllm.v1.kv_cache_interface:MambaSpec": "dtypes shapes state_alignment tp_replicated",
    "vllm.v1.outputs:KVConnectorOutput": "finished_recving finished_sending kv_connector_worker_meta",
    "vllm.v1.request:Request": "_all_token_ids abort_immediately cache_salt kv_transfer_params lora_request "
    "max_tokens mm_features num_computed_tokens num_prompt_tokens prompt_embeds prompt_is_token_ids "
    "prompt_token_ids request_id resumable skip_reading_external_kv status truncate_block_hashes",
}


def load_adapter() -> type:
    """Import PdmeshConnector, or raise ConfigError if the installed vLLM cannot run it."""
    version = pkgutil.resolve_name("vllm").__version__
    tested = "{}.{}".format(*TESTED)
    if release_of(version) < TESTED:
        raise ConfigError(f"PdmeshConnector needs vLLM {tested} or newer, and this is vLLM {version}")
    try:
        adapter: type = pkgutil.resolve_name(ADAPTER)
        changes = [] if release_of(version) == TESTED else [*_lost_attributes(), *_changed_hooks(adapter)]
    except (ImportError, AttributeError) as error:
        changes = [str(error)]
    if changes:
        raise ConfigError(
            f"PdmeshConnector was written for vLLM {tested}, and cannot run in vLLM {version}: "
            + "; ".join(changes)
        )
    return adapter


def _lost_attributes() -> Iterator[str]:
    for path, names in USED_ATTRIBUTES.items():
        cls = pkgutil.resolve_name(path)
        assigned = cls.__init__.__code__.co_names  # a plain class declares its attributes nowhere else
        present = {*dir(cls), *getattr(cls, "__dataclass_fields__", ()), *assigned}
        yield from (f"{cls.__name__} has no {name}" for name in names.split() if name not in present)


def _changed_hooks(adapter: type) -> Iterator[str]:
    """A hook that vLLM has dropped would never be called, and nothing else would show it."""
    for name in sorted(getattr(adapter, "__abstractmethods__", ())):
        yield f"a connector must now have {name}"
    for name in vars(adapter):
        if name.startswith("_"):
            continue
        theirs = next((getattr(base, name) for base in adapter.__bases__ if hasattr(base, name)), None)
        if theirs is None:
            yield f"a connector's {name} is no longer called"
        elif callable(theirs) and _parameters(theirs) != _parameters(getattr(adapter, name)):
            yield f"a connector's {name} has other parameters"


def _parameters(function: object) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []
