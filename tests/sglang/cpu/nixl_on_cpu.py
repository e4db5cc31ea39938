"""An SGLang plugin: its NIXL back end registers every KV pool as GPU memory, and here none is."""


def register():
    import os

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if os.environ.get("NIXL_ON_CPU"):
        HookRegistry.register(
            "sglang.srt.disaggregation.nixl.transport._mem_kind", lambda device: "DRAM", HookType.REPLACE
        )
