"""SGLang's own pools, as a rank of a server has them, and what a prompt leaves in them. It imports SGLang."""

import zlib
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from pdmesh.integrations.sglang.pools import RankBuffers
from pdmesh.integrations.sglang.room import MetadataRows

PAGES, HEADS, WINDOW_PAGES = 12, 2, 2
LAYERS = range(4)
COMMON = {"device": "cpu", "enable_memory_saver": False}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16}


class Rank:
    """One rank's pools, of `kind`, which names the method that builds them.

    `buffers` has each one's bytes as [page or slot, ...], by the indices that address it, its name and its
    layer. With it comes the rank's share of its last axis, among so many shares.
    """

    def __init__(self, kind, page, place):
        self.page, self.place, self.buffers, self.draft = page, place, {}, None
        self.sized = {"size": PAGES * page, "page_size": page, **COMMON}
        pool = getattr(self, kind)(np.array_split(LAYERS, place.shape.pp)[place.pp].tolist())
        windows = ["swa"] if isinstance(pool, SWAKVPool) else []
        allocator = SimpleNamespace(get_kvcache=lambda: pool, state=None, window_pool_names=lambda: windows)
        storage = StaticKVStorage(None, allocator, draft_token_to_kv_pool=self.draft)
        storage.bind_window_retention(WINDOW_PAGES * page if windows else None, None)
        self.args = args = KVArgs()
        drafts = self.draft.get_contiguous_buf_infos() if self.draft else ([], [], [])
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = (
            ours + its for ours, its in zip(utils.get_kv_transfer_buf_infos(storage), drafts, strict=True)
        )
        args.page_size, args.num_draft_entries = page, len(drafts[0])
        utils.setup_state_kv_args(args, storage, self.draft)
        self.described = RankBuffers(
            args, storage, self.draft, HEADS, tp_size=place.shape.tp, tp_rank=place.tp
        )
        self._row = torch.zeros(1, 8, dtype=torch.uint8)
        self.rows = MetadataRows([self._row.data_ptr()], [8], [8])

    def written(self, key, count):
        """This rank's share of what a prompt leaves in `count` pages of a buffer. No byte of it is 0."""
        tensor, share, shares = self.buffers[key]
        draw = np.random.default_rng(zlib.crc32(repr(key).encode()))
        whole = draw.integers(1, 256, (count, *tensor.shape[1:-1], shares * tensor.shape[-1]), np.uint8)
        return torch.from_numpy(whole).chunk(shares, -1)[share]

    def sparse(self, layers, **options):
        """DeepSeek V3.2's: a latent, and an index that layer 1 borrows. The last stage has a drafter."""
        self.draft = self._sparse([len(LAYERS)]) if LAYERS[-1] in layers else None
        return self._sparse(layers, **options)

    def sparse_with_tail(self, layers):
        return self._sparse(layers, index_kpool=2, index_kpool_compress=True, max_running_requests=2)

    def scaled(self, layers):
        pool = memory_pool.MHATokenToKVPoolMXFP8(
            dtype=torch.float8_e4m3fn, layer_num=len(layers), **self._heads(HEADS), **self.sized
        )
        self._add_attention("pages", pool, layers, HEADS)
        return pool

    def window(self, layers, heads=4, dtype=torch.float8_e4m3fn, **options):
        """Only the last layer has full attention. The others have more heads than it."""
        full = [layer for layer in layers if layer == LAYERS[-1]]
        sliding = [layer for layer in layers if layer not in full]
        own = {"page_size": self.page, **COMMON, **self._heads(heads)}
        pool = SWAKVPool(
            size_swa=PAGES * self.page,
            dtype=dtype,
            swa_attention_layer_ids=sliding,
            full_attention_layer_ids=full,
            swa_kv_pool_kwargs=own,
            **self._heads(HEADS) | self.sized | options,
        )
        self._add_attention("pages", pool.full_kv_pool, full, HEADS)
        self._add_attention("window", pool.swa_kv_pool, sliding, heads)
        return pool

    def scaled_window(self, layers):
        return self.window(layers, token_to_kv_pool_class=memory_pool.MHATokenToKVPoolMXFP8)

    def kda(self, layers):
        """Kimi Linear's. Its convolution's slot is [step, channel], with q, k and v side by side."""
        tp = self.place.shape.tp
        shape = mamba_utils.KimiLinearStateShape.create(tp_world_size=tp, num_heads=4, head_dim=8)
        pool, state, ours = self._hybrid(layers, mamba_utils.KimiLinearCacheParams, shape)
        for layer, convolution in zip(ours, state.conv[0], strict=True):
            self._add("slot", "convolution", layer, convolution.unflatten(-1, (3, -1)), self.place.tp, tp)
        return pool

    def mamba2(self, layers):
        tp = self.place.shape.tp
        sizes = {"intermediate_size": 32, "num_heads": 4, "head_dim": 8, "state_size": 8, "conv_kernel": 4}
        shape = mamba_utils.Mamba2StateShape.create(tp_world_size=tp, n_groups=1, **sizes)
        pool, state, ours = self._hybrid(layers, mamba_utils.Mamba2CacheParams, shape)
        for layer, convolution in zip(ours, state.conv[0], strict=True):
            self._add("slot", "convolution", layer, convolution.flatten(1), self.place.tp, tp)
        return pool

    def _hybrid(self, layers, parameters, shape):
        """Only the last layer has attention, which is MLA."""
        full = [layer for layer in layers if layer == LAYERS[-1]]
        ours = [layer for layer in layers if layer not in full]
        states = memory_pool.MambaPool(
            size=PAGES,
            spec_state_size=0,
            cache_params=parameters(shape=shape, layers=ours),
            mamba_layer_ids=ours,
            **COMMON,
        )
        pool = memory_pool.HybridLinearKVPool(
            dtype=torch.bfloat16,
            full_attention_layer_ids=full,
            mamba_pool=states,
            use_mla=True,
            head_num=1,
            head_dim=64,
            **LATENT | self.sized,
        )
        for layer, latent in zip(full, pool.full_kv_pool.kv_buffer, strict=True):
            self._add("pages", "latent", layer, latent.unflatten(0, (-1, self.page)))
        for layer, matrices in zip(ours, states.mamba_cache.temporal, strict=True):
            self._add("slot", "matrices", layer, matrices.flatten(1), self.place.tp, self.place.shape.tp)
        return pool, states.mamba_cache, ours

    def _sparse(self, layers, **options):
        pool = memory_pool.DSATokenToKVPool(
            dtype=torch.bfloat16,
            layer_num=len(layers),
            index_head_dim=128,
            kv_cache_dim=sum(LATENT.values()),
            skip_topk_layers=[layer == 1 for layer in layers],
            **LATENT | self.sized | options,
        )
        for layer, latent, index in zip(layers, pool.kv_buffer, pool.index_k_with_scale_buffer, strict=True):
            self._add("pages", "latent", layer, latent.unflatten(0, (-1, self.page)))
            if layer != 1:
                self._add("pages", "index", layer, index)
        return pool

    def _heads(self, total):
        return {"head_num": max(1, total // self.place.shape.tp), "head_dim": 64, "v_head_dim": 32}

    def _add_attention(self, indices, pool, layers, heads):
        shares = min(heads, self.place.shape.tp)
        share = self.place.tp * shares // self.place.shape.tp
        for name in ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"):
            for layer, tensor in zip(layers, getattr(pool, name) or [], strict=False):
                by_page = (
                    tensor.flatten(1) if tensor.ndim > 3 else tensor.flatten(1).unflatten(0, (-1, self.page))
                )
                self._add(indices, name, layer, by_page, share, shares)

    def _add(self, indices, name, layer, tensor, share=0, shares=1):
        self.buffers[indices, name, layer] = (tensor.view(torch.uint8), share, shares)


def ranks(kind, page, places):
    """A server's ranks, each with the `pools` that the back end makes of its buffers."""
    made = [Rank(kind, page, place) for place in places]
    for rank in made:
        stages = [each.described.kinds for each in made if each.place.tp == rank.place.tp]
        rank.pools = rank.described.pools(stages, rank.place.pp)
    return made
