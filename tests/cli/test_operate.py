"""`status`, `drain` and `doctor --peer`, against daemons in this process."""

import asyncio
import io
import json
import re
from contextlib import AsyncExitStack, aclosing

import pytest
from rich.console import Console

import pdmesh
from pdmesh.bench.driver import driver
from pdmesh.cli.status import render_status
from tests.http.calls import fetch
from tests.launch.processes import command, invoked
from tests.mesh.meshes import FOREVER, SIM, ask, node, nodes_of, pair, shows, status_of, warm
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

SECRET = {"security.secret": "the mesh's secret"}
WITH_SECRET = {"env": {"PDMESH_SECRET": "the mesh's secret"}}


@pytest.fixture(autouse=True)
def no_other_meshes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))


async def test_status_shows_each_node_and_why_it_is_slow_or_alone():
    odd = "[red]a\x1b[2J\n:smile:"
    async with pair({"transfer.transport": "tcp"}, {"node.id": odd}) as mesh:
        for _ in range(2):
            await warm(mesh.router, "A prompt that is longer than two blocks")
        async with node("prefill", {"node.id": "half", "model.dtype": "float16"}, mesh.router.address):
            await shows(mesh.router, "half", lambda node: node.get("refused"))
            shown = (await invoked("status", "--url", mesh.router.url)).stdout
            printed = (await invoked("status", "--url", mesh.router.address, "--json")).stdout
            assert json.loads(printed) == await mesh.router.status()
    name = re.escape(r"[red]a\x1b[2J\n:smile:")
    assert re.search(rf"^{name} +decode +ready +\d\S+ +0 +0 +0 +0 +2 +64 +41% tcp 32.0 KiB", shown, re.M)
    assert re.search(rf"^{name} is never paired with half: .*bfloat16", shown, re.M)
    assert re.search(r'^No rdma .* no shm .*transport="tcp"\), so tcp carries 1 of 1 links', shown, re.M)
    assert "half is never paired with [red]" not in shown


@pytest.mark.parametrize("versions", [("0.1.0", "0.1.0"), ("0.1.0", "0.2.0")])
def test_a_narrow_table_drops_columns_and_breaks_no_word(versions):
    common = {"role": "prefill", "state": "ready", "pid": 1, "http": "", "kv_bytes_read": {"rdma": 2**40}}
    nodes = [common | {"id": "pdmesh-prefill-7d9c5b6f4-x2x7k", "version": version} for version in versions]
    console = Console(width=80, file=io.StringIO())
    console.print(render_status({"nodes": nodes}, console.width))
    header, *rows = console.file.getvalue().splitlines()
    assert [row.split()[0] for row in rows] == [node["id"] for node in nodes]
    assert ("Version" in header) == (len(set(versions)) > 1)


async def test_status_needs_the_key_and_its_watch_outlasts_a_router():
    settings = SIM | {"node.port": free_port(), "node.control_port": 0, "security.api_key": "the-key"}
    url = f"--url=http://127.0.0.1:{settings['node.port']}"
    async with command("status", url, "--watch", "--json", "--api-key=the-key") as watch:
        assert "cannot reach" in json.loads(await watch.stdout.readline())["error"]
        async with pdmesh.Router(settings):
            while json.loads(await watch.stdout.readline()) != {"nodes": []}:
                pass
            assert "No node has joined" in (await invoked("status", url, "--api-key=the-key")).stdout
            refused = await invoked("status", url, "--watch")
            assert (refused.exit_code, "API key" in refused.stderr) == (1, True)
            with pytest.raises(pdmesh.Unavailable) as loading:  # as `bench serve` and `replay` do
                await driver(url.removeprefix("--url="), model=None, api_key=None).__aenter__()
            for said in (refused.stderr.strip(), str(loading.value)):
                assert said.endswith("missing or wrong: set PDMESH_API_KEY, or pass --api-key")


