"""`/metrics`, against what the test knows that it asked for."""

import pytest

import pdmesh
from tests.http.calls import exchange, fetch, scrape
from tests.mesh.meshes import BLOCK_BYTES, FOREVER, SIM, ask, idle, node, pair, warm

PROMPT = "Forty tokens, which make up three blocks"


async def test_every_way_in_is_counted_once(mesh):
    router = mesh.router
    await ask(router, PROMPT, n=2)
    await ask(pdmesh.Client(router.address), PROMPT)
    await ask(pdmesh.Client(router.url), PROMPT)
    await fetch(router, "/v1/completions", {"prompt": PROMPT, "max_tokens": 8, "temperature": 0})
    await fetch(router, "/v1/completions", {"prompt": [999]})
    for path in ("/v1/completions", "/pdmesh/v1/generate"):  # these never leave the router
        await fetch(router, path, {"prompt": 5})
    await idle(router)
    for daemon, role, errors in ((router, "router", 3), (mesh.decode, "decode", 1)):
        total = await scrape(daemon)
        assert total("vllm:prompt_tokens_total", role=role, model_name="sim", engine="0") == 4 * 40
        assert total("vllm:generation_tokens_total") == 5 * 8
        assert (
            total("vllm:request_success_total")
            == total("vllm:request_success_total", finished_reason="length")
            == 5
        )
        assert total("vllm:time_to_first_token_seconds_count") == 4
        assert total("vllm:inter_token_latency_seconds_bucket", le="+Inf") == 5 * 7
        assert (
            0 < total("vllm:time_to_first_token_seconds_sum") < total("vllm:e2e_request_latency_seconds_sum")
        )
        assert (
            total("pdmesh_request_errors_total")
            == total("pdmesh_request_errors_total", error="InvalidRequest")
            == errors
        )
        assert total("pdmesh_handoff_bytes_total") == total("pdmesh_kv_read_bytes_total") == 12 * BLOCK_BYTES
        assert (
            total("pdmesh_handoff_wait_seconds_count") == total("pdmesh_requests_total", outcome="split") == 4
        )
        assert (total("pdmesh_requests_in_flight"), total("pdmesh_ready")) == (0, 1)
    total = await scrape(router)
    assert total("pdmesh_leases_ended_total", node_id="prefill", outcome="released") == 4
    assert total("pdmesh_router_placed_total") >= 4
    assert (await scrape(mesh.prefill))("vllm:generation_tokens_total") == 0


async def test_what_llm_d_reads_follows_the_load():
    settings = {"cache.blocks": 4, "sim.inter_token_latency": FOREVER}
    async with node("both", settings) as daemon:
        chunks = daemon.generate(PROMPT, max_tokens=4)
        await anext(chunks)
        total = await scrape(daemon)
        assert total("vllm:cache_config_info", block_size="16", num_gpu_blocks="4", model_name="sim") == 1
        assert (total("vllm:num_requests_running"), total("vllm:num_requests_waiting")) == (1, 0)
        assert (total("vllm:kv_cache_usage_perc"), total("pdmesh_requests_in_flight")) == (0.75, 1)
        await chunks.aclose()
        await idle(daemon)
        total = await scrape(daemon)
        assert (
            total("vllm:kv_cache_usage_perc"),
            total("vllm:request_success_total", finished_reason="abort"),
        ) == (0, 1)


async def test_the_cache_and_its_tiers():
    async with pair(prefill={"cache.host_blocks": 8}) as mesh:
        for _ in range(2):
            await warm(mesh.prefill, PROMPT)
        total = await scrape(mesh.router)
        assert total("vllm:prefix_cache_queries_total", node_id="prefill") == 80
        assert total("vllm:prefix_cache_hits_total", node_id="prefill") == 32
        assert total("pdmesh_tier_errors_total", tier="host") == 0


async def test_a_router_with_no_nodes_counts_its_refusals():
    async with pdmesh.Router(SIM | {"security.api_key": "key"}, nodes=1) as router:
        key = {"Authorization": "Bearer key"}
        assert (await fetch(router, "/v1/completions", {"prompt": "a"}, key))[0] == 503
        response, _ = await exchange(router, "/metrics")
        assert response.headers["WWW-Authenticate"] == "Bearer"
        total = await scrape(router, key)
        assert total("pdmesh_request_errors_total", error="Unavailable") == 1
        assert (total("pdmesh_ready"), total("pdmesh_unauthorized_requests_total")) == (0, 1)


@pytest.mark.parametrize("name", ['a"} 1\nforged{b="', "\\"])
async def test_a_nodes_id_stays_a_label(name):
    async with node("both", {"node.id": name}) as daemon:
        assert (await scrape(daemon))("pdmesh_ready", node_id=name) == 1
