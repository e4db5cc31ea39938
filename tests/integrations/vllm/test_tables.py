"""Which blocks of a table move."""

import pytest

from pdmesh.integrations.vllm.tables import TableRule, TableSlice
from tests.integrations.vllm.fakes import FULL, STATE

WINDOW, CHUNK, RING = TableRule("window", 4, 5), TableRule("chunk", 4, 6), TableRule("ring", 4)


@pytest.mark.parametrize(
    ("rule", "tokens", "blocks"),
    [
        (FULL, 8, [1, 2]),
        (FULL, 9, [1, 2, 3]),
        (WINDOW, 3, [1]),
        (WINDOW, 12, [2, 3]),
        (WINDOW, 13, [3, 4]),
        (CHUNK, 11, [2, 3]),
        (CHUNK, 12, []),
        (STATE, 8, [2]),
        (STATE, 9, [3]),
        (RING, 9, [1]),
    ],
)
def test_prefill_offers_the_blocks_that_the_next_token_reads(rule, tokens, blocks):
    assert rule.offered([1, 2, 3, 4, 5], tokens) == TableSlice(blocks)


@pytest.mark.parametrize(("rule", "table"), [(FULL, [1, 2]), (WINDOW, [0, 0, 3]), (STATE, [1, 2, 0])])
def test_prefill_offers_nothing_if_a_block_is_gone(rule, table):
    assert rule.offered(table, 12) is None


@pytest.mark.parametrize(
    ("rule", "table", "moved"),
    [
        (FULL, [0, 0, 3, 4], TableSlice([3], skip=2)),
        (FULL, [1, 0, 3], None),
        (WINDOW, [0, 2, 3], TableSlice([2, 3])),
        (WINDOW, [0, 0, 3], TableSlice([3], skip=1)),
        (WINDOW, [1, 2, 3], None),  # vLLM would cache a block that nothing had filled
        (STATE, [0, 0, 3, 4], TableSlice([3])),
        (STATE, [0, 0, 0], None),
        (RING, [7], TableSlice([7])),
    ],
)
def test_decode_loads_every_block_that_is_new_and_never_the_null_one(rule, table, moved):
    assert rule.missing(table, 12) == moved
