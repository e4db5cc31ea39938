"""A wrong argument gets a typed error, and costs no lease."""

import numpy as np
import pytest
import torch

from pdmesh import ConfigError, Connector, InvalidRequest, KVPool, Manifest
from tests.connector.conformance import connected
from tests.pools import LAYOUT, same, untouched

LONG = {"lease_seconds": 600}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"listen": 5555}, "not an address"),
        ({"advertise": 5555}, "not an address"),
        ({"data_port": 70000}, "data_port must be"),
        ({"model_id": None}, "model_id must be"),
        ({"secret": "short"}, "under 8 characters"),
        ({"listen": "0.0.0.0"}, "set a secret.*insecure=True"),
    ],
)
async def test_a_connector_names_a_wrong_option(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        async with Connector(KVPool(LAYOUT, 1), **options):
            pass


def test_a_serialized_manifest_must_be_bytes():
    with pytest.raises(InvalidRequest, match="not str"):
        Manifest.from_bytes("a manifest")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"timeout": "5"}, "timeout must be"),
        ({"offer_timeout": -1}, "offer_timeout must be"),
        ({"skip": True}, "skip must be"),
        ({"into": torch.tensor([False, True])}, "mask of booleans"),
        ({"into": np.int64(1)}, "flat list"),
    ],
)
async def test_a_load_names_a_wrong_argument_and_releases(arguments, complaint):
    async with connected(owner=LONG) as (prefill, decode):
        lease = await prefill.offer([7, 3])
        with pytest.raises(InvalidRequest, match=complaint):
            await decode.load(lease.manifest, **{"into": [0, 1], **arguments})
    assert untouched(decode.pool)


async def test_numpy_numbers_are_numbers():
    async with connected() as (prefill, decode):
        lease = await prefill.offer(np.array([7, 3]), readers=np.int64(1))
        await decode.load(lease.manifest, [0], skip=np.int64(1), timeout=np.float32(30))
    assert same(prefill.pool, [3], decode.pool, [0])


@pytest.mark.parametrize("call", ["load", "release"])
async def test_one_bad_entry_in_a_list_leaves_no_other_lease_open(call):
    async with connected(owner=LONG) as (prefill, decode):
        for bad in (b"a manifest", Manifest(address="no port", key="k")):
            manifests = [bad, (await prefill.offer([7])).manifest]
            with pytest.raises((InvalidRequest, ConfigError), match=r"give a Manifest|not an address"):
                await (decode.load(manifests, [0]) if call == "load" else decode.release(manifests))
