"""What the back end refuses at start-up. It reads SGLang's settings by their attributes."""

from collections.abc import Iterator, Mapping
from typing import Any

from pdmesh.errors import ConfigError

TESTED = (1, 0)
# SGLang's settings, each with the one value that is served.
FIXED = {
    "attn_cp_size": 1,
    "dcp_size": 1,
    "disaggregation_decode_allocation_policy": "early",
    "disaggregation_decode_host_receive_threshold": 1,
    "elastic_ep_backend": None,
    "enable_dsa_cache_layer_split": False,
    "enable_hisparse": False,
    "enable_kv_cache_sharding": False,
    "enable_pd_role_switch": False,
    "enable_unified_memory": False,
}


def check_settings(settings: Any, environment: Mapping[str, str]) -> None:
    """Raise ConfigError, naming all of SGLang's resolved `settings` that pdmesh cannot serve."""
    if refused := list(_refused(settings, environment)):
        raise ConfigError(f"pdmesh cannot serve {', '.join(refused)}")


def _refused(settings: Any, environment: Mapping[str, str]) -> Iterator[str]:
    for name, served in FIXED.items():
        if (value := getattr(settings, name)) != served:
            yield f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
    # Prefill would sum the whole prompt, and decode only what it has read, so every prefix hit would fail.
    if settings.disaggregation_enable_kv_checksum and settings.disaggregation_decode_enable_radix_cache:
        yield "--disaggregation-enable-kv-checksum with --disaggregation-decode-enable-radix-cache"
    if settings.device not in ("cuda", "cpu"):
        yield f"--device {settings.device}"
    if environment.get("SGLANG_MOONCAKE_CUSTOM_MEM_POOL"):  # it can put the metadata rows on the GPU
        yield "SGLANG_MOONCAKE_CUSTOM_MEM_POOL"


def check_pool(pool: Any) -> None:
    """Refuse a cache whose retracted requests only prefill can compute again, at decode's call over HTTP."""
    if any(cls.__name__ == "DeepSeekV4TokenToKVPool" for cls in type(pool).__mro__):
        raise ConfigError(f"pdmesh cannot serve a {type(pool).__name__}")
