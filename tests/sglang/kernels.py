"""Plain torch in place of the compiled kernels that MLA, windows, state caches and drafters need.

They read and write SGLang's own pools, by its own indices. A server calls `install` before SGLang starts.
"""

import pkgutil
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def install():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    # SGLang's own reads a window's pool by the full pool's indices, and cannot verify a draft.
    TorchNativeAttnBackend.forward_extend = TorchNativeAttnBackend.forward_decode = attend
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)

    sys.modules["sgl_kernel.mamba"] = SimpleNamespace(
        causal_conv1d_fn_cpu=convolve,
        causal_conv1d_update_cpu=convolve_one,
        chunk_gated_delta_rule_cpu=delta_rule,
    )
    torch.ops.sgl_kernel.fused_gdn_gating_cpu = gates
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule_for_one

    for name, kernel in {
        "kernels.ops.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": (
            lambda norm, x, gate: F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * F.silu(gate)
        ),
        "srt.models.qwen2_moe.fused_gate_sigmoid_mul_add": (
            lambda x, gate, shared, out: out.add_((x @ gate).sigmoid()[:, None] * shared)
        ),
        "srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend": (
            lambda factory: TorchNativeAttnBackend(factory.draft_model_runner)
        ),
        "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": lambda pool: None,
        "srt.mem_cache.allocation.assign_req_to_token_pool_cpu": write_slots,
        "kernels.ops.speculative.cache_locs.assign_extend_cache_locs_cpu": read_slots,
        "kernels.ops.speculative.cache_locs.assign_draft_cache_locs_contiguous_cpu": read_draft_slots,
        "kernels.ops.speculative.spec_tree.sgl_build_tree_kernel_efficient_cpu": build_chain,
        "kernels.ops.speculative.spec_tree.sgl_verify_tree_greedy_cpu": verify_chain,
        "kernels.ops.speculative.eagle.fill_bonus_tokens_cpu": last_accepted,
    }.items():
        owner, attribute = f"sglang.{name}".rsplit(".", 1)
        setattr(pkgutil.resolve_name(owner), attribute, kernel)


def attend(backend, q, k, v, layer, batch, save_kv_cache=True):
    from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, KVWriteLoc, window_write_locs

    if save_kv_cache:
        window_slots = window_write_locs(backend.runner_ids, backend.swa_out_cache_loc)
        where = KVWriteLoc(batch.out_cache_loc, window_locs=window_slots)
        backend.kv_layers.layer(layer.layer_id).store(layer, where, k, v)
    cache, window = backend.kv_layers.read(layer.layer_id), layer.sliding_window_size
    q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
    out = q.new_zeros(len(q), layer.tp_q_head_num, layer.v_head_dim)
    if batch.forward_mode.is_extend_without_speculative():
        counts = batch.extend_seq_lens
    else:
        counts = torch.full([batch.batch_size], len(q) // batch.batch_size)
    for row, (start, stop) in zip(batch.req_pool_indices, pairwise([0, *counts.cumsum(0)]), strict=True):
        queries = batch.positions[start:stop, None]
        keys = torch.arange(max(0, queries.min() - window) if window > 0 else 0, queries.max() + 1)
        slots, visible = backend.req_to_token_pool.req_to_token[row, keys].long(), keys <= queries
        if window > 0:
            slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)
            visible &= keys >= queries - window
        by_head = (each.transpose(0, 1) for each in (q[start:stop], cache.key()[slots], cache.value()[slots]))
        out[start:stop] = F.scaled_dot_product_attention(
            *by_head, visible, scale=layer.scaling, enable_gqa=True
        ).transpose(0, 1)
    return out.flatten(1)


def convolve(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """`x` is [channel, token]. A slot keeps each channel's last inputs."""
    out = torch.zeros_like(x)
    for slot, resumed, span in zip(cache_indices, has_initial_state, pairwise(query_start_loc), strict=True):
        inputs = torch.cat([conv_states[slot] * resumed, x[:, slice(*span)]], 1)
        out[:, slice(*span)] = F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(x)))
        conv_states[slot] = inputs[:, -conv_states.shape[-1] :]
    return out


def convolve_one(x, conv_states, weight, bias, activation, conv_state_indices):
    spans = {"has_initial_state": [True] * len(x), "query_start_loc": range(len(x) + 1)}
    return convolve(x.T, weight, bias, conv_states=conv_states, cache_indices=conv_state_indices, **spans).T


def gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Inputs are [1, token, head, ...]. A slot keeps a matrix for each head, from keys to values."""
    q, k = (F.normalize(each[0], dim=-1).repeat_interleave(v.shape[2] // k.shape[2], 1) for each in (q, k))
    out = torch.zeros_like(v)
    for slot, span in zip(initial_state_indices, pairwise(cu_seqlens), strict=True):
        state = initial_state[slot]
        for token in range(*span):
            state *= g[0, token, :, None, None].exp()
            error = v[0, token, :, :, None] - state @ k[token, :, :, None]
            state += beta[0, token, :, None, None] * error * k[token, :, None]
            out[0, token] = (state @ q[token, :, :, None])[..., 0] * q.shape[-1] ** -0.5
    return out, None, None


def delta_rule_for_one(A_log, dt_bias, q, k, v, a, b, initial_state_source, **batch):
    return delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, **batch)[0]


def write_slots(rows, table, starts, stops, slots, width):
    for row, start, stop in zip(rows, starts, stops, strict=True):
        table[row, start:stop], slots = slots[: stop - start], slots[stop - start :]


def read_slots(rows, table, starts, stops, slots, width):
    found = torch.cat([table[row, start:stop] for row, start, stop in zip(rows, starts, stops, strict=True)])
    slots[: len(found)] = found


def read_draft_slots(rows, table, lengths, slots, width, branches, steps):
    read_slots(rows, table, lengths, lengths + branches * steps, slots, width)


def build_chain(parents, best, lengths, mask, positions, index, *_):
    """A draft with one branch. `attend` needs only its positions."""
    index[:] = torch.arange(index.numel()).view_as(index)
    positions[:] = (lengths[:, None] + torch.arange(index.shape[1])).flatten()


def verify_chain(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    print(f"drafted {candidates.tolist()}", flush=True)  # no answer depends on a draft, so tests read it here
    predicts[: target_predict.numel()] = target_predict.flatten()
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    accepted = torch.arange(candidates.shape[1]) <= accept_token_num[:, None]
    accept_index[:] = torch.where(accepted, retrive_index, -1)


def last_accepted(tokens, counts, last, stride):
    last[:] = tokens.view(-1, stride)[torch.arange(len(counts)), counts - 1]
