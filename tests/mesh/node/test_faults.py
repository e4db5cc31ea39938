"""How hand-offs fail in the field: reused blocks, leaks after an abort, unlike peers and odd addresses."""

import asyncio
import contextlib
import os
import signal
import socket

import aiohttp
import msgspec
import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol.kv_transfer import PREFILL, PrefillRequest
from pdmesh.request import Sampling
from tests.launch.processes import command
from tests.mesh.meshes import (
    FOREVER,
    SIM,
    B,
    Pair,
    ask,
    asked,
    idle,
    node,
    nodes_of,
    pair,
    prompt_of,
    result_of,
    shows,
    sim_mesh,
)
from tests.models import tiny_model
from tests.relay import RELAY_HOST
from tests.waiting import until

PROMPT = prompt_of(4 * B)


async def abort(task):
    task.cancel()
    await asyncio.wait([task])


async def test_a_reader_stopped_past_its_lease_gives_the_right_answer():
    owner = {"cache.blocks": 5, "transfer.lease_seconds": 0.5}
    async with (
        pdmesh.Router(SIM, nodes=2) as router,
        command("serve", "--role=decode", "--engine=sim", "--port=0", f"--router={router.url}") as reader,
        node("prefill", owner, router.address) as prefill,
    ):
        await router.joined()
        reference = await ask(prefill, PROMPT)
        assert await ask(router, prompt_of(4 * B, 9)) == await ask(prefill, prompt_of(4 * B, 9))
        runner, stopped = prefill._service.engine.runner, []

        def stop_the_reader_and_compute(*step):
            del runner.forward
            os.kill(reader.pid, signal.SIGSTOP)
            stopped.append(True)
            return runner.forward(*step)

        runner.forward = stop_the_reader_and_compute
        request = asyncio.create_task(ask(router, PROMPT))
        await until(lambda: stopped)
        await idle(prefill)
        for salt in range(1, 4):
            await ask(prefill, prompt_of(4 * B, salt))
        reader.send_signal(signal.SIGCONT)
        result = await request
        assert result == reference
        assert result.handoff.reason.startswith("LeaseLost")
        await idle(router)


async def test_late_bytes_of_an_aborted_request_reach_no_other():
    async with pair(decode={"cache.blocks": 5, "sim.inter_token_latency": 5}, relayed=True) as mesh:
        other = prompt_of(4 * B, 1)
        reference = await ask(mesh.decode, other, max_tokens=B)
        mesh.relay.hold(after=100)
        aborted = asyncio.create_task(ask(mesh.router, PROMPT))
        await asyncio.to_thread(mesh.relay.holding.wait)
        await abort(aborted)
        await shows(mesh.prefill, "prefill", lambda status: not status["leases"])

        chunks = mesh.decode.generate(other, temperature=0, max_tokens=B)
        first = asyncio.ensure_future(anext(chunks))
        await until(lambda: first.done() or mesh.decode._service.engine.stats().waiting)
        mesh.relay.resume()
        assert result_of([await first] + [chunk async for chunk in chunks]) == reference


async def test_blocks_that_a_load_left_half_written_are_computed_again():
    patience = {"transfer.timeout_seconds": 1, "transfer.silence_seconds": 1}
    async with pair(decode=patience, relayed=True) as mesh:
        options = {"temperature": 1, "seed": 5, "n": 2, "logprobs": 1}
        mesh.relay.hold(after=5000)
        result = await ask(mesh.router, PROMPT, **options)
        assert result.handoff.outcome == "recomputed"
        assert result == await ask(mesh.decode, PROMPT, **options)


async def test_a_failed_prefill_step_revokes_the_lease():
    async with pair() as mesh:
        mesh.prefill._service.engine.runner.forward = lambda *step: 1 / 0
        result = await ask(mesh.router, PROMPT)
        assert result.handoff.outcome == "recomputed"
        assert result == await ask(mesh.decode, PROMPT)


