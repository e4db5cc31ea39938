"""The adapter under vLLM's real scheduler. The rig's model fails any step that would attend to wrong KV."""

import contextlib
import itertools
import time

import pytest

from tests.relay import free_port

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

PROMPT = list(range(1, 101))
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


@pytest.mark.parametrize(("theirs", "ours"), list(itertools.pairwise([*ORDERS, ORDERS[0]])))
def test_kv_moves_between_physical_orders(engine, theirs, ours):
    prefill, decode = engine(order=theirs), engine(order=ours)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1


@pytest.mark.parametrize("layers", [("full", "full"), ("mla", "mla")])
@pytest.mark.parametrize(("theirs", "ours"), [(1, 2), (2, 1), (2, 4), (4, 2)])
def test_unequal_tensor_parallelism(engine, rig, layers, theirs, ours):
    prefill, decode = engine(ranks=theirs, layers=layers), engine(ranks=ours, layers=layers)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    rig.settle(prefill, decode)
    assert prefill.seen["ended"] == ["released"] * theirs


@pytest.mark.parametrize("mode", ["async", "non_blocking", "sync"])
@pytest.mark.parametrize("staging_mib", [1, 0.01], ids=["roomy", "a ring"])
@pytest.mark.parametrize(("theirs", "ours"), [(1, 2), (2, 1)])
def test_through_staging_as_on_a_gpu(engine, mode, staging_mib, theirs, ours):
    staged = {"force_staging": True, "staging": mode, "staging_mib": staging_mib}
    prefill, decode = engine(ranks=theirs, order="BLNHC", **staged), engine(ranks=ours, **staged)
    decode.decode(PROMPT[:40], None)
    assert decode.decode(PROMPT * 2, prefill.prefill(PROMPT * 2)) == 1


def test_blocks_that_the_kernel_splits(engine):
    prefill, decode = engine(block_size=64, kernel_block_size=32), engine(block_size=32)
    assert decode.decode(PROMPT[:40], None) == 40
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    assert prefill.decode(PROMPT[::-1], decode.prefill(PROMPT[::-1])) == 1


@pytest.mark.parametrize("length", [1, 2, 32, 33, 34, 255])
def test_prompts_of_awkward_lengths(engine, length):
    prefill, decode, prompt = engine(), engine(), [7] * length
    assert decode.decode(prompt, prefill.prefill(prompt), max_tokens=1) == 1
    assert "refused" not in decode.seen


def test_decode_loads_only_what_it_lacks(engine):
    prefill, decode = engine(), engine()
    decode.decode(PROMPT[:70], None)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    assert decode.loaded == 2 * sum(tensor[0].nbytes for tensor in decode.workers[0].tensors.values())


@pytest.mark.parametrize("case", ["full hit", "prompt logprobs", "rejection", "early abort", "other prompt"])
def test_an_unused_ticket_is_released(engine, rig, case):
    prefill, decode, prompt = engine(lease_seconds=600), engine(), PROMPT[:65]
    params = prefill.prefill(prompt)
    assert not prefill.idle
    if case == "full hit":
        decode.decode(prompt, None)
        assert decode.decode(prompt, params) == 1
    elif case == "prompt logprobs":
        assert decode.decode(prompt, params, sampling={"prompt_logprobs": 1}) == 65
    elif case == "rejection":
        decode.abort(decode.add([0], params, abort_immediately=True))
    elif case == "early abort":
        decode.abort(decode.add(prompt, params))
    else:
        assert decode.decode(prompt[::-1], params) == 65
    rig.settle(prefill, decode)
    assert (prefill.seen["ended"], decode.loaded) == (["released"], 0)
    assert decode.seen.get("refused") == (["prompt"] if case == "other prompt" else None)


def test_a_ticket_is_good_for_one_salt_and_one_adapter(engine):
    from vllm.lora.request import LoRARequest

    prefill, decode = engine(), engine()
    first, second = (LoRARequest(name, number, "/adapters") for number, name in enumerate("ab", 1))
    assert decode.decode(PROMPT, prefill.prefill(PROMPT, cache_salt="a"), cache_salt="b") == 100
    assert decode.decode(PROMPT, prefill.prefill(PROMPT, cache_salt="a"), cache_salt="a") == 1
    assert decode.decode(PROMPT, prefill.prefill(PROMPT, lora_request=first), lora_request=second) == 100
    assert decode.decode(PROMPT, prefill.prefill(PROMPT, lora_request=first), lora_request=first) == 1


