"""The back end's settings, and what it refuses of SGLang's."""

from types import SimpleNamespace

import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.integrations.sglang import supported
from pdmesh.integrations.sglang.options import BackendOptions, PrefillHosts
from tests.integrations.sglang.fakes import SECRET


def read(host="0.0.0.0", **variables):
    return BackendOptions.read(variables, host=host, timeout=300)


def test_without_a_secret_it_stays_on_loopback_whatever_the_server_does():
    assert (
        read(SGLANG_HOST_IP="192.0.2.1").adapter.keywords(0).items()
        >= {
            "listen": "127.0.0.1",
            "advertise": None,
            "lease_seconds": 10,
            "timeout_seconds": 300,
        }.items()
    )


def test_with_a_secret_it_listens_where_the_server_does():
    options = read(
        PDMESH_SECRET=SECRET,
        SGLANG_HOST_IP="192.0.2.1",
        PDMESH_SGLANG_DATA_PORT="7100",
        PDMESH_TRANSFER_LEASE_SECONDS="3",
        PDMESH_SGLANG_SERVICE_HOST="what Kubernetes sets for a Service of that name",
    )
    expected = {"listen": "0.0.0.0", "advertise": "192.0.2.1", "data_port": 7102, "lease_seconds": 3}
    assert options.adapter.keywords(2).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("LISTEN", "0.0.0.0", "PDMESH_SECRET"),
        ("PREFILL_HOSTS", "192.0.2.0/24", "needs a secret"),
        ("PREFILL_HOSTS", "192.0.2.*", "is not an address, a network"),
        ("PREFILL_HOSTS", "192.0.2.1/24", "is not an address, a network"),
        ("PREFILL_HOSTS", "*", "is not an address, a network"),
        ("PREFILL_HOST", "a", "did you mean 'prefill_hosts'"),
        ("OFFER_SECONDS", "nan", "OFFER_SECONDS cannot be"),
        ("DATA_PORT", "x", "data_port cannot be"),
    ],
)
def test_a_bad_setting_names_its_cause(name, value, cause):
    with pytest.raises(pdmesh.ConfigError, match=cause):
        read(**{f"PDMESH_SGLANG_{name}": value})


def test_the_hosts_that_decode_may_dial():
    hosts = PrefillHosts("192.0.2.0/24, 2001:db8::1 Prefill.invalid,*.pods.invalid")
    for host in (
        "127.0.0.1",
        "::1",
        "localhost",
        "192.0.2.9",
        "2001:db8::1",
        "prefill.INVALID",
        "a.pods.invalid",
    ):
        hosts.check(Address(host, 1))
    for host in (
        "198.51.100.1",
        "0.0.0.0",
        "192.0.2.9.invalid",
        "a.prefill.invalid",
        "apods.invalid",
        "0x7f.1",
    ):
        with pytest.raises(pdmesh.Unauthorized):
            hosts.check(Address(host, 1))


CHECKSUM, PREFIXES = "disaggregation_enable_kv_checksum", "disaggregation_decode_enable_radix_cache"


def served(*switches):
    return SimpleNamespace(
        **supported.FIXED, device="cuda", **{name: name in switches for name in (CHECKSUM, PREFIXES)}
    )


def test_sglangs_checksum_is_refused_only_beside_decodes_prefix_cache():
    supported.check_settings(served(CHECKSUM), {})
    supported.check_settings(served(PREFIXES), {})
    with pytest.raises(pdmesh.ConfigError, match=r"kv-checksum with --disaggregation-decode-enable-radix"):
        supported.check_settings(served(CHECKSUM, PREFIXES), {})


def test_every_setting_that_is_not_served_is_named():
    settings = served()
    supported.check_settings(settings, {})
    vars(settings).update(attn_cp_size=2, enable_hisparse=True, device="npu")
    with pytest.raises(pdmesh.ConfigError, match=r"serve --attn-cp-size 2, --enable-hisparse, --device npu$"):
        supported.check_settings(settings, {})