async def test_a_prefill_node_that_stops_in_mid_prompt():
    async with pdmesh.Router(SIM, nodes=2) as router, node("decode", router=router.address) as decode:
        slow = {
            "node.role": "prefill",
            "node.routers": [router.address],
            "sim.prefill_time_per_token": FOREVER,
        }
        async with pdmesh.Node(SIM | slow) as prefill:
            await router.joined()
            request = asyncio.create_task(ask(router, PROMPT))
            await until(lambda: prefill._service.connector.leases)
        result = await request
        assert result.handoff.outcome == "recomputed"
        assert result == await ask(decode, PROMPT)


@contextlib.asynccontextmanager
async def client_that_leaves(mesh, stream):
    """An HTTP request that is open inside the block."""

    async def read():
        body = {"prompt": PROMPT, "max_tokens": 8, "stream": stream}
        async with session.post(f"{mesh.router.url}/v1/completions", json=body) as response:
            await response.read()

    async with aiohttp.ClientSession() as session:
        task = asyncio.create_task(read())
        yield
        assert not task.done()
        await abort(task)


@pytest.mark.parametrize("stream", [False, True])
class TestAClientLeaves:
    """Leases last an hour here, so only the abort itself can free the blocks."""

    LONG = {"transfer.lease_seconds": 3600, "routing.prefill_wait_seconds": 3600}  # noqa: RUF012

    @pytest.mark.parametrize("role", ["prefill", "decode"])
    async def test_while_queued(self, stream, role):
        small = self.LONG | {"cache.blocks": 5, "sim.inter_token_latency": FOREVER}
        async with pair(small, small) as mesh:
            full = getattr(mesh, role)
            hog = full.generate(PROMPT, max_tokens=8)
            await anext(hog)
            async with client_that_leaves(mesh, stream):
                await until(lambda: full._service.engine.stats().waiting)
            await until(lambda: not full._service.engine.stats().waiting)
            await hog.aclose()

    async def test_in_prefill(self, stream):
        async with pair(self.LONG | {"sim.prefill_time_per_token": FOREVER}) as mesh:
            async with client_that_leaves(mesh, stream):
                await shows(mesh.router, "prefill", lambda status: status["leases"])
            await idle(mesh.router)

    async def test_in_mid_read(self, stream):
        async with pair(self.LONG, relayed=True) as mesh:
            mesh.relay.hold(after=100)
            async with client_that_leaves(mesh, stream):
                await asyncio.to_thread(mesh.relay.holding.wait)
            await idle(mesh.prefill)

    async def test_in_mid_decode(self, stream):
        async with pair(self.LONG, {"sim.inter_token_latency": FOREVER}) as mesh:
            async with client_that_leaves(mesh, stream):
                await shows(mesh.router, "decode", lambda status: status["requests"]["split"])
            await idle(mesh.router)


async def test_an_abort_at_any_turn_of_the_loop_leaks_nothing():
    async with sim_mesh({"transfer.lease_seconds": 3600}) as mesh:
        reference = await ask(mesh, PROMPT)
        for turns in range(200):
            request = asyncio.create_task(ask(mesh, PROMPT))
            for _ in range(turns):
                await asyncio.sleep(0)
            await abort(request)
        await idle(mesh)
        assert await ask(mesh, PROMPT) == reference


@pytest.mark.parametrize("ending", ["refusal", "silence", "budget"])
async def test_a_decode_node_that_never_reads(ending):
    async with node("prefill", {"transfer.lease_seconds": 0.2 if ending == "silence" else 3600}) as prefill:
        engine = prefill._service.engine
        async with Endpoint(layout=engine.pool.layout, model_id=engine.model_id) as endpoint:
            peer = await endpoint.connect(Address.parse(prefill.address))
            with peer.open(
                PREFILL, PrefillRequest(PROMPT, Sampling()), 1 if ending == "budget" else None
            ) as replies:
                await replies.one()
                if ending == "refusal":
                    await replies.one()
                    assert (await nodes_of(prefill))["prefill"]["blocks"]["held"] == 4
                    replies.cancel()
                await idle(prefill)


