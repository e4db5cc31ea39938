"""A request's key, and its metadata row."""

import numpy as np
import pytest

import pdmesh
from pdmesh.integrations.sglang.room import MetadataRows, request_key
from tests.integrations.sglang.fakes import request


def test_the_key_covers_the_room_the_prompt_and_who_may_reuse_it():
    changes = [
        {},
        {"room": 8},
        {"tokens": range(1, 13)},
        {"tokens": range(11)},
        {"origin_input_ids": [0] * 40},
        {"extra_key": "a"},
        {"_user_cache_salt": "a"},
        {"lora_id": "1f", "extra_key": "1f"},
        {"input_embeds": [[0.5]] * 12},
        {"input_embeds": [[0.25]] * 12},
        {"input_embeds": [[0.25]] * 11 + [[0.25, 0.5]]},  # an error here would end the scheduler
    ]
    assert len({request_key(request(**change)) for change in changes}) == len(changes)


def test_two_servers_may_number_an_adapter_differently():
    assert len({request_key(request(lora_id=name, extra_key=f"a{name}")) for name in ("1f", "2e")}) == 1


@pytest.mark.parametrize("room", [0, None])
def test_a_room_that_sglang_would_wait_on_for_ever_is_refused(room):
    with pytest.raises(pdmesh.InvalidRequest, match="bootstrap_room"):
        request_key(request(room))


def test_a_row_of_another_size_is_refused():
    column = np.zeros((2, 4), np.uint8)
    rows = MetadataRows([column.ctypes.data], [8], [4])
    for data in (None, b"abc", b"abcde"):
        with pytest.raises(pdmesh.ProtocolError):
            rows.write(1, data)
    assert not column.any()
