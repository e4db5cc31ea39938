"""An adapter's settings, from its engine's own place for them and from the environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config.schema import Config, Port, TransferConfig
from pdmesh.config.secrets import secrets_of
from pdmesh.config.sources import Setting, apply, from_environment, parse_value, suggestion
from pdmesh.errors import ConfigError

TRANSFER_TYPES = {each.name: each.type for each in msgspec.structs.fields(TransferConfig)}
OPTION_TYPES = {
    "listen": str,
    "advertise": str | None,
    "data_port": Port | None,
    "model_id": str | None,
    "secret_file": str | None,
    **TRANSFER_TYPES,
}


class OptionSource(NamedTuple):
    """Where an engine's users write the settings, as errors name it."""

    name: str
    no_secret: str  # why a secret may not stand there
    host_variable: str  # the engine's variable for this host's address


@dataclass(frozen=True)
class AdapterOptions:
    """An adapter's checked settings."""

    source: OptionSource
    listen: Address
    advertise: Address | None  # with port 0 for the one that is bound
    data_port: int
    model_id: str | None
    transfer: TransferConfig
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def read(cls, source: OptionSource, extra: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        """Secrets and `[transfer]` keys may come from PDMESH_* variables, which `extra` overrides."""
        variables = [s for s in from_environment(environment) if s.key.startswith(("security.", "transfer."))]
        defaults = apply(Config(), variables)
        given = {option: _parse_option(source, option, value) for option, value in extra.items()}
        transfer = replace(defaults.transfer, **{name: given[name] for name in given.keys() & TRANSFER_TYPES})
        secret_file = given.get("secret_file", defaults.security.secret_file)
        secrets = secrets_of(replace(defaults.security, secret_file=secret_file))

        listen = _parse_address(given.get("listen", "127.0.0.1"), f"{source.name}: listen")
        advertise = None
        if given.get("advertise"):
            advertise = _parse_address(given["advertise"], f"{source.name}: advertise")
        elif listen.host in ("0.0.0.0", "::") and environment.get(source.host_variable):
            advertise = _parse_address(environment[source.host_variable], source.host_variable)
        for address in (listen, advertise):
            if address and not secrets and not address.is_loopback:
                raise ConfigError(
                    f"{address.host} is not a loopback address: "
                    "give every server the same secret, in PDMESH_SECRET or in secret_file"
                )
        data_port = given.get("data_port") or 0
        return cls(source, listen, advertise, data_port, given.get("model_id"), transfer, secrets)

    def keywords(self, worker: int) -> dict[str, Any]:
        """The connector's keywords for a server's nth worker, which adds n to every fixed port."""

        def shifted(port: int) -> int:
            if port and port + worker > 65535:
                raise ConfigError(f"{self.source.name}: port {port} leaves no port for worker {worker}")
            return port and port + worker

        def shifted_address(address: Address) -> str:
            return str(address._replace(port=shifted(address.port))) if address.port else address.host

        return {
            "listen": shifted_address(self.listen),
            "advertise": self.advertise and shifted_address(self.advertise),
            "data_port": shifted(self.data_port),
            "secret": self.secrets,
            **msgspec.structs.asdict(self.transfer),
        }


def _parse_option(source: OptionSource, option: str, value: object) -> Any:
    if option in ("secret", "second_secret"):
        raise ConfigError(
            f"{source.name} cannot hold a secret, because {source.no_secret}: "
            "make a new one, and give it in PDMESH_SECRET or in secret_file"
        )
    if option not in OPTION_TYPES:
        raise ConfigError(f"{source.name}: unknown key {option!r}{suggestion(option, OPTION_TYPES)}")
    setting = Setting(option, value, source.name)
    return parse_value(setting, OPTION_TYPES[option], private=option == "secret_file")


def _parse_address(text: str, source: str) -> Address:
    try:
        return Address.parse(text, default_port=0)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error.message}") from None
