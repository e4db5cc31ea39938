"""Links that are down or slow: who is not asked, and what replies, status and metrics say."""

import pytest

from pdmesh import errors
from pdmesh.address import Address
from pdmesh.connector.reader import health
from pdmesh.mesh.node.detours import DetourPolicy, kind_of
from tests.connector.reader.test_health import MIB, Clock, read
from tests.mesh.meshes import B, ask, asked, computing, node, pair, prompt_of, status_of, warm
from tests.waiting import until

PROMPT = prompt_of(4 * B + 1)
DOWN = "Unavailable: the link is down"
SLOW = "the link is slower than computing the prompt"


def link_to(owner, reader):
    return reader._service.connector.owners.health(Address.parse(owner.address))


async def detours_of(daemon):
    return {reason: count for reason, count in (await status_of(daemon))["detours"].items() if count}


@pytest.mark.parametrize(
    ("moving", "own", "theirs", "detour"),
    [
        (5, 0.45, None, "slow_link"),
        (5, None, 0.45, "slow_link"),
        (5, None, None, None),
        (5, 2, 0.45, None),  # not several times as long, by its own rate
        (1, 0.01, None, None),  # not a second longer
    ],
)
def test_a_link_is_too_slow_if_it_takes_a_second_longer_and_several_times_as_long(
    moving, own, theirs, detour
):
    link = health.LinkHealth(clock := Clock())
    read(link.rate, clock, 64 * MIB, moving)
    policy = DetourPolicy(lambda: own and 64 / own, MIB)
    policy.heard(theirs and 64 / theirs)
    assert policy.detour(link, 64) == detour
    clock.now += health.STALE_SECONDS
    assert [policy.detour(link, 64), policy.detour(link, 64)] == [None, detour]


@pytest.mark.parametrize("kind", [errors.Error, *errors.Error.__subclasses__()])
def test_a_client_is_told_no_address_and_no_advice(kind):
    reason = kind_of(kind("it failed: at 10.0.0.7:8002; install pyverbs", peer="10.0.0.7:8001", stage="link"))
    assert reason.startswith(f"{kind.__name__}: ")
    assert "10.0" not in reason
    assert "pyverbs" not in reason


async def test_a_link_that_is_down_is_avoided_by_the_node_and_the_router_until_it_heals():
    async with pair(decode={"transfer.silence_seconds": 0.5}, relayed=True) as mesh, node("both") as spare:
        reference = await warm(mesh.prefill, PROMPT)
        ticket = (await asked(mesh.prefill, PROMPT, {"cache_salt": "two legs"}, remote_decode=True)).ticket
        fields = {"prefill": mesh.prefill.address, "spare_prefill": spare.address}
        mesh.relay.hold()
        first = await asked(mesh.decode, PROMPT, **fields)
        assert (first, first.handoff.outcome) == (reference, "split")
        assert first.handoff.reason == f"{DOWN}; the spare prefill node was used"
        assert first.handoff.seconds > 0.45

        with computing(mesh.prefill) as there:
            results = [
                await asked(mesh.decode, PROMPT, **fields),
                await asked(mesh.decode, PROMPT, prefill=mesh.prefill.address),
                await asked(mesh.decode, PROMPT, {"cache_salt": "two legs"}, ticket=ticket),
                await ask(mesh.router, PROMPT),
            ]
            assert (await warm(mesh.decode, PROMPT, peer=mesh.prefill.address)).cached == 0
        assert (results, there) == ([reference] * 4, [])
        assert [(result.handoff.outcome, result.handoff.reason) for result in results] == [
            ("split", first.handoff.reason),
            ("local", DOWN),
            ("recomputed", DOWN),
            ("local", DOWN),
        ]
        assert await detours_of(mesh.decode) == {"link_down": 5, "spare_used": 2}
        link = (await status_of(mesh.decode))["links"][mesh.prefill.address]
        assert link["state"] == "down"
        assert "no byte came for 0.5 s" in link["reason"]

        mesh.relay.resume()
        await until(lambda: not link_to(mesh.prefill, mesh.decode).why_down)

        async def splits():
            return (await ask(mesh.router, PROMPT)).handoff.outcome == "split"

        await until(splits)


async def test_a_node_that_never_computed_a_prompt_goes_round_a_slow_link_by_the_prefill_nodes_rate():
    async with pair() as mesh:
        reference = await ask(mesh.router, PROMPT)
        ticket = (await asked(mesh.prefill, PROMPT, {"cache_salt": "two legs"}, remote_decode=True)).ticket
        assert mesh.decode._service.engine.prefill_rate() is None
        rate = link_to(mesh.prefill, mesh.decode).rate
        rate.bytes_per_second = 10
        assert rate.take_trial()
        results = [
            await ask(mesh.router, PROMPT),
            await asked(mesh.decode, PROMPT, {"cache_salt": "two legs"}, ticket=ticket),
        ]
        assert results == [reference] * 2
        assert [(result.handoff.outcome, result.handoff.reason) for result in results] == [
            ("local", SLOW),
            ("recomputed", SLOW),
        ]
        assert (await ask(mesh.router, PROMPT, max_tokens=1)).handoff.outcome == "split"  # no KV moves
        assert await detours_of(mesh.decode) == {"slow_link": 2}


@pytest.mark.parametrize("call", ["prefill", "lend", "claim"])
async def test_a_call_survives_a_pooled_connection_that_was_lost_unnoticed(call):
    async with pair() as mesh:
        await ask(mesh.router, PROMPT)
        ticket = (await asked(mesh.prefill, PROMPT, {"cache_salt": "s"}, remote_decode=True)).ticket
        server, epoch = mesh.prefill._service.endpoint.server, mesh.decode._service.endpoint.hello.epoch
        [session] = (session for session in server.sessions.values() if session.hello.epoch == epoch)
        send, server.send = server.send, lambda *_: True  # its goodbye is lost
        session.end("as after a pause of the reader")
        server.send = send
        address = mesh.prefill.address
        fields = {"prefill": {"prefill": address}, "lend": {"peer": address}, "claim": {"ticket": ticket}}
        result = await asked(mesh.decode, PROMPT, {"cache_salt": "s"}, **fields[call])
        assert (result.handoff.reason, result.cached > 0) == (None, call != "claim")
        mesh.decode._service.decline(ticket)
