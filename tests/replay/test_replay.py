"""Block-by-block replay gives the whole model's outputs, with one block in memory."""

import families
import pytest
import torch
from support import logits, model_inputs, randn, relative_error, save, tiny_model
from torch import nn

import ptq_cli
from ptq_cli import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.data.samples import Batch, Dataset, Sample
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.replay.backward import BackwardReplay
from ptq_cli.replay.replay import Replay


def stream_of(source, factory=None):
    checkpoint = open_checkpoint(source)
    stream = StreamedModel(checkpoint, ModelCode(factory), weights_of(checkpoint))
    stream.prepare("cpu", torch.float32)
    return stream


def replayed(streams, inputs, budget=1 << 30, on_block=None):
    samples = [Sample(dict(zip(inputs, row, strict=True))) for row in zip(*inputs.values(), strict=True)]
    batches = Dataset("test", samples, None).batches(1)
    replay = Replay(streams, batches, budget)
    for block in replay.blocks(Progress(), "") if on_block else ():
        on_block(replay, block)
    outputs = {id(batch): list(found) for batch, found in replay.outputs(Progress(), "")}
    return [outputs[id(batch)] for batch in batches]


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert", "t5", "vit", "resnet"])
def test_two_streams_give_the_whole_models_logits(monkeypatch, tiny, family, budget):
    monkeypatch.setattr("ptq_cli.models.spill._WORTH_SPILLING", 1)
    model, streams, visited = tiny_model(family), [stream_of(tiny(family)) for _ in range(2)], []

    def check_residents(replay, block):
        loaded = [each for each in streams[0].blocks if not next(each.parameters()).is_meta]
        assert loaded == [block]
        hidden = [call.args[0] for call in replay.calls(block, replay.sample(block, 100))]
        assert [tensor.untyped_storage().resizable() for tensor in hidden] == [bool(budget)] * 2
        visited.append(block)

    outputs = replayed(streams, model_inputs(model), budget, check_residents)
    assert visited == streams[0].blocks
    assert len(visited) >= 2
    for index in range(2):
        found = torch.cat([pair[index].logits for pair in outputs])
        torch.testing.assert_close(found, logits(model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "vit"])
def test_the_backward_pass_gives_autograds_gradients_with_one_block_in_memory(tiny, family):
    model, stream, found = tiny_model(family), stream_of(tiny(family)), []
    path = next(name for name, module in model.named_modules() if name.endswith((".q_proj", ".q", "c_fc", "query")))
    logits_of = model(**(inputs := model_inputs(model))).logits
    [expected] = torch.autograd.grad(logits_of.square().sum(), model.get_submodule(path).weight)

    def observe(layer_inputs, gradients):
        assert sum(not next(block.parameters()).is_meta for block in stream.blocks) <= 1
        found.append(gradients.flatten(0, 1).T @ layer_inputs.flatten(0, 1))

    replay, observers = BackwardReplay(stream, [Batch(inputs, None, 2)], 1 << 30), {stream.module(path): observe}
    blocks = replay.backpropagate(Progress(), "", lambda out: (out.logits, 2 * out.logits.detach()), observers, {})
    assert (list(blocks), replay.failure) == (stream.blocks[::-1], None)
    assert relative_error(sum(found), expected.T if family == "gpt2" else expected) < 1e-4


def test_a_table_that_no_checkpoint_holds_is_computed_as_transformers_does(tmp_path):
    (model := families.build("marian")).save_pretrained(tmp_path)
    inputs = families.inputs(model)
    found = torch.cat([each.logits for (each,) in replayed([stream_of(tmp_path)], inputs)])
    assert not any("embed_positions" in name for name in open_checkpoint(tmp_path).tensors)
    torch.testing.assert_close(found, model(**inputs).logits.detach())


class Wandering(nn.Module):
    """Picks its blocks by the data, returns to one, and calls a part of one directly."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        for index in (0, 1, 0) if x.sum() > 0 else (1, 0):
            x = x + self.blocks[index](x)
        return self.blocks[2][0](x)


def test_control_flow_is_the_models_own_and_a_failure_leaves_no_hook(tmp_path):
    model, inputs = Wandering(), randn(6, 8)
    stream = stream_of(save(tmp_path / "m.safetensors", model.state_dict()), Wandering)
    for row, (found,) in zip(inputs, replayed([stream], {"x": inputs}), strict=True):
        torch.testing.assert_close(found, model(row[None]))
    with pytest.raises(InputError, match="forward pass failed: RuntimeError"):
        replayed([stream], {"x": randn(2, 9)})
    assert not any(module._forward_pre_hooks for module in stream.model.modules())
    assert all(parameter.is_meta for parameter in stream.model.parameters())


class FailingLate(Wandering):
    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)).view(7)


def test_an_error_in_torchs_own_code_is_reported_after_a_pass_was_resumed_from_elsewhere(tmp_path, ptq):
    source = save(tmp_path / "m.safetensors", FailingLate().state_dict())
    recipe = ptq_cli.Recipe(calibration={"data": str(save(tmp_path / "x.safetensors", {"x": randn(8, 8)}))})
    with pytest.raises(InputError, match="forward pass failed: RuntimeError: shape"):
        ptq_cli.quantize(source, "out", recipe, model_factory=FailingLate)


@pytest.mark.parametrize("has_fast_bf16", [False, True])
def test_bf16_is_used_only_for_a_bf16_model_on_a_processor_that_is_fast_at_it(monkeypatch, tiny, has_fast_bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_fast_bf16)
    found = [compute_dtype(open_checkpoint(tiny(dtype=dtype)), "cpu") for dtype in (torch.bfloat16, torch.float16)]
    assert found == [torch.bfloat16 if has_fast_bf16 else torch.float32, torch.float32]


def test_calibrating_in_bf16_finds_nearly_the_same_ranges(monkeypatch, tiny, quantized, calibration):
    peaks = []
    for is_fast in (False, True):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda is_fast=is_fast: is_fast)
        folder = quantized(tiny(dtype=torch.bfloat16), scheme="w8a8-static", calibration=calibration)
        peaks.append(ptq_cli.inspect(folder)["tensors"]["model.layers.1.mlp.down_proj.weight"]["inputs"]["maximum"])
    assert peaks[0] != peaks[1] == pytest.approx(peaks[0], rel=0.03)
