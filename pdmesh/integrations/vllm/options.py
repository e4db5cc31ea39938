"""The adapter's settings, from `kv_connector_extra_config` and the environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from pdmesh.address import Address
from pdmesh.config.schema import Config, TransferConfig
from pdmesh.config.secrets import secrets_of
from pdmesh.config.sources import Setting, apply, from_environment, suggestion
from pdmesh.errors import ConfigError

SOURCE = "kv_connector_extra_config"
# Each option is checked as the config key that it resembles.
KEYS = {
    "listen": "node.host",
    "advertise": "node.advertise",
    "data_port": "node.data_port",
    "model_id": "node.id",
    "secret_file": "security.secret_file",
    **{name: f"transfer.{name}" for name in TransferConfig.__struct_fields__},
}


@dataclass(frozen=True)
class Options:
    listen: Address
    advertise: Address | None  # with port 0 for the one that is bound
    data_port: int
    model_id: str | None
    transfer: TransferConfig
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def read(cls, extra: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        """Secrets and `[transfer]` keys may come from PDMESH_* variables, which `extra` overrides."""
        settings = [s for s in from_environment(environment) if s.key.startswith(("security.", "transfer."))]
        for option, value in extra.items():
            if option in ("secret", "second_secret"):
                raise ConfigError(
                    f"{SOURCE} cannot hold a secret, because vLLM logs its arguments: "
                    "make a new one, and give it in PDMESH_SECRET or in secret_file"
                )
            if option not in KEYS:
                raise ConfigError(f"{SOURCE}: unknown key {option!r}{suggestion(option, KEYS)}")
            settings.append(Setting(KEYS[option], value, f"{option} in {SOURCE}"))
        config = apply(Config(), settings)
        node, secrets = config.node, secrets_of(config.security)
        listen = Address.parse(node.host, default_port=0)
        everywhere = listen.host in ("0.0.0.0", "::")
        name = node.advertise or (environment.get("VLLM_HOST_IP") if everywhere else None)
        advertise = Address.parse(name, default_port=0) if name else None
        for address in (listen, advertise):
            if address and not secrets and not address.is_loopback:
                raise ConfigError(
                    f"{address.host} is not a loopback address: "
                    "give every server the same secret, in PDMESH_SECRET or in secret_file"
                )
        return cls(listen, advertise, node.data_port or 0, node.id, config.transfer, secrets)

    def keywords(self, worker: int) -> dict[str, Any]:
        """For the connector of a server's nth worker, which adds n to every fixed port."""

        def shifted(port: int) -> int:
            if port and port + worker > 65535:
                raise ConfigError(f"{SOURCE}: port {port} leaves no port for worker {worker}")
            return port and port + worker

        def spelled(address: Address) -> str:
            return str(address._replace(port=shifted(address.port))) if address.port else address.host

        return {
            "listen": spelled(self.listen),
            "advertise": self.advertise and spelled(self.advertise),
            "data_port": shifted(self.data_port),
            "secret": self.secrets,
            **msgspec.structs.asdict(self.transfer),
        }
