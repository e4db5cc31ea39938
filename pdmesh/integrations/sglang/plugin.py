"""The entry point that makes `--disaggregation-transfer-backend pdmesh` valid.

SGLang loads it in every process of every server. So it only adds the name, and leaves the other back ends as
they are. The rest of pdmesh is imported, and the scheduler hooked, when a server asks for this back end.
"""

from collections.abc import Callable
from typing import Any

NAME = "pdmesh"
UTILS = "sglang.srt.disaggregation.utils"


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    add_disagg_transfer_backend_choices([NAME])
    # To replace the enum would drop the member of any other plugin that does so.
    HookRegistry.register(f"{UTILS}.TransferBackend._missing_", _member, HookType.AROUND)
    HookRegistry.register(f"{UTILS}.get_kv_class", _kv_class, HookType.AROUND)


def _member(original: Any, value: object) -> Any:
    """Answer `TransferBackend("pdmesh")`."""
    if value != NAME:
        return original(value)
    backends = original.__self__
    member = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    return backends._value2member_map_.setdefault(NAME, member)


def _kv_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME:
        return original(transfer_backend, class_type)
    from pdmesh.integrations.sglang.backend import kv_class

    return kv_class(class_type.value)
