"""`ptq eval` against the same figures worked out directly, on what transformers loads."""

import pytest
import torch
from support import (
    load_in_transformers,
    model_inputs,
    randn,
    relative_error,
    save,
    save_inputs,
    tiny_model,
    words,
)
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div

import ptq_cli


@pytest.mark.parametrize("scheme", ["w3a16", "w8a8-static"])
@torch.no_grad()
def test_a_language_model(ptq, tmp_path, tiny, quantized, calibration, scheme):
    source = tiny(initializer_range=0.1)
    folder = quantized(source, scheme=scheme, method="mse", calibration=calibration)
    (tmp_path / "text.txt").write_text(words(330, seed=99))
    found = ptq(
        "eval", folder, "--against", source, "--data", "text.txt", "--samples", 5, "--seq-len", 32, "--json"
    ).json

    tokens = torch.tensor([int(word[1:]) + 4 for word in words(330, seed=99).split()])[:320].view(10, 32)[::2]
    p, q = (load_in_transformers(path)(tokens).logits[:, :-1].log_softmax(-1) for path in (source, folder))
    kl = kl_div(q, p, reduction="none", log_target=True).sum(-1)
    expected = {
        "kl": kl.mean(),
        "kl_standard_error": kl.mean(1).std() / 5**0.5,
        "kl_p99": kl.quantile(0.99),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean(),
        "perplexity": cross_entropy(q.mT, tokens[:, 1:]).exp(),
        "original_perplexity": cross_entropy(p.mT, tokens[:, 1:]).exp(),
    }
    tolerance = 1e-3 if scheme == "w3a16" else 0.1  # an activation on the edge between two codes may round either way
    assert {key: found[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, tolerance)
    assert found["notes"] == []


def test_an_encoder_decoder(tmp_path, tiny, quantized):
    model, folder = tiny_model("t5"), quantized(tiny("t5"))
    inputs = model_inputs(model) | {"labels": model_inputs(model)["input_ids"] + 1}
    inputs["labels"][0, 9:] = -100
    found = ptq_cli.evaluate(folder, tiny("t5"), save(tmp_path / "d.safetensors", inputs))
    assert found["original_perplexity"] == pytest.approx(model(**inputs).loss.exp().item(), 1e-3)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_classifier(tmp_path, tiny, quantized, labelled):
    settings = {"num_labels": 7, "initializer_range": 0.2}
    folder, images = quantized(tiny("vit", **settings), scheme="w3a16"), randn(30, 3, 16, 16)
    before, after = (model(images).logits.argmax(1) for model in (tiny_model("vit", **settings), ptq_cli.load(folder)))
    labels = torch.cat([before[:20], (before[20:] + 1) % 7])
    data = save(tmp_path / "d.safetensors", {"pixel_values": images} | ({"labels": labels} if labelled else {}))
    found = ptq_cli.evaluate(folder, tiny("vit", **settings), data)
    assert 1 > found["top1_agreement"] == pytest.approx((before == after).float().mean().item(), 1e-5)
    expected = {"accuracy": (after == labels).float().mean().item(), "original_accuracy": 2 / 3} if labelled else {}
    assert {key: value for key, value in found.items() if "accuracy" in key} == pytest.approx(expected, 1e-5)


def test_a_label_that_is_no_class_is_left_out_of_the_accuracy_and_reported(tmp_path, tiny, quantized):
    (tmp_path / "d.csv").write_text("text,label\nw1,0\nw1,1.0\nw1,n/a\n")
    found = ptq_cli.evaluate(quantized(tiny("bert")), tiny("bert"), tmp_path / "d.csv", samples=3)
    assert (found["predictions"], found["original_accuracy"]) == (3, 0.5)
    assert "leaves out 1 samples whose label, such as 'n/a'" in found["notes"][0]


def test_any_other_module(tmp_path):
    def build():
        return nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.ConvTranspose1d(8, 6, 3), nn.Conv1d(6, 6, 3, groups=3))

    model, inputs = build(), randn(9, 4, 20)
    source, data = save(tmp_path / "m.safetensors", model.state_dict()), save(tmp_path / "d.safetensors", {"x": inputs})
    recipe = ptq_cli.Recipe(scheme="w8a8-static", calibration={"data": str(data)})
    ptq_cli.quantize(source, tmp_path / "q", recipe, model_factory=build)
    found = ptq_cli.evaluate(tmp_path / "q", source, data, model_factory=build)
    before, after = model(inputs).detach(), ptq_cli.load(tmp_path / "q", build())(inputs).detach()
    assert 10 ** (-found["sqnr_db"] / 20) == pytest.approx(relative_error(after, before), 0.02)
    assert found["cosine"] == pytest.approx(cosine_similarity(after.ravel(), before.ravel(), 0).item(), 1e-5)
    assert "calibration data" in found["notes"][0]


def test_per_layer_finds_where_error_enters(ptq, tmp_path, tiny, quantized):
    folder = quantized(tiny(), rules=[{"match": "model.layers.1.mlp.up_proj", "scheme": "w2a16"}])
    command = ("eval", folder, "--against", tiny(), "--data", save_inputs(tmp_path / "d.safetensors", tiny_model()))
    found = ptq(*command, "--per-layer", "--json").json
    assert [name for name, layer in found["layers"].items() if layer["sqnr_db"] < 30] == [
        "model.layers.1.mlp.up_proj.weight"
    ]
    assert found["blocks"]["model.layers.0"]["sqnr_db"] > 35 > 25 > found["blocks"]["model.layers.1"]["sqnr_db"]
    assert found["kl"] == ptq(*command, "--json").json["kl"]
    assert ptq(*command, "--per-layer").out.splitlines()[2].startswith("model.layers.1.mlp.up_proj ")


def test_the_wrong_source_is_refused_and_other_weights_are_pointed_out(ptq, tiny, quantized, calibration):
    folder = quantized(tiny())
    assert ptq("eval", folder, "--against", tiny("gpt2"), "--data", calibration["data"]).code == 2
    other = ptq("eval", folder, "--against", tiny(initializer_range=0.1), "--data", calibration["data"])
    assert "not the ones that were quantized" in other.err