def test_an_abort_in_mid_load_ends_the_load_at_once(engine, rig):
    prefill, decode = engine(lease_seconds=600), engine()
    first = prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=2)  # which is not offered early
    prefill.run(first)  # and no further, so the load must wait for its offer
    second = decode.add(PROMPT, prefill.outputs[first.request_id].kv_transfer_params)
    decode.step()
    assert second.status.name == "WAITING_FOR_REMOTE_KVS"
    decode.abort(second)
    assert not decode.idle
    rig.settle(decode)
    rig.settle(prefill)
    assert prefill.seen["ended"] == ["released"]


def test_an_aborted_prefill_holds_nothing(engine):
    prefill = engine(lease_seconds=600)
    request = prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    prefill.step()
    prefill.abort(request)
    assert prefill.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("layers", [("full", "full"), ("state", "window", "full")])
@pytest.mark.parametrize("fate", ["preempted", "aborted"])
def test_a_request_that_loses_its_blocks_in_the_step_that_offers_them(engine, rig, monkeypatch, layers, fate):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    decode, prompt = engine(layers=layers), PROMPT[:20]
    monkeypatch.setattr(rig, "Scheduler", AsyncScheduler)
    prefill = engine(layers=layers, lease_seconds=600)
    first = prefill.add(prompt, {"do_remote_decode": True}, max_tokens=1)
    in_flight = prefill.launch()
    (lease,) = prefill.workers[0].connector._worker._leases.values()
    if fate == "preempted":
        assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    else:
        prefill.abort(first)
    following = prefill.launch()
    prefill.collect(*in_flight)
    assert first.request_id not in prefill.outputs
    prefill.collect(*following)
    assert lease.wait_sync(20) == "cancelled"
    if fate == "preempted":
        assert decode.decode(prompt, prefill.outputs[first.request_id].kv_transfer_params) == 1


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_lapsed_lease_is_recomputed(engine, rig, monkeypatch, forgotten):
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.OFFER_SECONDS", 0.2)
    prefill, decode = engine(lease_seconds=0.2), engine(timeout_seconds=3600)
    params = prefill.prefill(PROMPT)
    rig.settle(prefill)
    time.sleep(0.2 * forgotten)  # an owner remembers a spent key for one lease's time
    prefill.decode(PROMPT[::-1], None)
    assert decode.decode(PROMPT, params) == 100
    assert (prefill.seen["ended"], decode.seen["failed"]) == (["expired"], ["LeaseLost"])


def test_the_fail_policy_fails_the_request(engine):
    prefill, decode = engine(), engine(policy="fail", backend="OTHER")
    request = decode.add(PROMPT, prefill.prefill(PROMPT))
    decode.run(request)
    assert request.status.name == "FINISHED_ERROR"


@pytest.mark.parametrize(
    ("unlike", "field"),
    [
        ({"backend": "OTHER"}, "page_format"),
        ({"block_size": 64}, "block_size"),
        ({"layers": ["full"] * 3}, "layers"),
        ({"model_id": "other"}, "model_id"),
        (
            {"flags": {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}}},
            "model_id",
        ),
    ],
)
def test_an_unlike_peer_is_refused_by_field(engine, caplog, unlike, field):
    prefill, decode = engine(lease_seconds=600), engine(**unlike)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 100
    assert f"Mismatch: {field} differs" in caplog.text


def test_other_weights_at_the_same_path_are_refused(rig, tmp_path, caplog):
    from tests.models import tiny_model

    with contextlib.ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(rig.Engine(tiny_model(tmp_path, seed=seed, hidden_size=128)))
            for seed in (1, 2)
        )
        assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 100
        rig.settle(prefill, decode)
    assert "Mismatch: model_id differs" in caplog.text


def test_a_load_that_vllm_shortens(engine, monkeypatch):
    prefill, decode = engine(), engine()
    matched = decode.scheduler.connector.get_num_new_matched_tokens

    def whole_blocks(request, cached):  # as vLLM does for a model that replays its last window
        tokens, _ = matched(request, cached)
        return tokens - tokens % 32, tokens >= 32

    monkeypatch.setattr(decode.scheduler.connector, "get_num_new_matched_tokens", whole_blocks)
    decode.decode(PROMPT[:40], None)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 4


def test_the_options_in_the_docs_are_taken(engine, tmp_path):
    (tmp_path / "secret").write_text("a secret for both")
    port, options = free_port(), {"secret_file": str(tmp_path / "secret"), "model_id": "mine"}
    prefill = engine(listen=f"127.0.0.1:{port}", advertise="localhost", data_port=free_port(), **options)
    decode, params = engine(transport="tcp", **options), prefill.prefill(PROMPT)
    assert (params["remote_host"], params["remote_port"]) == ("localhost", port)
    assert decode.decode(PROMPT, params) == 1
    assert [transport for transport, _, _ in decode.seen["loaded"]] == ["tcp"]


