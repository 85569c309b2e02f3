"""Everything in examples/, on a tiny model."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import save_images, tiny_model, words

import ptq_cli

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_quantize_and_load(capsys, monkeypatch, tmp_path, tiny):
    monkeypatch.setattr("sys.argv", ["example", str(tiny()), str(tmp_path / "out")])
    runpy.run_path(str(EXAMPLES / "quantize_and_load.py"))
    printed = capsys.readouterr().out
    assert "4.50 bits per weight" in printed
    assert "Generated token ids: [1, 5, " in printed


def test_per_layer(ptq, tiny):
    tensors = ptq("quantize", tiny(), "--config", EXAMPLES / "per_layer.yaml", "--json").json["tensors"]
    names = ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj")
    assert [tensors[f"model.layers.1.{name}.weight"]["storage"]["block"][1] for name in names] == [64, 32, None]
    assert not tensors["model.layers.0.mlp.up_proj.weight"]["quantized"]


def test_plugin(tmp_path, tiny):
    flags = ["--plugin", EXAMPLES / "plugin.py", "--config", EXAMPLES / "plugin.yaml"]
    installed = shutil.which("ptq", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([installed, "quantize", tiny(), "-o", tmp_path / "q", *flags], check=True)
    scales = ptq_cli.inspect(tmp_path / "q", tensor="0.mlp.up_proj")["scales"]
    expected = tiny_model().model.layers[0].mlp.up_proj.weight.abs().topk(3).values.mean(1, keepdim=True) / 8
    torch.testing.assert_close(torch.tensor(scales), expected)


def test_own_module(ptq, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "work"])
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / "own_module.py"), run_name="__main__")
    printed = capsys.readouterr().out.split()[-2]
    flags = ("--against", "work/denoiser.safetensors", "--data", "work/held-out.safetensors")
    result = ptq("eval", "work/int8", *flags, "--model-factory", f"{EXAMPLES / 'own_module.py'}:Denoiser")
    assert f"Output SQNR      {printed} dB" in result.out
    assert float(printed) > 35


def test_release_script(ptq, tmp_path, tiny, quantized):
    shutil.copy(EXAMPLES / "release.yaml", tmp_path)
    for seed, name in enumerate(("calibration.txt", "held-out.txt")):
        (tmp_path / name).write_text(words(400, seed))
    command = [EXAMPLES / "release.sh", tiny(), "release.yaml", "out", quantized(tiny())]
    # This `ptq` has its arguments run in our process, which has imported torch already, and reads the exit code.
    (relay := tmp_path / "bin" / "ptq").parent.mkdir()
    relay.write_text('#!/bin/sh\nprintf "%s\\t" "$@"; echo; read -r code; exit "$code"\n')
    relay.chmod(0o755)
    variables = os.environ | {"PATH": f"{relay.parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            last = ptq(*line.split("\t")[:-1])
            print(last.code, file=script.stdin, flush=True)
    # Every gate passes, and only the comparison with an 8-bit release fails.
    assert (script.returncode, "max_sqnr_drop failed" in last.err) == (1, True), last.err
    assert "| max_kl | passed |" in (tmp_path / "out-reports" / "gates.md").read_text()
    assert len(list((tmp_path / "out-reports").iterdir())) == 6


@pytest.fixture
def run_example(ptq, capsys, monkeypatch):
    """Runs a script with its `ptq` commands in our process, and gives what it printed after the last of them."""

    def relay(command, check):
        done = ptq(*command[1:])
        assert done.code == 0, done.err

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), {"print": lambda text: printed.append(text)})
        return printed[-1]

    printed, real = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda given, **keys: (relay if given[0] == "ptq" else real)(given, **keys))
    return run


@pytest.mark.hub
def test_onnx_embeddings(tmp_path, run_example):
    sentences = [line for line in (EXAMPLES.parent / "LICENSE").read_text().splitlines() if len(line) > 50][:24]
    (tmp_path / "sentences.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in sentences))
    printed = run_example("onnx_embeddings.py", "sentence-transformers/all-MiniLM-L6-v2", "sentences.jsonl", "minilm")
    assert printed.endswith("'A simple recipe for a loaf'")
    assert (tmp_path / "minilm" / "onnx" / "model.onnx").stat().st_size < 23e6
    # optimum needs an older transformers than ptq does, so .ci/runtimes installs it apart.
    if not (optimum := EXAMPLES.parent / "build" / "optimum").exists() and os.environ.get("CI") != "true":
        pytest.skip("the rest needs .ci/runtimes")
    program = (
        "from sentence_transformers import SentenceTransformer as S; texts = ['A cat sat on the mat', 'Tax law']\n"
        "ours, original = S('minilm', backend='onnx'), S('sentence-transformers/all-MiniLM-L6-v2')\n"
        "print(type(ours[0].auto_model).__name__, (ours.encode(texts) * original.encode(texts)).sum(axis=1).min())"
    )
    variables = os.environ | {"PYTHONPATH": str(optimum)}
    name, cosine = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split()[-2:]
    assert name == "ORTModelForFeatureExtraction" and 0.98 < float(cosine) < 0.99999


def test_onnx_images(tmp_path, run_example):
    model = tiny_model("resnet", depths=[1, 1], id2label={0: "cat", 1: "dog"})
    model.classifier[1].bias.data = torch.tensor([0.0, 3.0])
    model.save_pretrained(tmp_path / "source")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path / "source")
    photo = save_images(tmp_path / "photos", 12) / "photo0.png"
    assert run_example("onnx_images.py", "source", "photos", "classifier", photo).endswith("shows: dog")