async def test_drain_by_id_or_address_with_the_secret():
    async with AsyncExitStack() as stack:
        router = await stack.enter_async_context(pdmesh.Router(SIM | SECRET))
        daemon = await stack.enter_async_context(node("decode", SECRET, router.address))
        await router.joined()

        async def drain(*arguments):
            result = await invoked("drain", *arguments, **WITH_SECRET)
            status = await status_of(daemon)
            return result.output.strip(), status["state"], status["role"]

        refused = await invoked("drain", daemon.url)
        assert (refused.exit_code, "secret" in refused.stderr) == (1, True)
        assert "did you mean 'decode'" in (await drain("decod", "--url", router.url))[0]
        said, *state = await drain(router.url, "--role=both")
        assert ("is a router" in said, state) == (True, ["ready", "decode"])
        assert await drain("decode", "--url", router.url) == (
            "decode is drained, until --resume.",
            "drained",
            "decode",
        )
        assert (await drain("decode", "--url", router.url, "--resume"))[1:] == ("ready", "decode")
        said, *state = await drain(daemon.address, "--role=BOTH", "--json")
        assert json.loads(said) == {"daemon": daemon.address, "state": "ready", "role": "both", "cut": 0}
        assert state == ["ready", "both"]
        await shows(router, "decode", lambda node: node["role"] == "both")

        await drain(router.url)
        with pytest.raises(pdmesh.Unavailable, match="draining"):
            await ask(router, "Hello")
        await drain(router.url, "--resume")
        await ask(router, "Hello")


async def test_a_drain_that_times_out_says_what_it_cut():
    async with node("both", {"sim.inter_token_latency": FOREVER}) as daemon:
        with pytest.raises(pdmesh.InvalidRequest, match="timeout"):
            await daemon.drain(timeout=-1)
        with pytest.raises(pdmesh.InvalidRequest, match="role"):
            await daemon.set_role("router")
        async with aclosing(daemon.generate("Hello")) as chunks:
            await anext(chunks)
            reading = asyncio.ensure_future(anext(chunks))
            assert "cut 1 of" in (await invoked("drain", daemon.url, "--timeout=0")).stdout
            with pytest.raises(pdmesh.Unavailable):
                await reading
        await daemon.set_role("prefill")
        assert [(each["role"], each["state"]) for each in (await nodes_of(daemon)).values()] == [
            ("prefill", "ready")
        ]


async def examined(peer, *flags, **options):
    result = await invoked("doctor", "--peer", peer, "--json", *flags, **options)
    found = {name: each for group in json.loads(result.stdout).values() for name, each in group.items()}
    assert all(each["ok"] or each["fix"] for each in found.values())
    return result.exit_code, found


async def test_doctor_reads_from_a_peer_or_names_what_is_in_the_way():
    async with node("prefill", SECRET | {"transfer.transport": "tcp"}) as daemon:
        status, found = await examined(daemon.url, **WITH_SECRET)
        assert (status, [name for name in found if found[name]["ok"]]) == (
            0,
            ["http", "control", "advertised", "tcp"],
        )
        assert "read 8,192 bytes" in found["tcp"]["detail"]
        assert 'transport="tcp"' in found["shm"]["fix"]
        assert (await examined(daemon.url, "--transport=shm", **WITH_SECRET))[0] == 1
        assert "over tcp." in (await invoked("doctor", "--peer", daemon.address, **WITH_SECRET)).stdout
        status, found = await examined(daemon.url)
        assert (status, found["http"]["ok"], "--secret-file" in found["control"]["fix"]) == (1, True, True)
    status, found = await examined(f"http://127.0.0.1:{free_port()}")
    assert (status, list(found), "--host" in found["http"]["fix"]) == (1, ["http"], True)
    async with pdmesh.Router(SIM) as router:
        status, found = await examined(router.url)
        assert (status, list(found)) == (0, ["http", "control"])


