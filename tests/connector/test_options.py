"""The typed keywords must say what the connector really takes."""

from typing import Unpack, get_type_hints

import pytest

from pdmesh import Connector, KVPool, SyncConnector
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
