"""The parts of the vLLM adapter that need no vLLM. tests/vllm runs the whole of it inside vLLM."""

import base64
import contextlib
import json
import shutil
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import save_file

import pdmesh
from pdmesh.control.keys import Keys
from pdmesh.integrations import vllm as adapter
from pdmesh.integrations.vllm import cache
from pdmesh.integrations.vllm.identity import model_id
from pdmesh.integrations.vllm.ledger import FIELD, Ledger
from pdmesh.integrations.vllm.options import Options
from pdmesh.integrations.vllm.plan import Span, StepPlan
from pdmesh.integrations.vllm.ticket import PURPOSE, SealedTicket, prompt_hash
from pdmesh.integrations.vllm.worker import Worker

SECRET = "correct horse"
KEYS = Keys(SECRET)
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
TICKET = SealedTicket(addresses=("127.0.0.1:9",), nonce="ab", prompt="cd", tokens=9)


@dataclass
class AttentionSpec:
    head_size: int = 4
    dtype: object = torch.float32
    num_heads: int = 4
    num_head_slots: int | None = None
    state_content_bytes: int | None = None
    state_content_size_bytes: int = 32
    tokens_per_state: int = 1
    page_size_bytes: int = 512
    unpadded_page_size_bytes: int = 512


class MLAAttentionSpec(AttentionSpec): ...


class MambaSpec(AttentionSpec): ...


def group(*specs, manager="FullAttentionManager"):
    named = {f"layer{number}": spec for number, spec in enumerate(specs)}
    return SimpleNamespace(kv_cache_specs=named, manager_cls=type(manager, (), {}))


def request(name="a", length=10, ticket=None, **fields):
    plain = {
        "request_id": name,
        "prompt_token_ids": list(range(length)),
        "num_prompt_tokens": length,
        "num_computed_tokens": length,
        "kv_transfer_params": {"do_remote_prefill": True, FIELD: ticket},
        "mm_features": [],
        "abort_immediately": False,
        **dict.fromkeys(["cache_salt", "lora_request", "prompt_embeds", "prompt_is_token_ids"]),
    }
    return SimpleNamespace(**plain | fields)


# Layouts and ranks


