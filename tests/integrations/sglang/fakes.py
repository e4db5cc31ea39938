"""SGLang's objects as the back end reads them, around real connectors and a real bootstrap service."""

import contextlib
import time
from types import SimpleNamespace

import numpy as np
import torch

from pdmesh.address import Address
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.rank import RankConnector
from pdmesh.integrations.sglang.bootstrap import (
    BootstrapClient,
    BootstrapService,
    RankEntry,
    RankPlace,
    ServerShape,
)
from pdmesh.integrations.sglang.decode import DecodeRank, DecodeTransfer
from pdmesh.integrations.sglang.options import BackendOptions
from pdmesh.integrations.sglang.pools import RankBuffers
from pdmesh.integrations.sglang.prefill import PrefillRank, PrefillTransfer
from pdmesh.integrations.sglang.room import MetadataRows

SECRET = "a secret for the tests"
LAYERS, PAGES, PAGE, DIM = 6, 16, 4, 8


def request(room=7, tokens=range(12), **changes):
    fields = {
        "bootstrap_room": room,
        "origin_input_ids": list(tokens),
        "origin_input_ids_unpadded": list(tokens),
        **dict.fromkeys(
            ["extra_key", "lora_id", "_user_cache_salt", "input_embeds", "disagg_prefill_dp_rank"]
        ),
    }
    return SimpleNamespace(**fields | changes)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def reach(state, *transfers):
    until(lambda: all(transfer.poll() == state for transfer in transfers))


def pages(*numbers):
    return np.array(numbers, np.int32)


def _described(tensors):
    return [t.data_ptr() for t in tensors], [t.nbytes for t in tensors], [t[0].nbytes for t in tensors]


class Cache:
    """One rank's K and V, as [half, layer, page, token, head, dim], and its metadata columns."""

    def __init__(self, place, heads, device):
        shape = place.shape
        ours = max(1, heads // shape.tp)
        self.kv = torch.rand(2, LAYERS // shape.pp, PAGES, PAGE, ours, DIM).to(device)
        self.columns = [torch.randint(1, 2**30, (4, width)) for width in (1, 3)]
        addresses, lengths, sizes = _described(list(self.kv.flatten(0, 1)))
        args = SimpleNamespace(
            kv_data_ptrs=addresses,
            kv_data_lens=lengths,
            kv_item_lens=sizes,
            num_draft_entries=0,
            state_types=[],
            page_size=PAGE,
        )
        pool = SimpleNamespace(
            store_dtype=torch.float32, kv_cache_layout="nhd", head_num=ours, head_dim=DIM, v_head_dim=DIM
        )
        storage = SimpleNamespace(owner="kv", view=lambda _: pool, retained_window_lengths=dict)
        buffers = RankBuffers(args, storage, None, heads, str(device), tp_size=shape.tp, tp_rank=place.tp)
        self.pools = buffers.pools([buffers.kinds] * shape.pp, place.pp)
        self.rows = MetadataRows(*_described(self.columns))

    def row(self, number):
        return [column[number].tolist() for column in self.columns]


class Engine(contextlib.ExitStack):
    """The ranks of one server, by number."""

    def __init__(
        self, mode, *, heads=2, device="cpu", model="a", patience=60, variables=None, caches=None, **shape
    ):
        super().__init__()
        variables = {"PDMESH_SECRET": SECRET, "PDMESH_TRANSFER_TRANSPORT": "tcp", **(variables or {})}
        options = BackendOptions.read(variables, host="127.0.0.1", timeout=60)
        shape = ServerShape(**shape)
        self.ranks, self.caches = [], []
        if mode == "prefill":
            port = int(variables.get("PORT", 0))
            self.service = BootstrapService(Address("127.0.0.1", port), options.adapter.secrets)
            self.callback(self.service.close)
        for dp, pp, tp in np.ndindex(shape.dp, shape.pp, shape.tp):
            place = RankPlace(shape, dp, pp, tp)
            cache = caches[place.number] if caches else Cache(place, heads, device)
            bootstrap = BootstrapClient(options.adapter.secrets)
            self.callback(bootstrap.close)
            keywords = options.adapter.keywords(place.number)
            connector = RankConnector(cache.pools.pools, Observations(), model_id=model, **keywords)
            self.callback(connector.close)
            parts = (connector, cache.pools, cache.rows, bootstrap)
            self.caches.append(cache)
            if mode == "decode":
                self.ranks.append(DecodeRank(*parts, options))
                continue
            first_stage = self.ranks[-pp * shape.tp].connector if pp else connector
            seconds = (options.adapter.transfer.lease_seconds, 60, patience)
            self.ranks.append(PrefillRank(*parts, self.service.address, place, first_stage.address, *seconds))
            bootstrap.register(self.service.address, RankEntry(place, connector.address))

    def senders(self, request, dp=0):
        senders = [PrefillTransfer(rank) for rank in self.ranks if rank.place.dp == dp]
        for sender in senders:
            sender.start(request)
        return senders

    def receivers(self, request, address):
        receivers = [DecodeTransfer(rank) for rank in self.ranks]
        for receiver in receivers:
            receiver.start(request, str(address))
        return receivers
