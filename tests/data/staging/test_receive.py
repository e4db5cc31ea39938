"""The reader's slots, in front of a real TCP link."""

import asyncio
import contextlib

import pytest

from pdmesh import KVPool
from pdmesh.data.pool import memory_of
from pdmesh.data.staging.receive import ReceiveStaging
from pdmesh.data.tcp import TcpTransport
from tests.data.conformance import Conformance
from tests.pools import LAYOUT, filled, same, untouched

BLOCKS, INTO = [7, 3, 4, 5, 31, 0, 9, 12], [0, 9, 10, 2, 3, 15, 14, 6]


class Tcp(Conformance):
    __test__ = False
    transport = TcpTransport


@contextlib.asynccontextmanager
async def staged(slot_pages, slots):
    """Yields the two ends, a staged read, and the size in pages of each read that reaches the link."""
    async with Tcp().ends(filled(), KVPool(LAYOUT, 16), BLOCKS) as ends:
        link, sizes = await ends.connect(), []
        read = link.read
        link.read = lambda part: sizes.append(part.into.nbytes // LAYOUT.page_bytes) or read(part)
        staging = ReceiveStaging([memory_of(ends.destination)], slot_pages * LAYOUT.page_bytes, slots)
        with contextlib.closing(staging):
            yield ends, staging.staged_read(link), sizes


async def test_a_read_takes_a_run_of_slots():
    async with staged(slot_pages=LAYOUT.layers, slots=16) as (ends, read, sizes):
        await read(ends.read(INTO))
    assert sizes == [LAYOUT.layers * len(INTO)]
    assert same(ends.source, BLOCKS, ends.destination, INTO)


@pytest.mark.parametrize("slot_pages", [1, 3, 8, 9])
async def test_a_read_that_gets_less_than_it_needs_goes_in_parts(slot_pages):
    async with staged(slot_pages, slots=2) as (ends, read, sizes):
        await read(ends.read(INTO))
    assert max(sizes) == min(slot_pages, len(INTO))
    assert sum(sizes) == LAYOUT.layers * len(INTO)
    assert same(ends.source, BLOCKS, ends.destination, INTO)
    assert untouched(ends.destination, apart_from=INTO)


async def test_reads_at_once_share_the_slots_and_overwrite_none_of_each_other():
    async with staged(slot_pages=1, slots=8) as (ends, read, sizes):
        await asyncio.gather(read(ends.read(INTO[:4])), read(ends.read(INTO[4:], start=4)))
    assert sizes[:2] == [4, 1]  # the first took the shared half, and the second one of the rest
    assert same(ends.source, BLOCKS, ends.destination, INTO)
