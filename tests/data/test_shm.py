import dataclasses
import os
import sys

import pytest

from pdmesh import KVPool, Unavailable
from pdmesh.data.shm import ShmAsk, ShmTransport
from tests.data.conformance import Conformance
from tests.pools import LAYOUT, filled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")


class TestShm(Conformance):
    transport = ShmTransport

    async def test_another_host_is_refused_before_it_learns_an_address(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            with pytest.raises(Unavailable, match="different hosts"):
                ends.owner.accept(ShmAsk(boot_id="another"))

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    async def test_a_fork_with_the_same_addresses_is_not_taken_for_the_owner(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            wait, done = os.pipe()
            if not (twin := os.fork()):
                os.close(done)
                os.read(wait, 1)
                os._exit(0)

            async def handshake(ask):
                answer, hang_up = ends.owner.accept(ask)
                ends.stack.callback(hang_up)
                return dataclasses.replace(answer, pid=twin)

            try:
                with pytest.raises(Unavailable, match=f"process {twin}.*pid namespace"):
                    await ends.reader.connect("127.0.0.1", handshake)
            finally:
                os.close(wait)
                os.close(done)
                os.waitpid(twin, 0)  # noqa: ASYNC222
