"""What a control port says of those that it refuses."""

import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.callers import MAX_HOSTS, RefusalLog
from pdmesh.control.endpoint import Endpoint
from pdmesh.errors import for_operator
from tests.waiting import until

SECRET = "the mesh's secret"


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, "another secret"), (SECRET, None), (None, SECRET)])
async def test_a_refusal_names_the_host(ours, theirs, caplog):
    async with Endpoint(secret=ours) as server, Endpoint(secret=theirs) as stranger:
        address = server.server.listen(Address("127.0.0.1", 0))

        async def is_named():
            with pytest.raises(pdmesh.Unauthorized):
                await stranger.connect(address)
            return "refused a peer at 127.0.0.1 on the control port" in caplog.text

        await until(is_named, 10)


def test_a_new_host_is_heard_of_among_old_noise_and_many_cannot_flood_the_log(caplog):
    refusals = RefusalLog()
    for _ in range(100):
        refusals.add("10.0.0.1", "junk")
    refusals.add("10.0.0.2", "junk")
    assert (len(caplog.records), "10.0.0.2" in caplog.messages[-1]) == (5, True)
    for number in range(10 * MAX_HOSTS):
        refusals.add(f"fd00::{number}", "junk")
    assert len(caplog.records) < MAX_HOSTS + 20


async def test_a_program_hears_of_keywords_and_an_operator_of_flags():
    settings = {"node.port": 0, "security.secret": SECRET, "security.api_key": "the-key"}
    async with pdmesh.Router(settings) as router:
        for call, keyword, flag in (
            (pdmesh.Client(router.address).status, "secret=", "--secret-file"),
            (pdmesh.Client(router.url).status, "api_key=", "--api-key"),
            (pdmesh.Router({"node.host": "0.0.0.0"}).__aenter__, "insecure=True", "--insecure"),
        ):
            with pytest.raises(pdmesh.Error, match=keyword) as raised:
                await call()
            said = for_operator(raised.value)
            assert (flag in said, "=" in said, "Bearer" in said) == (True, False, False)