def wrapped(order="LBHNC", size=1, rank=0, tokens=4, spec=None, kv_heads=4):
    """Two layers of 32 slots as vLLM makes them: views of one allocation, in any physical order."""
    spec = spec or AttentionSpec()
    heads = 1 if isinstance(spec, MLAAttentionSpec) else spec.num_head_slots or max(1, kv_heads // size)
    sizes = {"L": 2, "B": 32 // tokens, "H": heads, "N": tokens, "C": 8}
    whole = torch.zeros([sizes[axis] for axis in order]).permute([order.index(axis) for axis in "LBHNC"])
    layers = group(spec, spec)
    tensors = dict(zip(layers.kv_cache_specs, whole, strict=True))
    return cache.wrap(tensors, layers, kv_heads=kv_heads, tp_size=size, tp_rank=rank, kernel="test"), whole


def hand_over(owners, readers, *, start=0):
    """Tokens from `start` to 19 move between tables of 8-token blocks. Returns what each reader reports."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(pool, 8))) for pool in (*owners, *readers)]
        prefill, decode = workers[: len(owners)], workers[len(owners) :]
        ticket = SealedTicket(
            addresses=tuple(each.address for each in prefill), nonce="1", prompt="2", tokens=19
        )
        for worker in prefill:
            worker.before_forward(StepPlan(offers=[Span("p", ticket, [3, 0, 2], range(19))]))
        reports = []
        for worker in decode:  # in turn, so that a lease that ended with its first reader would show
            worker.start_loads(StepPlan(loads=[Span("d", ticket, [1, 2, 0], range(start, 19))]))
            reports.append(reported(worker))
        assert [reported(worker).sent for worker in prefill] == [{"p"}] * len(prefill)
        assert [worker.tally.take() for worker in prefill] == [{"ended": ["released"]}] * len(prefill)
        return reports


def reported(worker):
    while not any(ended := worker.ended()):
        time.sleep(0.002)
    return ended


@pytest.mark.parametrize(
    ("orders", "sizes", "spec"),
    [
        *(((order, ORDERS[number - 1]), (1, 1), None) for number, order in enumerate(ORDERS)),
        (("LBHNC", "LBNHC"), (1, 2), None),
        (("BLNHC", "LBHNC"), (4, 2), None),
        (("LBHNC", "LBHNC"), (2, 8), None),
        (("LBHNC", "LBNHC"), (2, 4), MLAAttentionSpec()),
    ],
)
def test_each_rank_gets_its_heads_of_the_tokens_that_it_lacks(orders, sizes, spec):
    model = torch.rand(2, 8, 4, 4, 8)
    owners, readers = (
        [wrapped(order, size, rank, spec=spec) for rank in range(size)]
        for order, size in zip(orders, sizes, strict=True)
    )

    def heads(rank, size):
        first = 0 if spec else rank * 4 // size
        return model[:, :, first : first + (1 if spec else max(1, 4 // size))]

    for rank, (_, tensor) in enumerate(owners):
        tensor.copy_(heads(rank, sizes[0]))
    reports = hand_over([pool for pool, _ in owners], [pool for pool, _ in readers], start=8)
    assert reports == [(set(), {"d"}, set())] * sizes[1]
    for rank, (_, tensor) in enumerate(readers):
        expected = torch.zeros_like(tensor)
        expected[:, [4, 5, 0]] = heads(rank, sizes[1])[:, [0, 1, 4]]  # the kernel's blocks are half of vLLM's
        assert torch.equal(tensor, expected)


@pytest.mark.parametrize(
    ("theirs", "fits"),
    [({}, True), ({"size": 2}, False), ({"order": "LBNHC"}, False), ({"tokens": 8}, False)],
)
def test_a_packed_page_fits_only_its_like_and_a_failed_load_counts_as_received(theirs, fits):
    spec = AttentionSpec(num_head_slots=2)
    owners = [wrapped(spec=spec, rank=rank, **theirs)[0] for rank in range(theirs.get("size", 1))]
    assert hand_over(owners, [wrapped(spec=spec)[0]]) == [(set(), {"d"}, set() if fits else {"d"})]


def test_layers_that_share_kv_move_once():
    tensor, layers = torch.zeros(2, 8, 4, 4, 8), group(*[AttentionSpec()] * 3)
    tensors = {"layer0": tensor[0], "layer1": tensor[1], "layer2": tensor[1]}
    assert cache.wrap(tensors, layers, kv_heads=4, tp_size=1, tp_rank=0, kernel="").layout.layers == 2


@pytest.mark.parametrize(
    ("parallel", "groups", "name"),
    [
        *(({size: 2}, [group(AttentionSpec())], f"{size}=2") for size in cache.UNSERVED_PARALLELISM),
        ({}, [], "no manager"),
        ({}, [group(AttentionSpec()), group(MambaSpec(), manager="MambaManager")], "MambaManager"),
        ({}, [group(AttentionSpec(), manager="SlidingWindowManager")], "sliding window"),
        ({}, [group(MambaSpec())], "MambaSpec of layer0"),
        ({}, [group(AttentionSpec(tokens_per_state=4))], "tokens_per_state=4"),
        ({}, [group(AttentionSpec(page_size_bytes=576))], "padded"),
        ({}, [group(AttentionSpec(), AttentionSpec(dtype=torch.uint8))], "dtype differs"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(parallel, groups, name):
    sizes = SimpleNamespace(**dict.fromkeys(cache.UNSERVED_PARALLELISM, 1) | parallel)
    with pytest.raises(pdmesh.ConfigError, match=name):
        cache.check_served(sizes, groups)


@pytest.mark.parametrize("version", ["0.34.2", "0.350.0", "1.35.0", "dev"])
def test_another_vllm_is_refused_by_name(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(pdmesh.ConfigError, match=f"needs vLLM 0.35, and this is vLLM {version}"):
        _ = adapter.PdmeshConnector


# The model's identity


def saved(folder, shards=("ab",), config=None, **changes):
    folder.mkdir(parents=True)
    weights = {"a": torch.arange(9000.0), "b": torch.ones(3), **changes}
    for shard in shards:
        save_file({name: weights[name] for name in shard}, folder / f"{shard}.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"rms_norm_eps": 1e-5, **(config or {})}))
    return str(folder)


def identity(model, name=None, **fields):
    plain = dict.fromkeys(["model_weights", "revision", "quantization", "hf_text_config", "hf_overrides"])
    return model_id(SimpleNamespace(model=model, **plain | {"dtype": torch.float32} | fields), name)


def test_the_same_files_are_the_same_model_wherever_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    expected = identity(saved(tmp_path / "whole"))
    sharded = saved(tmp_path / "sharded", "ba", {"_name_or_path": "elsewhere"})
    (tmp_path / "sharded/unused.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    saved(tmp_path / "models--maker--model/snapshots" / (commit := "c" * 40))
    assert identity(sharded) == identity("maker/model", revision=commit) == expected


def test_whatever_changes_the_kv_changes_the_identity(tmp_path):
    folder = saved(tmp_path / "model")
    identities = [
        identity(folder),
        identity(folder, dtype=torch.float16),
        identity(folder, quantization="fp8"),
        identity(folder, hf_overrides={"rms_norm_eps": 1}),
        identity(folder, hf_text_config=SimpleNamespace(rope_parameters={"rope_theta": 5})),
    ]
    for change in ({"a": -torch.arange(9000.0)}, {"b": torch.zeros(3)}, {"config": {"rms_norm_eps": 1}}):
        shutil.rmtree(folder)
        identities.append(identity(saved(tmp_path / "model", **change)))
    assert len(set(identities)) == len(identities)


def test_a_name_stands_in_for_files_that_are_not_here(tmp_path):
    folder = saved(tmp_path / "model")
    assert identity(folder, model_weights="s3://models/a") == "model=s3://models/a dtype=float32"
    assert identity(folder, "mine") == "model=mine dtype=float32"


# Options


def test_options_come_from_the_extra_config_and_then_the_environment():
    environment = {
        "PDMESH_SECRET": SECRET,
        "PDMESH_TRANSFER_STREAMS": "3",
        "PDMESH_TRANSFER_TRANSPORT": "shm",
        "PDMESH_NODE_HOST": "a daemon's setting",
        "VLLM_HOST_IP": "192.0.2.1",
    }
    options = Options.read({"transport": "tcp", "listen": "0.0.0.0:7000", "data_port": 7100}, environment)
    expected = {"listen": "0.0.0.0:7002", "advertise": "192.0.2.1", "data_port": 7102, "secret": (SECRET,)}
    assert options.keywords(worker=2).items() >= (expected | {"transport": "tcp", "streams": 3}).items()
    assert SECRET not in repr(options)


def test_a_secret_file(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\r\nthe one before\r\n", "utf-8-sig")
    assert Options.read({"secret_file": str(tmp_path / "secret")}, {}).secrets == (SECRET, "the one before")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"secret": SECRET}, "vLLM logs its arguments"),
        ({"lease_second": 3}, "did you mean 'lease_seconds'"),
        ({"transport": "udp"}, "^kv_connector_extra_config: transport cannot be 'udp'"),
        ({"model_id": 5}, "^kv_connector_extra_config: model_id cannot be 5"),
        ({"listen": 5}, "^kv_connector_extra_config: listen cannot be 5"),
        ({"listen": "127.0.0.1:port"}, "^kv_connector_extra_config: listen: "),
        ({"advertise": "127.0.0.1:port"}, "^kv_connector_extra_config: advertise: "),
        ({"data_port": 65536}, "^kv_connector_extra_config: data_port cannot be 65536"),
        ({"secret_file": [SECRET]}, "^kv_connector_extra_config: secret_file cannot be that"),
        ({"listen": "0.0.0.0"}, "PDMESH_SECRET"),
        ({"advertise": "prefill.example"}, "PDMESH_SECRET"),
        ({"listen": "127.0.0.1:65535"}, "no port for worker 1"),
    ],
)
def test_a_bad_option_names_its_cause(extra, cause):
    with pytest.raises(pdmesh.ConfigError, match=cause) as raised:
        Options.read(extra, {}).keywords(worker=1)
    assert SECRET not in str(raised.value)


# Tickets


def signed(contents):
    body = base64.urlsafe_b64encode(
        contents if isinstance(contents, bytes) else msgspec.json.encode(contents)
    )
    return f"{body.decode()}.{KEYS.sign(PURPOSE, body)}"


def test_a_ticket_outlives_a_rotation_but_no_change():
    sealed = TICKET.seal(KEYS)
    assert SealedTicket.unseal(sealed, Keys(["a newer secret", SECRET])) == TICKET
    other = msgspec.structs.replace(TICKET, addresses=("127.0.0.1:10",))
    for forged in (other.seal(Keys(None)), other.seal(KEYS).split(".")[0] + sealed[sealed.index(".") :]):
        with pytest.raises(pdmesh.Unauthorized):
            SealedTicket.unseal(forged, KEYS)


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "prefill.example", "localhost.example", "0.0.0.0", "[2001:db8::1]"]
)
def test_without_a_secret_a_ticket_names_only_loopback(host):
    ticket = msgspec.structs.replace(TICKET, addresses=("[::1]:9", f"{host}:9"))
    assert SealedTicket.unseal(ticket.seal(KEYS), KEYS) == ticket
    with pytest.raises(pdmesh.Unauthorized, match="another host"):
        SealedTicket.unseal(ticket.seal(Keys(None)), Keys(None))


@pytest.mark.parametrize("change", [{"prompt": "ef"}, {"tokens": 10}])
def test_a_relabelled_ticket_names_another_offer(change):
    assert msgspec.structs.replace(TICKET, **change).manifests[0].key != TICKET.manifests[0].key


@pytest.mark.parametrize(
    "ticket",
    [
        *(None, 7, [], {}, "", ".", "\ud800", "a" * 100_000, signed(b"\xff"), signed(b"[" * 40_000)),
        *(
            signed(msgspec.structs.asdict(TICKET) | change)
            for change in ({"version": 2}, {"addresses": []}, {"addresses": ["no port"]}, {"tokens": -1})
        ),
    ],
    ids=lambda ticket: ascii(ticket)[:12],
)
def test_a_bad_ticket_means_a_local_compute(ticket):
    ledger, asking = Ledger(KEYS, 4), request(ticket=ticket)
    ledger.arrived(asking)
    assert (ledger.may_load(asking), ledger.loadable(asking, 0)) == (False, 0)
    ledger.allocated(asking, [], 0)
    ledger.finished(asking)
    assert ledger.take_plan() == StepPlan()
    assert len(ledger.tally.take()["refused"]) == 1


def test_the_prompt_hash_covers_all_that_decides_the_kv():
    def image(name, offset):
        return [SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset, length=2))]

    changes = [
        {},
        {"prompt_token_ids": [1] * 10},
        *({"cache_salt": salt} for salt in ("a", "\ud800")),
        *({"lora_request": SimpleNamespace(lora_name=n, lora_path=p)} for n, p in ("ab", "ac", "db")),
        *({"mm_features": image(*item)} for item in (("cat", 1), ("dog", 1), ("cat", 2))),
        *({"prompt_embeds": torch.full((10, 2), value, dtype=torch.bfloat16)} for value in (0, 1)),
        {"prompt_embeds": torch.zeros(10, 2, dtype=torch.bfloat16), "prompt_is_token_ids": [True] * 10},
    ]
    assert len({prompt_hash(request(**change)) for change in changes}) == len(changes)


# The scheduler's bookkeeping


@pytest.fixture
def ledger():
    made = Ledger(KEYS, 4)
    made.addresses = ("127.0.0.1:9",)
    return made


@pytest.fixture
def ticket(ledger):
    _, sealed = ledger.offer(request("prefill"), [5, 6, 7])
    ledger.take_plan()
    return sealed


def test_a_request_loads_what_it_lacks_and_only_once(ledger, ticket):
    ledger.arrived(asking := request(ticket=ticket))
    assert [ledger.loadable(asking, cached) for cached in (0, 8, 4)] == [9, 1, 5]
    ledger.allocated(asking, [1, 2, 3], 5)
    assert ledger.take_plan() == StepPlan(
        loads=[Span("a", SealedTicket.unseal(ticket, KEYS), [1, 2, 3], range(4, 9))]
    )
    ledger.received(["a"])
    assert ledger.loadable(asking, 0) == 0  # as after a failed load or a preemption
    ledger.allocated(asking, [], 0)
    ledger.finished(asking)
    assert ledger.take_plan() == StepPlan()


def test_a_load_that_vllm_shortens_starts_after_the_cached_tokens(ledger, ticket):
    ledger.arrived(asking := request(ticket=ticket))
    assert ledger.loadable(asking, 4) == 5
    ledger.allocated(asking, [1, 2], 4)
    assert [move.tokens for move in ledger.take_plan().loads] == [range(4, 8)]


def test_samples_wait_for_the_one_that_loads_and_an_abort_cancels_it(ledger, ticket):
    first, second = request("0_a", ticket=ticket), request("1_a", ticket=ticket)
    ledger.arrived(first)
    ledger.arrived(second)
    ledger.allocated(first, [1, 2, 3], 9)
    ledger.finished(first)
    assert (ledger.take_plan().cancels, ledger.loadable(second, 0)) == (["0_a"], None)
    ledger.received(["0_a"])
    assert ledger.loadable(second, 0) == 0


def test_a_ticket_is_released_once_no_request_can_use_it(ledger, ticket):
    owner, other = request("first prompt", ticket=ticket), request("second prompt", 11, ticket)
    ledger.arrived(owner)
    ledger.arrived(other)
    assert ledger.loadable(other, 0) == 0
    ledger.allocated(other, [], 0)
    assert ledger.take_plan() == StepPlan()
    ledger.finished(owner)
    ledger.finished(other)
    assert ledger.take_plan() == StepPlan(releases=[SealedTicket.unseal(ticket, KEYS)])


def test_prefill_holds_one_copy_for_all_the_samples_of_a_request(ledger):
    offers = [ledger.offer(request(name), [1, 2, 3]) for name in ("0_a", "1_a", "0_b")]
    assert [held for held, _ in offers] == [True, False, True]
    assert offers[0][1] == offers[1][1] != offers[2][1]
    ledger.sent(["0_a", "another connector's"])
    assert ledger.offer(request("2_a"), [1, 2, 3])[0]
    assert ledger.tally.take() == {"leases": [1, 2, 1, 2]}
