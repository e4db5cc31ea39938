"""The torch runner's inputs, and what makes its decode steps fit for CUDA graphs."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from pdmesh.engine.sampler import sample
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Request
from pdmesh.engine.torch.inputs import bucket
from pdmesh.engine.torch.request_table import Upload
from pdmesh.engine.torch.runner import TorchRunner
from tests.engine.harness import BLOCK, greedily, prompt_of, settings
from tests.models import FAMILIES, tiny_model

LENGTHS = [3, 15, 70, 130, 260]  # five sequences in twelve tiles, padded to six in sixteen


class Batch:
    """Sequences whose prompts are computed, in a pool that began as NaN."""

    def __init__(self, name, lengths, **options):
        config = settings(name, **options)
        self.runner = TorchRunner(config, lambda line: None)
        self.layers = [self.runner.pool.layer(layer).fill_(float("nan")) for layer in range(2)]
        self.scheduler = Scheduler(config.scheduler, config.cache.blocks, BLOCK)
        for length in lengths:
            request = Request(prompt_of(length, length), greedily(50), max_tokens=50)
            self.scheduler.add(request)
            self.scheduler.run(request)
        self.advance(self.scheduler.schedule())

    def advance(self, step):
        logits = self.runner.forward(step, lambda layers: None)
        self.scheduler.finish(step, sample(logits, step.sequences))


def test_buckets_are_few_and_waste_under_half():
    assert sorted({bucket(count) for count in range(1, 33)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(count <= bucket(count) < 1.5 * count for count in range(1, 5000))


def test_a_padded_step_equals_the_unpadded_one_and_pads_into_the_reserved_block(llama):
    batch = Batch(llama, LENGTHS)
    step, runner = batch.scheduler.schedule(), batch.runner
    plain = runner.compute(runner.builder.build(step, pad=False))
    written = [layer.clone() for layer in batch.layers]
    inputs = runner.builder.build(step)
    padded = runner.compute(inputs)
    assert (len(plain), len(padded), len(inputs.tile_owners)) == (5, 6, 16)
    torch.testing.assert_close(padded[:5], plain)
    for layer, before in zip(batch.layers, written, strict=True):
        torch.testing.assert_close(layer[:-1], before[:-1], equal_nan=True)
        assert before[-1].isnan().all()
        assert layer[-1, :, :, 0].isfinite().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_step_runs_on_fake_tensors(family, tmp_path):
    """Fake tensors have no values, so anything that would wait for the device to get one raises."""
    name = tiny_model(tmp_path, family)
    for lengths in (LENGTHS, [70]) if family == "llama" else (LENGTHS,):
        batch = Batch(name, lengths)
        inputs = batch.runner.builder.build(batch.scheduler.schedule())
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fake = inputs._make([*map(mode.from_tensor, inputs[:-1]), []])
            logits = batch.runner.compute(fake)
            assert logits.shape == (bucket(len(lengths)), batch.runner.vocab_size)
            with pytest.raises(RuntimeError, match="local_scalar_dense"):
                logits.sum().item()


@pytest.mark.parametrize("group_tiles", [12, 7])
def test_a_step_recorded_on_padding_replays_on_later_inputs(llama, group_tiles):
    """As a CUDA graph does: the same operations on the same addresses, with no Python in between."""
    batch = Batch(llama, [3, 15, 70, 130, 200, 9])
    runner = batch.runner
    runner.gather_buffer = runner.gather_buffer[:group_tiles]
    before = [layer[:-1].clone() for layer in batch.layers]
    first = runner.builder.padding(6, 12)
    replay = make_fx(lambda: runner.compute(first))()
    torch.testing.assert_close([layer[:-1] for layer in batch.layers], before, equal_nan=True, atol=0, rtol=0)
    for number in range(BLOCK):  # batches in the same buckets, whose sequences gain blocks
        step = batch.scheduler.schedule()
        inputs = runner.builder.build(step)
        assert [each.data_ptr() for each in inputs[:-1]] == [each.data_ptr() for each in first[:-1]]
        torch.testing.assert_close(replay(), runner.compute(inputs))
        batch.advance(step)
        if not number:
            batch.scheduler.abort(step.sequences[1].request)


def test_only_new_blocks_are_uploaded_and_in_one_copy(llama, monkeypatch):
    batch, sent, send = Batch(llama, [BLOCK - 1, 2 * BLOCK - 1, 5]), [], Upload.send
    table = batch.runner.builder.table
    monkeypatch.setattr(Upload, "send", lambda self, count: sent.append(count) or send(self, count))
    for expected in ([], [2 * 2], []):  # two sequences gain a block: an entry and a number for each
        step = batch.scheduler.schedule()
        sent.clear()
        table.update(step.sequences)
        assert sent == expected
        assert table.mirror.tolist() == table.host.tolist()
        assert all(
            table.host[each.row, : len(each.blocks)].tolist() == each.blocks for each in step.sequences
        )
        batch.advance(step)
