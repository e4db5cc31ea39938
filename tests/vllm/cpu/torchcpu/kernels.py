"""The C++ kernels of vLLM's CPU backend that the tests' models need, in plain PyTorch."""

import itertools

import torch
import torch.nn.functional as F

OPS = {}


def op(fn):
    OPS[fn.__name__] = fn
    return fn


def spans(idx, qsl):
    q = qsl.tolist()
    return [(b, r, q[b], q[b + 1]) for b, r in enumerate(idx.tolist())]


@op
def init_cpu_memory_env(nodes):
    pass


@op
def get_scheduler_metadata(*args):
    return None


@op
def cpu_attn_reshape_and_cache(key, value, kc, vc, slots, *rest):
    keep = (slots >= 0).nonzero().flatten()
    blk, off = slots[keep] // kc.shape[2], slots[keep] % kc.shape[2]
    kc[blk, :, off] = key[keep]
    vc[blk, :, off] = value[keep]


@op
def cpu_attention_with_kv_cache(
    q, kc, vc, out, qsl, lens, scale, causal, alibi, window, table, softcap, *rest
):
    assert (causal, alibi, softcap) == (True, None, 0), "causal attention only, with or without a window"
    _, heads, bs, dim = kc.shape
    qs = qsl.tolist()
    for i, n in enumerate(lens.tolist()):
        a, b = qs[i], qs[i + 1]
        if a == b:
            continue
        ids = table[i, : -(-n // bs)].long()
        k, v = (c[ids].transpose(0, 1).reshape(1, heads, -1, dim)[:, :, :n] for c in (kc, vc))
        computed = n - (b - a)
        # What lies before the window is in the null block, or is stale, and a mask does not hide a NaN.
        first = max(0, computed - window + 1) if window > 0 else 0
        k, v = k[:, :, first:], v[:, :, first:]
        mask = torch.ones(b - a, n - first, dtype=torch.bool).tril(computed - first)
        if window > 0:
            mask = mask.triu(computed - first - window + 1)
        o = F.scaled_dot_product_attention(
            q[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        out[a:b] = o[0].transpose(0, 1)


@op
def mla_decode_kvcache(out, query, cache, scale, table, lens):
    for i, n in enumerate(lens.tolist()):
        latents = cache[table[i, : -(-n // cache.shape[1])].long()].flatten(0, 1)[:n]
        out[i] = (query[i] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


@op
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, qsl, pad):
    assert (x.ndim, qsl) == (2, None), "one token for each request"
    slots = slots.flatten().long()
    inputs = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = inputs[..., 1:]
    out = (inputs * weight).sum(-1) + (0 if bias is None else bias)
    return F.silu(out) if activation else out


def ssm_step(state, x, dt, A, B, C, D):
    """Advance Mamba-2's state, [head, channel, n], by one token, and return that token's output."""
    B, C = (each.repeat_interleave(len(state) // len(each), 0)[:, None] for each in (B, C))
    state.mul_((dt[..., None] * A).exp()).add_((dt * x)[..., None] * B)
    return (state * C).sum(-1) + D * x


@op
def mamba_chunk_scan_fwd_cpu(out, states, x, dt, A, B, C, D, z, qsl):
    assert z is None, "Mamba-2 gates after the scan"
    for i, (a, b) in enumerate(itertools.pairwise(qsl.tolist())):
        for t in range(a, b):
            out[t] = ssm_step(states[i], x[t], dt[t, :, None], A[:, None, None], B[t], C[t], D[:, None])


@op
def selective_state_update_cpu(states, x, dt, A, B, C, D, z, dt_bias, softplus, src, dst, null, out, *rest):
    assert z is None, "Mamba-2 gates after the scan"
    dt = F.softplus(dt + dt_bias) if softplus else dt + dt_bias
    dst = src if dst is None else dst
    for i, (before, after) in enumerate(zip(src.flatten().tolist(), dst.flatten().tolist(), strict=True)):
        if before != null:
            state = states[before].clone()
            out[i] = ssm_step(state, x[i], dt[i], A, B[i], C[i], D)
            states[after] = state


@op
def gather_block_table_cpu(table, out, idx, num_blocks, rows):
    for b, r in enumerate(idx.tolist()):
        n = int(num_blocks[r])
        out[b, :n] = table[r, :n]


@op
def compute_slot_mapping_cpu(table, slots, idx, qsl, pos, bs, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(idx, qsl) if enabled else ():
        slots[a:b] = table[r, pos[a:b] // bs].long() * bs + pos[a:b] % bs


@op
def prepare_prefill_inputs_cpu(ids, nxt, idx, qsl, tokens, prefill_len, computed):
    for _, r, a, b in spans(idx, qsl):
        c, n = int(computed[r]), int(prefill_len[r])
        if c < n:
            ids[a:b] = tokens[r, c : c + b - a]
            nxt[0, r] = tokens[r, c + b - a] if c + b - a < n else 0


@op
def prepare_pos_seq_lens_cpu(idx, qsl, computed, pos, lens):
    lens.zero_()
    for i, r, a, b in spans(idx, qsl):
        c = int(computed[r])
        lens[i] = c + b - a
        pos[a:b] = torch.arange(c, c + b - a)


@op
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, qsl, lens, prefill_len, draft, cu, num_logits, new):
    assert (num_logits, new) == (len(idx), 1), "no speculative decoding"
    for i, r, _, b in spans(idx, qsl):
        if lens[i] > prefill_len[r]:
            ids[b - 1] = int(last[r])
    return qsl[1 : len(idx) + 1].long() - 1


@op
def post_update_cpu(idx, computed, last, counts, sampled, num_sampled, num_rejected, qsl, tokens, total):
    for i, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for t in sampled[i, : int(num_sampled[i])].tolist():
            last[r] = t
            tokens[r, int(total[r])] = t
            total[r] += 1
            if counts is not None:
                counts[r, t] += 1
        computed[r] += (0 if qsl is None else int(qsl[i + 1] - qsl[i])) - int(num_rejected[i])


@op
def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, apply_temperature, drafting, fp64):
    out = logits.argmax(-1)
    for i, r in enumerate(idx.tolist()):
        if t := float(temperature[r]):
            g = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[i]))) % 2**63)
            noise = torch.empty(logits.shape[1]).exponential_(generator=g).log()
            out[i] = (logits[i].float() / (t if apply_temperature else 1) - noise).argmax()
    return out


@op
def apply_logit_bias_cpu(
    logits, idx, pos, n_allowed, allowed, n_bias, bias_ids, bias, min_lens, n_stop, restore, stop, check
):
    for i, r in enumerate(idx.tolist()):
        assert n_allowed[r] + n_bias[r] == 0, "only min_tokens is implemented"
        if pos[i] + 1 < min_lens[r]:
            logits[i, stop[r, : int(n_stop[r])].long()] = -torch.inf