async def test_doctor_finds_a_closed_port_and_a_wrong_advertised_address():
    settings = {"node.advertise": f"127.0.0.1:{free_port()}", "node.control_port": free_port()}
    async with node("prefill", settings):
        with Relay(settings["node.control_port"]) as control:  # like a firewall with only this port open
            status, found = await examined(f"{RELAY_HOST}:{control.port}", "--transport=tcp")
    assert (status, found["control"]["ok"]) == (1, True)
    assert "--advertise" in found["advertised"]["fix"]
    assert "--data-port" in found["tcp"]["fix"]


async def test_doctor_tests_a_bare_connector_and_takes_no_lease():
    pool = pdmesh.KVPool(pdmesh.KVLayout(layers=2, kv_heads=4, head_dim=8, tp_size=2, tp_rank=1), 4)
    port = free_port()
    options = {"listen": f"127.0.0.1:{port}", "secret": SECRET["security.secret"], "model_id": "weights"}
    async with pdmesh.Connector(pool, **options) as connector:
        status, found = await examined(connector.address, **WITH_SECRET)
        assert (status, found["tcp"]["ok"], found["model"]["detail"]) == (0, True, "weights")
        assert "a connector answers" in found["control"]["detail"]
        assert "tp_size 2, tp_rank 1" in found["layout"]["detail"]
        with Relay(port):  # like a firewall with only this port open
            status, found = await examined(f"{RELAY_HOST}:{port}", "--transport=tcp", **WITH_SECRET)
        assert (status, found["control"]["ok"], "data_port" in found["tcp"]["fix"]) == (1, True, True)


async def test_a_node_on_no_router_says_so_and_still_serves():
    async with pdmesh.Router(SIM | SECRET) as router, node("both", router=router.address) as daemon:
        await shows(daemon, "both", lambda node: node["routers"][router.address]["state"] == "unauthorized")
        assert (await invoked("status", "--url", daemon.url)).exit_code == 0
        checked = await invoked("status", "--url", daemon.url, "--check")
        assert (checked.exit_code, checked.stderr) == (
            1,
            "Error: the mesh is not healthy: both on no router\n",
        )
        assert re.search(r"^both +both +ready", checked.stdout, re.M)
        assert re.search(
            rf"^both has joined no router. At {router.address}: .*--secret-file", checked.stdout, re.M
        )
        _, page = await fetch(daemon.url, "/metrics")
        routers = dict(re.findall(r'^pdmesh_routers{.*state="(\w+)"} (\d)', page, re.M))
        assert (routers["joined"], routers["unauthorized"]) == ("0", "1")
        assert (await fetch(daemon.url, "/health"))[0] == 200
        await ask(daemon, "Hello")
        for arguments in (("status", "--url", router.address), ("drain", router.url)):
            refused = (await invoked(*arguments)).stderr
            assert refused.endswith("none is set here: pass --secret-file, or set PDMESH_SECRET\n")


async def test_a_lost_node_is_shown_and_fails_the_check_until_it_is_back():
    async def check():
        result = await invoked("status", "--url", router.url, "--check")
        return result.exit_code, result.output

    async with pdmesh.Router(SIM) as router, node("prefill", router=router.address) as prefill:
        await shows(router, "prefill", lambda node: node["state"] == "ready")
        assert (await check())[1].endswith("not healthy: no node is ready to answer\n")
        assert (await invoked("status", "--url", prefill.url, "--check")).exit_code == 0
        for _ in range(2):
            async with node("decode", router=router.address):
                await shows(router, "decode", lambda node: node["state"] == "ready")
                assert (await check())[0] == 0
            await until(router._service.lost)
            status, said = await check()
            assert (status, said.endswith("; decode lost\n")) == (1, True)
            assert re.search(r"^decode was lost \d+ s ago: it was stopped without a drain$", said, re.M)
        assert (await invoked("status", "--url", router.url)).exit_code == 0
