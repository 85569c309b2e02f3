"""What experts are fitted on and to, and what `inspect` and `eval` say of them."""

import pytest
import torch
from support import TOKENS, mean_kl, read_json, save, tiny_model

import ptq_cli
from ptq_cli.base.progress import Progress
from ptq_cli.calibration.dataflow import trace_dataflow
from ptq_cli.calibration.experts import Mixture, Routed
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.checkpoint.stacks import unstacked
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.models.code import ModelCode
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.streamed import StreamedModel, weights_of
from ptq_cli.replay.replay import Replay


@pytest.fixture
def experts(tiny):
    source = open_checkpoint(tiny("mixtral", initializer_range=0.1))
    stream = StreamedModel(source, ModelCode(), weights_of(source))
    stream.prepare("cpu", torch.float32)
    with stream.holding(stream.blocks[0]):
        yield stream.blocks[0].mlp.experts


def routing(count, seed):
    return torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)).softmax(dim=1).topk(2)


def mixture_of(experts, count):
    originals = torch.randn(count, 128, generator=torch.Generator().manual_seed(0))
    inputs, (weights, chosen), (their_weights, theirs) = originals + 0.1, routing(count, 1), routing(count, 2)
    outputs = experts(originals, theirs, their_weights)
    routed = Routed(Batch({}, None, 1), inputs, chosen, weights, None, originals, outputs)
    return Mixture(experts, [routed], SINGLE_PROCESS), routed


def test_what_is_wanted_of_the_experts_adds_up_to_the_original_under_another_routing(experts):
    mixture, routed = mixture_of(experts, 800)
    total = torch.zeros_like(routed.inputs)
    for number in range(4):
        [share], (tokens, ranks) = mixture.shares(number), torch.where(routed.chosen == number)
        assert share.borrowed == 0 and torch.equal(share.inputs, routed.inputs[tokens])
        assert torch.equal(share.factors[:, 0], routed.weights[tokens, ranks])
        total[tokens] += share.factors * share.wanted
    torch.testing.assert_close(total, routed.original_outputs, rtol=1e-4, atol=1e-4)


def test_an_expert_with_few_tokens_borrows_others_that_count_for_less(experts):
    mixture, routed = mixture_of(experts, 200)
    [share], is_own = mixture.shares(0), (routed.chosen == 0).any(dim=1)
    assert len(share.inputs) == 200 and share.borrowed == (~is_own).sum()
    assert share.factors[~is_own].max() < share.factors[is_own].mean()


def test_the_correction_reaches_the_experts(tmp_path, tiny, quantized):
    source = tiny("mixtral", initializer_range=0.08)
    tokens = torch.randint(96, (64, 32), generator=torch.Generator().manual_seed(0))
    data = {"data": str(save(tmp_path / "tokens.safetensors", {"input_ids": tokens}))}
    # Attention is rounded alike in both, and badly, which the experts can make up for.
    keys = {"scheme": "w8a16", "rules": [{"match": "*_proj", "scheme": "w3a16", "method": "mse"}], "calibration": data}
    plain, corrected = (quantized(source, method=method, **keys) for method in ("gptq", "realign"))
    record = read_json(corrected / "ptq_manifest.json")["tensors"][
        "model.layers.1.block_sparse_moe.experts.0.w2.weight"
    ]
    assert record["rounding"]["correction_damping"] and record["rounding"]["end_loss"] == "kl"
    original = tiny_model("mixtral", initializer_range=0.08)
    assert mean_kl(original, ptq_cli.load(corrected)) < 0.9 * mean_kl(original, ptq_cli.load(plain))


@pytest.mark.parametrize(
    ("family", "settings", "gain"),
    [("granitemoe", {"residual_multiplier": 0.22}, 0.22), ("deepseek_v3", {}, 1), ("gpt_oss", {}, 1)],
)
@torch.no_grad()
def test_the_residual_stream_is_found_past_a_multiplier_or_a_shared_expert(tiny, family, settings, gain):
    source = unstacked(whole := open_checkpoint(tiny(family, **settings)), whole.tensors)
    stream = StreamedModel(source, ModelCode(), weights_of(source))
    stream.prepare("cpu", torch.float32)
    replay = Replay([stream], [Batch({"input_ids": TOKENS}, None, len(TOKENS))], 1 << 30)
    for block in replay.blocks(Progress(), ""):
        mixtures = {"experts": found[0]} if (found := next(iter(mixtures_in(block).values()), None)) else {}
        [flow] = (trace_dataflow(call, {"o": block.self_attn.o_proj}, mixtures) for call in replay.calls(block, [0]))
    assert flow.residuals == {
        "o": ((("input_layernorm", False),), pytest.approx(gain, rel=1e-3)),
        "experts": ((("post_attention_layernorm", False),), pytest.approx(gain, rel=1e-3)),
    }


def test_eval_counts_the_tokens_whose_experts_changed(ptq, tmp_path, tiny, quantized):
    folder, data = quantized(tiny("mixtral"), scheme="w3a16"), save(tmp_path / "t.safetensors", {"input_ids": TOKENS})
    models = tiny_model("mixtral"), ptq_cli.load(folder)
    found = (torch.stack(each(TOKENS, output_router_logits=True).router_logits) for each in models)
    before, after = (each.topk(2).indices.sort().values for each in found)
    expected = (before != after).any(dim=-1).float()
    figures = ptq_cli.evaluate(folder, tiny("mixtral"), data)
    assert 0 < figures["routing_changed"] == pytest.approx(expected.mean())
    assert list(figures["routing_changed_by_layer"].values()) == pytest.approx(expected.mean(dim=1).tolist())
    assert "Routing changed" in ptq("eval", folder, "--against", tiny("mixtral"), "--data", data).out
    assert "routing_changed" not in ptq_cli.evaluate(quantized(tiny()), tiny(), data)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_inspect_folds_a_layers_experts_into_a_row_that_opens(ptq, tiny, quantized, calibration, family):
    folder = quantized(tiny(family), method="mse", calibration=calibration)
    tokens = read_json(folder / "ptq_manifest.json")["expert_tokens"]["model.layers.0.block_sparse_moe.experts"]
    folded, opened = (ptq("inspect", folder, *flags).out for flags in ([], ["--experts"]))
    assert folded.count("4 experts") == 2 and f" {min(tokens)}-{max(tokens)} " in folded and "experts.3" not in folded
    assert opened.count("experts.3.") == 6 and f" {tokens[3]} " in opened
    assert ptq("inspect", folder, "--sort", "sqnr", "--top", 20).out.count("4 experts") == 2
