"""Faults in real servers. After each the request ends, the next one is right, and no page stays held."""

import contextlib
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.relay import RELAY_HOST, Relay, free_port
from tests.sglang.servers import Fleet, assert_same, prompt, until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

PROMPT = prompt(700, seed=50)
SECRET = "a secret for the tests"
# A client's limit. With no word from the other leg, a server would wait 300 s.
SECONDS = 30


class RelayedPair:
    """Prefill's KV passes through a relay, which can hold it in mid-transfer."""

    def __init__(self, fleet, model):
        self._fleet, self._model = fleet, model
        control, data = free_port(), free_port()
        shared = {"PDMESH_SECRET": SECRET, "PDMESH_TRANSFER_TRANSPORT": "tcp"}
        self._variables = {
            "prefill": {
                **shared,
                "PDMESH_SGLANG_LISTEN": f"127.0.0.1:{control}",
                "PDMESH_SGLANG_DATA_PORT": str(data),
                "PDMESH_SGLANG_ADVERTISE": RELAY_HOST,
                "PDMESH_TRANSFER_LEASE_SECONDS": "5",
            },
            # The relay's silence must end no request, for each test has its own cause.
            "decode": {**shared, "PDMESH_TRANSFER_SILENCE_SECONDS": "100"},
        }
        fleet.enter_context(Relay(control))
        self.relay = fleet.enter_context(Relay(data))
        self.threads = fleet.enter_context(ThreadPoolExecutor())
        self.servers = {mode: self.start(mode) for mode in self._variables}
        self.router = fleet.router(**self.servers)

    def start(self, mode, **options):
        variables = self._variables[mode]
        return self._fleet.server(
            self._model, mode, "--page-size", 16, overlap=True, variables=variables, **options
        )

    def leg(self, mode, room, tokens=PROMPT):
        """Send one leg, as the router would, and return the future of its reply."""
        rid = f"{mode}-{room['bootstrap_room']}"
        return self.threads.submit(self.servers[mode].generate, tokens, rid=rid, timeout=SECONDS, **room)

    def abort(self, mode, room):
        assert (
            self.servers[mode].call("/abort_request", {"rid": f"{mode}-{room['bootstrap_room']}"})[0] == 200
        )

    def room(self):
        return self.servers["prefill"].room()

    @contextlib.contextmanager
    def stalling(self):
        """What is sent inside the block is in mid-transfer at its end."""
        self.relay.hold(after=300_000)
        yield
        assert self.relay.holding.wait(SECONDS)
        until(lambda: all(server.load().tokens for server in self.servers.values()), "both to hold pages")


@pytest.fixture(scope="module")
def servers(model, unsplit, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("faults")) as fleet:
        pair = RelayedPair(fleet, model)
        pair.router.answer(PROMPT[:20])  # prefill keeps a lone leg only once a decode has connected
        yield pair


@pytest.fixture
def pair(servers, unsplit):
    """After the test, nothing is held even while the link is stalled, and the next request is right."""
    yield servers
    try:
        for server in servers.servers.values():
            server.settle(SECONDS)
    finally:
        servers.relay.resume()
    assert_same(servers.router.answer(PROMPT), unsplit(PROMPT))


def failure(reply):
    """The text of a reply that came in time, and is an error or an abort."""
    status, text = reply.result()
    assert status, "no reply"
    assert status >= 400 or json.loads(text)["meta_info"]["finish_reason"]["type"] == "abort", text
    return text


def other(mode):
    return "decode" if mode == "prefill" else "prefill"


def test_with_another_secret_the_routers_client_is_soon_told_so(fleet, model):
    prefill = fleet.server(model, "prefill", variables={"PDMESH_TRANSFER_LEASE_SECONDS": "2"})
    decode = fleet.server(model, "decode", variables={"PDMESH_SECRET": "another secret"})
    status, text = fleet.router(prefill, decode).generate(PROMPT, timeout=SECONDS)
    assert status == 500, text
    assert "secret" in text.lower()
    prefill.settle()


def test_prefill_computes_nothing_before_decode_has_room(pair, unsplit):
    prefill, room = pair.servers["prefill"], pair.room()
    first = pair.leg("prefill", room)
    until(lambda: prefill.metric("pdmesh_leases"), "the offer")
    assert_same(pair.router.answer(PROMPT[:20]), unsplit(PROMPT[:20]))  # so the scheduler has gone past it
    until(lambda: (load := prefill.load()).busy and not load.tokens, "a request that holds no page")
    assert [reply.result()[0] for reply in (pair.leg("decode", room), first)] == [200, 200]


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_leg_is_aborted_before_the_other_comes(pair, mode):
    room = pair.room()
    lone = pair.leg(mode, room)
    until(lambda: pair.servers[mode].load().busy, "the leg to queue")
    pair.abort(mode, room)
    failure(lone)
    failure(pair.leg(other(mode), room))


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_leg_is_aborted_in_mid_transfer(pair, mode):
    room = pair.room()
    with pair.stalling():
        legs = [pair.leg(each, room) for each in pair.servers]
    pair.abort(mode, room)
    for leg in legs:
        failure(leg)


