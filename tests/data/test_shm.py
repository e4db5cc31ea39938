import dataclasses
import os
import sys

import pytest

from pdmesh import KVPool, ProtocolError, Unavailable
from pdmesh.data.plan import HalfGeometry
from pdmesh.data.shm import ShmHandshakeRequest, ShmTransport
from tests.data.conformance import Conformance
from tests.pools import LAYOUT, filled, untouched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")


class TestShm(Conformance):
    transport = ShmTransport

    async def test_another_host_is_refused_before_it_learns_an_address(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            with pytest.raises(Unavailable, match="different hosts"):
                ends.owner.accept(ShmHandshakeRequest(boot_id="another"))

    @pytest.mark.parametrize(
        "change",
        [
            {"proof_address": 2**63},
            {"pid": 2**32 + os.getpid()},
            {"shape": (4, 2, 8, 0)},
            {"shape": (4, 2, 1, 768), "head_stride": 4096},
            {"bases": ()},
            {"bases": ((2**64 - 1, 0),) * 3},
            {"bases": ((0, 0),)},
            {"block_stride": 2**63},
            {"v": HalfGeometry(128, 4096, 1024, 128)},
            {"v": HalfGeometry(64, 4096, 1024, 64)},
        ],
    )
    async def test_an_answer_that_makes_no_sense_is_refused_and_moves_no_byte(self, change):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:

            async def handshake(request):
                reply, disconnect = ends.owner.accept(request)
                ends.stack.callback(disconnect)
                if change.keys() <= vars(reply).keys():
                    return dataclasses.replace(reply, **change)
                return dataclasses.replace(reply, geometry=dataclasses.replace(reply.geometry, **change))

            async def load():
                link = await ends.reader.connect("127.0.0.1", handshake)
                ends.stack.push_async_callback(link.close)
                await link.read(ends.read([3]))

            with pytest.raises(ProtocolError):
                await load()
        assert untouched(ends.destination)

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    async def test_a_fork_with_the_same_addresses_is_not_taken_for_the_owner(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            wait, done = os.pipe()
            if not (twin := os.fork()):
                os.close(done)
                os.read(wait, 1)
                os._exit(0)

            async def handshake(request):
                reply, disconnect = ends.owner.accept(request)
                ends.stack.callback(disconnect)
                return dataclasses.replace(reply, pid=twin)

            try:
                with pytest.raises(Unavailable, match=f"process {twin}.*pid namespace"):
                    await ends.reader.connect("127.0.0.1", handshake)
            finally:
                os.close(wait)
                os.close(done)
                os.waitpid(twin, 0)  # noqa: ASYNC222
