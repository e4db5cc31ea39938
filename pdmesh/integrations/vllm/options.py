"""Where vLLM's users write the adapter's settings."""

from pdmesh.integrations.options import OptionSource

EXTRA_CONFIG = OptionSource("kv_connector_extra_config", "vLLM logs its arguments", "VLLM_HOST_IP")