def test_samples_share_one_lease_and_one_load(engine, rig):
    prefill, decode, names = engine(lease_seconds=600), engine(), [f"{index}_parent" for index in range(3)]
    prefill.run(*[prefill.add(PROMPT, {"do_remote_decode": True}, name=name, max_tokens=1) for name in names])
    prefill.step()
    params = prefill.outputs[names[-1]].kv_transfer_params
    decode.run(*[decode.add(PROMPT, params, name=name, max_tokens=1) for name in names])
    rig.settle(prefill, decode)
    assert (prefill.seen["ended"], len(decode.seen["loaded"])) == (["released"], 1)
    assert "failed" not in decode.seen
    assert decode.computed == 1 + 4 + 4  # the others find the three whole blocks in the prefix cache


def test_a_preempted_request_does_not_load_again(engine):
    prefill, decode = engine(), engine(blocks=10)
    prompts = [PROMPT, PROMPT[::-1]]
    requests = [decode.add(prompt, prefill.prefill(prompt), max_tokens=100) for prompt in prompts]
    decode.run(*requests)
    assert any(request.num_preemptions for request in requests)
    assert len(decode.seen["loaded"]) == 2
    assert "failed" not in decode.seen


def test_sleep_revokes_leases_and_waking_keeps_the_address(engine):
    prefill, decode = engine(lease_seconds=600), engine()
    prefill.prefill(PROMPT[::-1])
    prefill.workers[0].connector.unregister_kv_caches()
    prefill.workers[0].connector.restore_kv_caches()
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    assert prefill.seen["ended"][0] == "cancelled"


def test_a_worker_rests_only_in_a_step_that_computes_nothing(engine, monkeypatch):
    prefill, decode = engine(), engine()
    params, rests = prefill.prefill(PROMPT), []
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.wait", lambda loads, *_: rests.append(len(loads)))
    running, loading = decode.add([7] * 8, max_tokens=20), decode.add(PROMPT, params)
    decode.run(running)
    assert rests == []
    decode.run(loading)
    other = PROMPT[::-1]
    assert decode.decode(other, prefill.prefill(other)) == 1
    assert set(rests) == {1}


def test_a_data_parallel_worker_never_rests(engine, monkeypatch):
    prefill, decode, rests = engine(), engine(), []
    decode.config.parallel_config.data_parallel_size = 2
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.wait", lambda *_: rests.append(1))
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    assert rests == []


def test_a_hand_off_needs_no_step_of_prefill_after_the_prompt(engine, monkeypatch):
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.OFFER_SECONDS", 1)
    prefill, decode = engine(), engine()
    first = prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    prefill.run(first)
    assert decode.decode(PROMPT, prefill.outputs[first.request_id].kv_transfer_params) == 1


def test_a_first_leg_of_several_tokens_is_offered_at_its_end(engine):
    prefill, decode = engine(), engine()
    assert decode.decode(PROMPT, prefill.prefill(PROMPT, max_tokens=40)) == 1


def test_a_load_waits_for_an_offer_that_a_busy_prefill_has_yet_to_make(engine, rig, monkeypatch):
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.OFFER_SECONDS", 0)
    prefill, decode = engine(), engine()
    first = prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=2)
    prefill.run(first)  # and no further
    second = decode.add(PROMPT, prefill.outputs[first.request_id].kv_transfer_params)
    for _ in range(40):  # each idle step gives the load a turn
        decode.step()
    assert second.status.name == "WAITING_FOR_REMOTE_KVS"
    rig.settle(prefill, decode)
    assert (len(decode.seen["loaded"]), prefill.seen["ended"]) == (1, ["released"])


def test_a_replayed_ticket_is_recomputed(engine, rig):
    prefill, decode = engine(), engine(caching=False, timeout_seconds=3600)
    params = prefill.prefill(PROMPT)
    assert [decode.decode(PROMPT, params) for _ in range(2)] == [1, 100]
    assert decode.seen["failed"] == ["LeaseLost"]


@pytest.mark.parametrize("layers", [("full", "full"), ("state", "full")])
def test_a_ticket_that_queues_for_three_leases_still_loads(engine, rig, layers):
    prefill, decode = engine(layers=layers, lease_seconds=1, ranks=2), engine(layers=layers, ranks=2)
    running = [decode.add([number] * 2, max_tokens=200) for number in range(8)]  # every slot
    decode.step()
    queued = decode.add(PROMPT, prefill.prefill(PROMPT))
    decode.step()
    time.sleep(3)
    assert queued.status.name == "WAITING"
    for request in running:
        decode.abort(request)
    decode.run(queued)
    rig.settle(prefill, decode)
    assert (prefill.seen["ended"], len(decode.seen["loaded"])) == (["released"] * 2, 2)
