"""Mamba-2's checkpoints, which vLLM 0.35 schedules on a CPU but can write only on a GPU.

A checkpoint is the state at a prompt's last block boundary, saved in mid-step for the prefix cache. It takes
a block of its own in the request's table, so a connector must be tested with it.
"""

import itertools

import torch
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu.mamba_ssm import _mamba_chunk_scan_combined_fwd_cpu as cpu_scan


def scan(x, dt, A, B, C, chunk_size, out, *, return_intermediate_states, **options):
    """vLLM's scan for a CPU, but able to return the state after every chunk."""
    if not return_intermediate_states:
        return cpu_scan(x, dt, A, B, C, chunk_size, out, **options)
    initial, starts, states = options["initial_states"], options["cu_seqlens"].tolist(), []
    for a, b in itertools.pairwise(options["cu_chunk_seqlens"].tolist()):
        if a in starts:
            state = None if initial is None else initial[starts.index(a)][None]
        chunk = {**options, "initial_states": state, "cu_seqlens": torch.tensor([0, b - a])}
        state = cpu_scan(x[a:b], dt[a:b], A, B[a:b], C[a:b], chunk_size, out[a:b], **chunk)
        states.append(state)
    return torch.cat(states)


def export(
    self,
    checkpoint,
    *,
    raw_qkv,
    conv_state,
    cu_seqlens,
    recurrent_checkpoint,
    recurrent_state,
    recurrent_rows,
):
    width = self.state_len or conv_state.shape[-1]
    for i, (offset, block) in enumerate(
        zip(checkpoint.offsets, checkpoint.state_indices.tolist(), strict=True)
    ):
        if offset and block:
            end = int(cu_seqlens[i]) + offset
            conv_state[block, :, :width] = raw_qkv[end - width : end].T
            recurrent_state[block] = recurrent_checkpoint[recurrent_rows[i]]


def install():
    ssd_combined._mamba_chunk_scan_combined_fwd = scan
    MambaPrefillCheckpointExporter.export = export
