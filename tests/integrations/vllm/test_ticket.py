"""Sealed tickets, and the hash of a prompt."""

import base64
from types import SimpleNamespace

import msgspec
import pytest
import torch

import pdmesh
from pdmesh.control.keys import Keys
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.decode import DecodeScheduler
from pdmesh.integrations.vllm.plan import DecodePlan
from pdmesh.integrations.vllm.ticket import SealedTicket, prompt_hash
from tests.integrations.vllm.fakes import (
    FULL,
    KEYS,
    SECRET,
    TICKET,
    request,
)


def signed(contents):
    body = base64.urlsafe_b64encode(
        contents if isinstance(contents, bytes) else msgspec.json.encode(contents)
    )
    return f"{body.decode()}.{KEYS.sign('vllm ticket', body)}"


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
    seen = Observations()
    scheduler, decode_request = DecodeScheduler(KEYS, [FULL], seen), request(ticket=ticket)
    scheduler.on_new_request(decode_request)
    assert (scheduler.may_load(decode_request), scheduler.loadable_tokens(decode_request, 0)) == (False, 0)
    scheduler.on_allocated(decode_request, [], 0)
    scheduler.on_finished(decode_request)
    assert scheduler.take_plan() == DecodePlan()
    assert len(seen.take()["refused"]) == 1


@pytest.mark.parametrize(("offset", "fits"), [(5, False), (6, True)])
def test_a_prefixs_ticket_is_not_for_a_prompt_with_media_in_that_prefix(offset, fits):
    ticket = msgspec.structs.replace(TICKET, prompt=prompt_hash(request(length=7), 6), tokens=6)
    image = SimpleNamespace(identifier="cat", mm_position=SimpleNamespace(offset=offset, length=2))
    assert ticket.is_for(request(mm_features=[image])) == fits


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
