"""Double-quantized scales: their size on disk, and their error beside the plain definition."""

import pytest
import torch
from safetensors.torch import load_file
from support import randn, weights_of

import ptq_cli

WEIGHT = randn(192, 256) * (1 + 0.5 * randn(192, 256, seed=1).abs()) * (0.4 * randn(192, 1, seed=2)).exp()
KEYS = {"method": "adaptive", "scheme": "w4a16", "group_size": 64}


def plain_adaptive(weight, bits=4):
    """ExLlamaV2's: codes rounded to nearest, and one shrink factor in [0.75, 1] for each group."""
    top, restored = (1 << bits) - 1, []
    for group in weight.split(64, dim=1):
        wanted = group.abs().amax(1, keepdim=True) / (top / 2)
        scales = wanted.max() * ((16 * (wanted / wanted.max()).sqrt()).round().clamp(1, 16) / 16) ** 2
        tries = [(group / (p * scales)).round().clamp(-8, 7) * p * scales for p in torch.linspace(0.75, 1, 49)]
        restored.append(min(tries, key=lambda values, group=group: (values - group).abs().pow(3.5).sum()))
    return torch.cat(restored, dim=1)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("norm", [2, 3.5])
def test_it_beats_the_plain_definition(round_trip, signed, norm):
    ours = round_trip(WEIGHT, **KEYS, scales={"signed": signed})
    assert (ours - WEIGHT).norm(norm) < (0.97 if signed else 1) * (plain_adaptive(WEIGHT) - WEIGHT).norm(norm)


def test_the_files_hold_at_most_4_1_bits_per_weight(quantized):
    folder = quantized({"a.weight": WEIGHT.bfloat16()}, **KEYS)
    stored = load_file(folder / "model.safetensors")
    bits = 8 * sum(tensor.nbytes for name, tensor in stored.items() if name != "a.weight_shape") / WEIGHT.numel()
    assert ptq_cli.inspect(folder)["summary"]["bits_per_weight"] == pytest.approx(bits, rel=1e-5)
    assert bits <= 4.1


@pytest.mark.parametrize("scale_bits", [2, 4, 7])
def test_the_packed_codes_mean_what_the_docs_say(quantized, scale_bits):
    folder = quantized({"a.weight": WEIGHT}, **KEYS, scales={"scale_bits": scale_bits})
    stored, scales = load_file(folder / "model.safetensors"), ptq_cli.inspect(folder, tensor="a")["scales"]
    for group, maximum in enumerate(stored["a.weight_scale_max"].tolist()):
        stream = int.from_bytes(stored["a.weight_scale_packed"][:, group].numpy().tobytes(), "little")
        for channel in range(len(WEIGHT)):
            sign, code = divmod((stream >> channel * (scale_bits + 1)) % (2 << scale_bits), 1 << scale_bits)
            assert scales[channel][group] == pytest.approx((-1) ** sign * maximum * ((code + 1) / 2**scale_bits) ** 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("asymmetric", [False, True])
def test_expanded_scales_give_the_same_weights(quantized, dtype, asymmetric):
    weight = WEIGHT.clone()
    weight[0], weight[:, :64], weight[:, 64:128] = 0, 0, 1e-6 * weight[:, 64:128]
    coded, expanded = (
        quantized({"a.weight": weight.to(dtype)}, **KEYS, asymmetric=asymmetric, target=target)
        for target in ("auto", "transformers")
    )
    assert [ptq_cli.inspect(folder)["layout"] for folder in (coded, expanded)] == ["ptq", "compressed-tensors"]
    assert torch.equal(weights_of(coded)["a.weight"], weights_of(expanded)["a.weight"])
    assert not weights_of(coded)["a.weight"][weight == 0].any()