def test_the_client_hangs_up_in_mid_transfer(pair):
    with (
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", pair.router.port)) as client,
        pair.stalling(),
    ):
        client.request(
            "POST", "/generate", json.dumps({"input_ids": PROMPT}), {"Content-Type": "application/json"}
        )


def test_a_lease_lapses_while_decode_is_stopped(pair):
    room, (prefill, decode) = pair.room(), pair.servers.values()
    with pair.stalling():
        legs = [pair.leg(each, room) for each in pair.servers]
    decode.signal(signal.SIGSTOP)
    try:
        assert "the lease has lapsed" in failure(legs[0])
        prefill.settle()
        pair.relay.resume()
    finally:
        decode.signal(signal.SIGCONT)
    assert "LeaseLost" in failure(legs[1])
    assert prefill.metric("pdmesh_leases_ended_total", outcome="expired") == 1


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_server_is_killed_in_mid_transfer(pair, mode):
    with pair.stalling():
        reply = pair.threads.submit(pair.router.generate, PROMPT, timeout=SECONDS)
    pair.servers[mode].kill()
    failure(reply)
    pair.servers[other(mode)].settle(SECONDS)
    pair.servers[mode] = pair.start(mode, ports=pair.servers[mode].ports).wait_until_up()


def test_a_pause_that_retracts_fails_the_running_request_by_name(fleet, model):
    prefill, decode = fleet.server(model, "prefill"), fleet.server(model, "decode", "--admin-api-key", "key")
    room, threads = prefill.room(), fleet.enter_context(ThreadPoolExecutor())
    servers = [server.wait_until_up() for server in (prefill, decode)]
    _, reply = [threads.submit(each.generate, PROMPT[:16], 1000, **room) for each in servers]
    until(lambda: decode.load().tokens > 32, "the request to run")
    for path, body in (("/pause_generation", {"mode": "retract"}), ("/continue_generation", {})):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", decode.port)) as admin:
            headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
            admin.request("POST", path, json.dumps(body), headers)
            assert admin.getresponse().status == 200
    assert "retracted request" in failure(reply)
    for server in servers:
        server.settle()


def test_a_room_alone_does_not_open_another_requests_kv(pair, unsplit):
    room = pair.room()
    first = pair.leg("prefill", room)
    stranger = pair.leg("decode", room, tokens=prompt(700, seed=51))
    until(
        lambda: pair.servers["decode"].load().tokens and pair.servers["prefill"].load().busy, "both to wait"
    )
    assert_same(pair.router.answer(PROMPT[:20]), unsplit(PROMPT[:20]))
    assert not first.done()
    pair.abort("decode", room)
    failure(stranger)
    assert_same(pair.servers["decode"].answer(PROMPT, **room), unsplit(PROMPT))
    assert first.result()[0] == 200


def test_a_request_that_names_a_host_or_a_room_that_is_not_allowed_fails(pair):
    assert "PDMESH_SGLANG_PREFILL_HOSTS" in failure(
        pair.leg("decode", pair.room() | {"bootstrap_host": "a.invalid"})
    )
    for mode in pair.servers:
        assert "bootstrap_room" in failure(pair.leg(mode, pair.room() | {"bootstrap_room": 0}))


def test_other_weights_are_refused_by_field_and_another_secret_at_the_door(pair, fleet, model, tmp_path):
    from tests.models import tiny_model

    unlike = tiny_model(tmp_path / "model", seed=1, hidden_size=128)
    servers = [
        fleet.server(name, "decode", "--page-size", 16, variables={"PDMESH_SECRET": secret})
        for name, secret in ((unlike, SECRET), (model, "another secret"))
    ]
    for server, cause in zip(servers, ("Mismatch: model_id differs: 'files=", "Unauthorized"), strict=True):
        server.wait_until_up()
        room = pair.room()
        first = pair.leg("prefill", room)
        until(lambda: pair.servers["prefill"].load().busy, "the leg to queue")
        assert cause in failure(pair.threads.submit(server.generate, PROMPT, timeout=SECONDS, **room))
        if cause == "Unauthorized":  # a stranger cannot even end the other leg
            pair.abort("prefill", room)
        failure(first)
