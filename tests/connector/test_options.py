"""The typed keywords must say what the connector really takes."""

from typing import Unpack, get_type_hints

import pytest

from pdmesh import ConfigError, Connector, KVPool, SyncConnector
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.options import ConnectorOptions, TransferOptions
from tests.pools import LAYOUT


def test_the_transfer_keywords_are_the_keys_of_the_config_with_their_types():
    assert get_type_hints(TransferOptions) == get_type_hints(TransferConfig)
    assert not ConnectorOptions.__required_keys__


def test_both_connectors_declare_the_same_keywords():
    named = get_type_hints(Connector.__init__)
    assert named.pop("transfer") == Unpack[TransferOptions]
    del named["pool"], named["return"]
    assert get_type_hints(ConnectorOptions) == named | get_type_hints(TransferOptions)
    assert get_type_hints(SyncConnector.__init__)["options"] == Unpack[ConnectorOptions]


@pytest.mark.parametrize("options", [{"lease_seconds": 5}, {"LEASE-SECONDS": "5"}])
def test_a_keyword_may_be_spelt_as_in_a_config_file(options):
    with SyncConnector(KVPool(LAYOUT, 1), **options) as connector:
        assert connector.offer([0]).manifest.seconds == 5


def test_rdma_device_may_be_a_list():
    with pytest.raises(ConfigError, match=r"rdma_device cannot be \['mlx5_0', 1\]"):
        Connector(KVPool(LAYOUT, 1), rdma_device=["mlx5_0", 1])
    with SyncConnector(KVPool(LAYOUT, 1), rdma_device=["mlx5_0", "mlx5_1"]) as connector:
        assert connector.offer([0]).manifest.blocks == (0,)
