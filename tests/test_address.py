import socket

import pytest

from pdmesh import ConfigError
from pdmesh.address import Address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("127.0.0.1:80", "127.0.0.1", 80),
        (" node-1.example:0\n", "node-1.example", 0),
        ("[::1]:80", "::1", 80),
        ("[fe80::1%eth0]:80", "fe80::1%eth0", 80),
        ("::1", "::1", 7),
        ("[::1]", "::1", 7),
        ("localhost", "localhost", 7),
    ],
)
def test_every_form_parses_and_prints_back(text, host, port):
    address = Address.parse(text, default_port=7)
    assert address == (host, port) == Address.parse(str(address))


@pytest.mark.parametrize(
    "text", ["", "host", ":80", "host:", "host:65536", "a b:1", "[host]:1", "tcp://host:1"]
)
def test_nonsense_is_refused(text):
    with pytest.raises(ConfigError, match=r"address|port"):
        Address.parse(text)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7"])
async def test_only_loopback_listens_without_insecure(host):
    with pytest.raises(ConfigError, match="insecure=True"):
        await Address(host, 1).for_listening(insecure=False)
    assert await Address(host, 1).for_listening(insecure=True) == (host, 1)
    assert await Address("localhost", 1).for_listening(insecure=False) == ("127.0.0.1", 1)


def test_the_advertised_address_is_apart_from_the_bound_one():
    assert Address("0.0.0.0", 5).advertised("::1") == ("::1", 5)
    assert Address("0.0.0.0", 5).advertised("gateway:6") == ("gateway", 6)
    assert Address("0.0.0.0", 5).advertised(None) == (socket.gethostname(), 5)
