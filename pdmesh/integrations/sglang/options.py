"""The back end's settings. SGLang has no flags for a plugin, so they are environment variables."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pdmesh.address import Address
from pdmesh.config.sources import SERVICE_LINK, suggestion
from pdmesh.errors import ConfigError, Unauthorized
from pdmesh.integrations.options import AdapterOptions, OptionSource

PREFIX = "PDMESH_SGLANG_"
KEYS = ("listen", "advertise", "data_port", "model_id", "prefill_hosts", "offer_seconds")
SOURCE = OptionSource(f"{PREFIX}*", "it has a variable of its own", "SGLANG_HOST_IP")
OFFER_SECONDS = 60.0
# Prefill renews a lease until decode comes, and decode from then on. So only a decode that has died or
# stopped lets one lapse, and a longer one would just hold its pages.
LEASE_SECONDS = 10.0
_NAME = re.compile(r"(\*\.)?([\w-]+\.)*[a-z][\w-]*", re.A)


class PrefillHosts:
    """The hosts that decode may dial at a client's word: loopback, and the operator's list.

    That has addresses, networks, names and `*.domain`s. No name is looked up, since a client chose it.
    """

    def __init__(self, listed: str) -> None:
        self._networks = []
        self._names = []
        for entry in listed.lower().replace(",", " ").split():
            try:
                self._networks.append(ipaddress.ip_network(entry))
            except ValueError:
                if not _NAME.fullmatch(entry):
                    raise ConfigError(
                        f"{PREFIX}PREFILL_HOSTS: {entry!r} is not an address, a network like 10.0.0.0/24, "
                        "a name or a *.domain"
                    ) from None
                self._names.append(entry)

    def __bool__(self) -> bool:
        return bool(self._networks or self._names)

    def check(self, address: Address) -> None:
        if not (address.is_loopback or self._lists(address.host.lower())):
            raise Unauthorized(
                f"bootstrap_host {address.host} is neither loopback nor in decode's {PREFIX}PREFILL_HOSTS"
            )

    def _lists(self, host: str) -> bool:
        try:
            ip = ipaddress.ip_address(host)
        except ValueError:
            return any(host.endswith(name[1:]) if name[0] == "*" else host == name for name in self._names)
        return any(ip in network for network in self._networks)


@dataclass(frozen=True)
class BackendOptions:
    """The back end's checked settings."""

    adapter: AdapterOptions
    prefill_hosts: PrefillHosts
    offer_seconds: float  # how long decode waits for the request to reach prefill

    @classmethod
    def read(cls, environment: Mapping[str, str], *, host: str, timeout: float) -> Self:
        """`host` is the server's --host, on which it listens only with a secret. `timeout` is a load's."""
        given = {
            variable.removeprefix(PREFIX).lower(): value
            for variable, value in environment.items()
            if variable.startswith(PREFIX) and value and not SERVICE_LINK.match(f"{variable}={value}")
        }
        for key in given.keys() - KEYS:
            raise ConfigError(f"{SOURCE.name}: unknown key {key!r}{suggestion(key, KEYS)}")
        hosts = PrefillHosts(given.pop("prefill_hosts", ""))
        offer_seconds = _seconds(given.pop("offer_seconds", OFFER_SECONDS))
        environment = {
            "PDMESH_TRANSFER_LEASE_SECONDS": str(LEASE_SECONDS),
            "PDMESH_TRANSFER_TIMEOUT_SECONDS": str(timeout),
            **environment,
        }
        adapter = AdapterOptions.read(SOURCE, given, environment)
        if adapter.secrets:
            adapter = AdapterOptions.read(SOURCE, {"listen": host, **given}, environment)
        elif hosts:
            raise ConfigError(
                f"{PREFIX}PREFILL_HOSTS needs a secret: give every server the same PDMESH_SECRET"
            )
        return cls(adapter, hosts, offer_seconds)


def _seconds(text: str | float) -> float:
    try:
        if 0 < float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{PREFIX}OFFER_SECONDS cannot be {text!r}: give a positive number, of a day at most")
