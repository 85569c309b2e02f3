"""ONNX exports, as ONNX Runtime optimizes and runs them."""

import importlib.util
import platform
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import TOKENS, edit_json, randn, read_json, relative_error, save, save_tokenizer, tiny_model

import ptq_cli
from ptq_cli import InputError

ONE_BLOCK = {"num_hidden_layers": 1, "initializer_range": 0.1}
FACTORY = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 16, 3, padding=1), nn.Conv1d(16, 32, 3, stride=2, groups=2)
        self.mix, self.last = nn.Linear(32, 48), nn.Linear(48, 8)

    def forward(self, signal):
        return self.last(self.mix(self.second(self.first(signal).relu()).mT).tanh())

class Branching(Net):
    def forward(self, signal):
        return super().forward(signal if signal.sum() > 0 else -signal)
"""


class Session:
    def __init__(self, folder, name="model"):
        self.path, options = folder / "onnx" / f"{name}.onnx", onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(folder.parent / "optimized.onnx"), 3
        self._session = onnxruntime.InferenceSession(self.path, options)
        self.operators = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)

    def __call__(self, **inputs):
        return torch.from_numpy(self._session.run(None, {name: each.numpy() for name, each in inputs.items()})[0])


@pytest.fixture
def exported(ptq):
    def folder(release, *flags):
        done = ptq("export", release, "--to", "onnx", "-o", output := release.with_suffix(".onnx"), *flags)
        assert (done.code, "stay in float" in done.err) == (0, False), done.err
        return output

    return folder


@pytest.fixture
def own_model(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    torch.manual_seed(0)
    exec(FACTORY, defined := {})
    data = save(tmp_path / "signals.safetensors", {"signal": randn(40, 4, 21)})
    return defined["Net"], save(tmp_path / "net" / "net.safetensors", defined["Net"]().state_dict()), data


def text_inputs(rows, length):
    tokens = torch.randint(4, 96, (rows, length), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}


@torch.no_grad()
def test_weight_only_layers_hold_the_releases_codes_at_any_batch_and_length(tiny, quantized, exported):
    rules = [
        {"match": "*.query", "scheme": "w2a16", "asymmetric": True},
        {"match": "*.key", "scheme": "w3a16"},
        {"match": "*.value", "scheme": "w8a16", "granularity": "channel"},
        {"match": "*.intermediate.dense", "scheme": "w6a16", "asymmetric": True},
    ]
    release = quantized(tiny("bert", **ONE_BLOCK), scheme="w4a16", group_size=32, rules=rules)
    session, model = Session(exported(release, "--embeddings", "float")), ptq_cli.load(release)
    assert session.operators["MatMulNBits"] == 7
    for inputs in (text_inputs(1, 1), text_inputs(5, 40)):
        assert relative_error(session(**inputs), model(**inputs).logits) < 1e-4
    name = "bert.encoder.layer.0.output.dense.weight"
    [codes] = (each for each in onnx.load(session.path).graph.initializer if each.name == f"{name}.codes")
    assert len(codes.raw_data) == 64 * 128 // 2 and codes.raw_data in (release / "model.safetensors").read_bytes()
    assert b"site-packages" not in session.path.read_bytes()
    assert "quantization_config" not in read_json(session.path.parents[1] / "config.json")


@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "onnx"), ("w8a8", "auto"), ("w8a8-static", "onnx")])
@torch.no_grad()
def test_quantized_activations_run_on_integer_products(tiny, quantized, exported, calibration, scheme, target):
    release = quantized(tiny("bert", **ONE_BLOCK), scheme=scheme, target=target, calibration=calibration)
    session, inputs = Session(exported(release, "--embeddings", "float")), text_inputs(4, 30)
    fused = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", *["MatMulInteger"] * (target == "auto"))
    assert sum(session.operators[name] for name in fused) >= 6
    expected = ptq_cli.load(release)(**inputs).logits
    rounding = relative_error(expected, tiny_model("bert", **ONE_BLOCK)(**inputs).logits)
    assert relative_error(session(**inputs), expected) < rounding / 2


@torch.no_grad()
def test_convolutions_fuse_with_their_norms(tmp_path, quantized, exported):
    model = tiny_model("resnet")
    for index, norm in enumerate(each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        for seed, each in enumerate((norm.weight, norm.bias, norm.running_mean)):
            each += randn(len(each), seed=3 * index + seed) / 2
        norm.weight[0] = 0
    model.save_pretrained(source := tmp_path / "resnet")
    data = {"data": str(save(tmp_path / "images.safetensors", {"pixel_values": randn(32, 3, 32, 32)}))}
    release = quantized(source, scheme="w8a8-static", target="onnx", method="mse", calibration=data)
    session, pixels = Session(exported(release)), randn(5, 3, 40, 32, seed=1)
    assert session.operators["QLinearConv"] == sum(isinstance(each, torch.nn.Conv2d) for each in model.modules())
    assert "BatchNormalization" not in session.operators
    assert relative_error(session(pixel_values=pixels), model(pixels).logits) < 0.05


@pytest.mark.parametrize("embeddings", ["int8", "int4"])
@torch.no_grad()
def test_a_tied_head_shares_the_embeddings_codes(tmp_path, quantized, exported, embeddings):
    model = tiny_model("gpt2", n_layer=1, vocab_size=4096)
    model.save_pretrained(source := tmp_path / "gpt2")
    session = Session(exported(quantized(source, scheme="w8a16"), "--embeddings", embeddings))
    assert ("GatherBlockQuantized" in session.operators) == (embeddings == "int4")
    assert session.path.stat().st_size < 4096 * 64 * (1.5 if embeddings == "int8" else 0.95)
    found = session(
        input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS), position_ids=torch.arange(24).repeat(2, 1)
    )
    assert 0 < relative_error(found, model(TOKENS).logits) < (0.02 if embeddings == "int8" else 0.2)


@torch.no_grad()
def test_an_encoder_and_its_decoder_are_two_graphs(tiny, quantized, exported):
    release = quantized(tiny("t5", num_layers=1), scheme="w4a16", target="onnx")
    folder, inputs = exported(release, "--embeddings", "float"), text_inputs(2, 9)
    mask = inputs["attention_mask"]
    states = Session(folder, "encoder_model")(input_ids=inputs["input_ids"], attention_mask=mask)
    for length in (1, 24):
        targets = TOKENS[:, :length]
        found = Session(folder, "decoder_model")(
            input_ids=targets, encoder_hidden_states=states, encoder_attention_mask=mask
        )
        assert relative_error(found, ptq_cli.load(release)(inputs["input_ids"], mask, targets).logits) < 1e-4


@pytest.mark.parametrize(("scheme", "operator"), [("w4a16", "MatMulNBits"), ("w8a8", "ConvInteger")])
@torch.no_grad()
def test_a_model_from_a_factory_exports(ptq, tmp_path, exported, own_model, scheme, operator):
    (make, source, data), factory = own_model, ("--model-factory", "net.py:Net")
    assert ptq("quantize", source, "-o", "q", "--scheme", scheme, "--target", "onnx", *factory).code == 0
    assert "--data" in ptq("export", "q", "--to", "onnx", "-o", "out", *factory).err
    session, signal = Session(exported(tmp_path / "q", *factory, "--data", data)), randn(7, 4, 21, seed=3)
    assert session.operators[operator] == 2
    assert relative_error(session(signal=signal), ptq_cli.load("q", make())(signal)) < 2e-3


def test_a_model_that_does_not_trace_is_refused_while_planning_and_leaves_nothing(ptq, tmp_path, own_model):
    (_, source, data), factory = own_model, ("--model-factory", "net.py:Branching")
    planned = ptq("quantize", source, "--target", "onnx", "--calib", data, "--dry-run", *factory)
    assert ptq("quantize", source, "-o", "q", *factory).code == 0
    before = set(tmp_path.iterdir())
    for refused in (planned, ptq("export", "q", "--to", "onnx", "-o", "out", "--data", data, *factory)):
        assert refused.code == 2 and "Branching does not trace" in refused.err and "data-dependent" in refused.err
    assert set(tmp_path.iterdir()) == before


def test_a_graph_with_other_outputs_than_the_release_is_not_written(ptq, monkeypatch, tmp_path, own_model):
    (_, source, data), factory = own_model, ("--model-factory", "net.py:Net")
    assert ptq("quantize", source, "-o", "q", *factory).code == 0
    monkeypatch.setattr("ptq_cli.targets.integers.matrix.Integers.packed", lambda self: np.roll(self.codes, 1, axis=1))
    failed = ptq("export", "q", "--to", "onnx", "-o", "out", "--data", data, *factory)
    assert failed.code == 1 and "is not the release's" in failed.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("bert", {"scheme": "fp8-dynamic"}, "it has no fp8-dynamic"),
        ("bert", {"scheme": "w4a16", "group_size": 8}, "its groups have 16"),
        ("bert", {"scheme": "w8a8", "asymmetric": True}, "symmetric weights"),
        ("mixtral", {}, "mixtures of experts"),
    ],
)
def test_what_onnx_cannot_hold_is_refused_while_planning_and_by_export(
    ptq, tiny, planned, quantized, family, keys, cause
):
    with pytest.raises(InputError, match=cause):
        planned(tiny(family), target="onnx", **keys)
    refused = ptq("export", quantized(tiny(family), **keys), "--to", "onnx", "-o", "out")
    assert refused.code == 2 and cause in " ".join(refused.err.split())


def test_missing_packages_are_named_with_the_install_line(ptq, monkeypatch, tiny, quantized):
    release, find = quantized(tiny("bert")), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
    )
    refused = ptq("export", release, "--to", "onnx", "-o", "out")
    assert refused.code == 2 and "onnxruntime" in refused.err and ".[onnx]" in refused.err


_RUN = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save("found.npy", session.run(None, {"signal": numpy.load("signal.npy")})[0])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this Python on an older x86 CPU")
@torch.no_grad()
def test_the_default_graph_is_right_on_a_cpu_without_vnni(ptq, tmp_path, exported, own_model, require_tools):
    require_tools("qemu-x86_64")
    (make, source, data), factory = own_model, ("--model-factory", "net.py:Net")
    assert ptq("quantize", source, "-o", "q", "--scheme", "w8a8", "--target", "onnx", *factory).code == 0
    graph = exported(tmp_path / "q", *factory, "--data", data) / "onnx" / "model.onnx"
    np.save("signal.npy", signal := randn(7, 4, 21, seed=3))
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", _RUN, graph], check=True)
    assert relative_error(torch.tensor(np.load("found.npy")), ptq_cli.load("q", make())(signal)) < 2e-3


@torch.no_grad()
def test_an_embedding_model_gives_hidden_states_whatever_class_its_config_names(tmp_path, quantized, exported):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tiny_model("qwen3", tie_word_embeddings=True, **ONE_BLOCK).save_pretrained(base := tmp_path / "base")
    save_tokenizer(base)
    parts = [modules.Transformer(str(base)), modules.Pooling(128, "lasttoken")]
    SentenceTransformer(modules=parts, device="cpu").save(str(source := tmp_path / "embedder"))
    edit_json(source / "config.json", architectures=["Qwen3ForCausalLM"])
    release = quantized(source, scheme="w8a16", target="onnx")
    session = Session(exported(release, "--embeddings", "float"))
    assert [each.name for each in onnx.load(session.path).graph.output] == ["last_hidden_state"]
    found = session(input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS))
    assert relative_error(found, ptq_cli.load(release).model(TOKENS).last_hidden_state) < 1e-4


@torch.no_grad()
def test_a_window_longer_than_the_traced_text_still_applies(tiny, quantized, exported):
    release = quantized(tiny("mistral", sliding_window=30, **ONE_BLOCK), scheme="w8a16")
    session, tokens = Session(exported(release, "--embeddings", "float")), TOKENS.reshape(1, -1)
    found = session(input_ids=tokens, attention_mask=torch.ones_like(tokens), position_ids=torch.arange(48)[None])
    assert relative_error(found, ptq_cli.load(release)(tokens).logits) < 1e-4


@torch.no_grad()
def test_embeddings_that_8_bits_would_spoil_stay_in_float(tmp_path, quantized, exported):
    model = tiny_model("bert", **ONE_BLOCK)
    model.bert.embeddings.word_embeddings.weight[0] = 3e3
    model.save_pretrained(source := tmp_path / "bert")
    session, inputs = Session(exported(release := quantized(source, scheme="w8a16"))), text_inputs(4, 30)
    assert relative_error(session(**inputs), ptq_cli.load(release)(**inputs).logits) < 0.02