async def refused_naming(field, mesh):
    engine = mesh.prefill._service.engine
    engine.submit = lambda *_, **__: pytest.fail("the prefill node was asked to work")
    result = await asked(mesh.decode, PROMPT, prefill=mesh.prefill.address)
    assert result.handoff.reason.startswith(f"Mismatch: {field} differs")
    assert result == await ask(mesh.decode, PROMPT)
    assert not any((await nodes_of(mesh.decode))["decode"]["kv_bytes_read"].values())


@pytest.mark.parametrize(
    ("field", "setting"),
    [
        ("dtype", {"model.dtype": "float16"}),
        ("block_size", {"cache.block_size": 8}),
        ("layers", {"sim.layers": 3}),
    ],
)
async def test_unlike_layouts_are_refused(field, setting):
    async with pair(setting) as mesh:
        await refused_naming(field, mesh)


async def test_other_weights_under_one_name_are_refused(tmp_path):
    name = tmp_path / "model"
    settings = {"model.engine": "torch", "model.name": name}
    name.symlink_to(tiny_model(tmp_path / "old", seed=1))
    async with pdmesh.Router(SIM, nodes=2) as router, node("prefill", settings, router.address) as prefill:
        name.unlink()
        name.symlink_to(tiny_model(tmp_path / "new", seed=2))
        async with node("decode", settings, router.address) as decode:
            await router.joined()
            await refused_naming("model_id", Pair(router, prefill, decode, None))


async def test_another_protocol_is_refused():
    async with pair() as mesh:
        msgspec.structs.force_setattr(mesh.prefill._service.endpoint.hello, "versions", (98, 99))
        await refused_naming("protocol", mesh)


async def test_the_prefill_node_refuses_by_itself():
    async with (
        node("prefill") as prefill,
        Endpoint(layout=prefill._service.engine.pool.layout, model_id="another") as endpoint,
    ):
        peer = await endpoint.connect(Address.parse(prefill.address))
        with pytest.raises(pdmesh.Mismatch, match="model_id differs"):
            await peer.call(PREFILL, PrefillRequest(PROMPT, Sampling(max_tokens=1)))


@pytest.mark.parametrize(
    ("host", "shown"), [("::1", "[::1]"), ("[::1]", "[::1]"), ("localhost", "127.0.0.1")]
)
async def test_a_mesh_on_other_addresses(host, shown):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    async with sim_mesh({"node.host": host}, transport="tcp") as mesh:
        assert mesh.url.startswith(f"http://{shown}:")
        assert all(status["http"].startswith(f"{shown}:") for status in (await nodes_of(mesh)).values())
        assert (await ask(pdmesh.Client(mesh.url), PROMPT)).handoff.transport == "tcp"


async def test_peers_dial_the_advertised_address():
    async with pair(relayed=True) as mesh:
        assert mesh.prefill.address.startswith(f"{RELAY_HOST}:")
        mesh.relay.corrupt(after=5000)  # nothing checks the bytes, so the answer shows which way they went
        assert await ask(mesh.router, PROMPT) != await ask(mesh.decode, PROMPT)
        assert await ask(mesh.router, PROMPT) == await ask(mesh.decode, PROMPT)


async def test_descriptors_and_tasks_stay_flat():
    async with sim_mesh(transport="tcp") as mesh:
        counts = []
        for _ in range(2):
            for _ in range(100):
                assert (await ask(mesh, "Hello", max_tokens=2)).handoff.transport == "tcp"
            await idle(mesh)
            counts.append(len(os.listdir("/proc/self/fd")) + len(asyncio.all_tasks()))
        assert counts[1] - counts[0] < 10  # a connection pool may still be filling
