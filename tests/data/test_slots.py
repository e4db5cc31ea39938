import os
import sys

import pytest

from pdmesh.data import slots
from pdmesh.data.slots import LeaseSlots, key_hash, lease_token


def test_a_token_stands_for_one_lease_and_one_block_list():
    table, token = LeaseSlots(), lease_token("a" * 32, 1)
    table.publish(token)
    assert table.holds(token)
    assert not any(map(table.holds, [lease_token("a" * 32, 2), lease_token("b" * 32, 1), bytes(16)]))
    table.withdraw(token)
    assert not table.holds(token)


def test_a_full_bucket_leaves_a_token_out_and_loses_no_other():
    table, tokens = LeaseSlots(), [b"\1\2" + bytes([n]) * 14 for n in range(1, 6)]
    for token in tokens:
        table.publish(token)
    table.withdraw(tokens[4])
    table.withdraw(tokens[1])
    assert [table.holds(token) for token in tokens] == [True, False, True, True, False]


def test_an_entry_is_found_only_whole_and_by_its_own_key():
    table, key = LeaseSlots(), key_hash("request")
    rival = key[:2] + bytes(14)
    table.publish_entry(key, bytes(slots.ENTRY_BYTES))
    assert table.entry(key) is None
    table.publish_entry(key, b"manifest")
    table.withdraw_entry(rival)
    assert (table.entry(key), table.entry(rival)) == (b"manifest", None)
    table._memory[slots.entry_offset(key) + slots.ENTRY.size] ^= 1
    assert table.entry(key) is None
    table.publish_entry(key, b"another")
    table.withdraw_entry(key)
    assert table.entry(key) is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's transports read another process")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_no_token():
    table, token = LeaseSlots(), lease_token("a" * 32, 1)
    table.publish(token)
    if not (child := os.fork()):
        os._exit(table.holds(token))
    assert os.waitpid(child, 0)[1] == 0
    assert table.holds(token)
