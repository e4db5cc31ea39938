"""What the adapter refuses at start-up, and what it warns of. It reads vLLM's config by its attributes."""

from collections.abc import Iterator, Sequence
from typing import Any

from pdmesh.errors import ConfigError
from pdmesh.integrations.identity import release_of
from pdmesh.integrations.vllm.tables import MANAGERS
from pdmesh.integrations.vllm.version import TESTED

# By name, because a subclass may mean something else by the same fields.
SPECS = ("AttentionSpec", "MLAAttentionSpec", "MambaSpec")
UNSUPPORTED_PARALLELISM = ("decode_context_parallel_size", "prefill_context_parallel_size")


def check_supported(parallel: Any, groups: Sequence[Any]) -> None:
    """Raise ConfigError unless the adapter knows where each of vLLM's groups keeps a request's state."""
    for reason in _unsupported(parallel, groups):
        raise ConfigError(f"PdmeshConnector cannot serve {reason}")


def _unsupported(parallel: Any, groups: Sequence[Any]) -> Iterator[str]:
    for name in UNSUPPORTED_PARALLELISM:
        if (size := getattr(parallel, name)) > 1:
            yield f"{name}={size}"
    if not groups:
        yield "a model without a KV cache"
    for group in groups:
        where = "".join(f" (in {name})" for name in list(group.kv_cache_specs)[:1])
        if group.manager_cls.__name__ not in MANAGERS:
            yield f"a KV cache under {group.manager_cls.__name__}{where}"
        if group.host_resident or not group.enable_kv_transfer:
            yield f"a KV cache that vLLM keeps on the host, or out of transfers{where}"
        for spec in group.distinct_specs:
            if type(spec).__name__ not in SPECS:
                yield f"the pages of a {type(spec).__name__}{where}"
            if spec.block_size != group.block_size:
                yield f"unequal block sizes in one group, {spec.block_size} and {group.block_size}{where}"


def warnings(config: Any, version: str) -> Iterator[str]:
    """What an operator should know of this VllmConfig, in this version of vLLM."""
    if release_of(version) > TESTED:
        yield (
            "PdmeshConnector was tested with vLLM {}.{}, and this is vLLM {}. It has all that the connector "
            "uses, but compare some split answers with unsplit ones".format(*TESTED, version)
        )
    transfer = config.kv_transfer_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy == "fail":
        yield 'a failed load will fail its request: set "kv_load_failure_policy": "recompute"'
    media = config.model_config.multimodal_config
    if media and not media.mm_processor_cache_gb and not config.cache_config.enable_prefix_caching:
        yield (
            "with --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM names media by a counter, "
            "so tickets for media without a uuid are refused, or match by chance: turn either cache on"
        )
