"""What makes a folder ready to upload: its model card, and narrow float tensors."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from support import as_printed, load_in_transformers, logits, relative_error, tiny_model, weights_of

import ptq_cli

SOURCE_CARD = """\ufeff---\r
license: apache-2.0\r
base_model: some/ancestor\r
tags: [chat, onnx]\r
model-index: [{name: x, results: []}]\r
---\r
# Mine\r
\r
It knows *things*.\r
"""


@pytest.fixture
def source(tiny, tmp_path):
    shutil.copytree(tiny(), folder := tmp_path / "fine-tune")
    (folder / "README.md").write_bytes(SOURCE_CARD.encode())
    return folder


def blocks(card, language):
    return [each.content for each in MarkdownIt().parse(card.text) if each.info == language]


@pytest.mark.parametrize(
    ("flags", "servers"),
    [
        (["--bits", 4], ["sglang"]),
        (["--bits", 4, "--target", "vllm"], ["vllm", "sglang"]),
        (["--scheme", "fp8-e5m2"], []),
    ],
    ids=str,
)
def test_the_card_parses_and_its_lines_load_the_model(ptq, source, tmp_path, flags, servers):
    assert ptq("quantize", source, *flags, "--card", "--base-model", "me/fine-tune", "-o", "out").code == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    keys = card.data.to_dict()
    assert (keys["base_model"], keys["base_model_relation"], keys["license"]) == (
        "me/fine-tune",
        "quantized",
        "apache-2.0",
    )
    assert {"chat", "onnx"} & set(keys["tags"]) == {"chat"} and "model-index" not in keys
    assert re.search(r"Scheme.*Size.*bits per weight.*Quality.*Licence.*# Mine\n\nIt knows \*things\*", card.text, re.S)
    assert [re.search("vllm|sglang", block)[0] for block in blocks(card, "sh")] == servers
    model = as_printed(blocks(card, "python"))
    assert relative_error(logits(model), logits(ptq_cli.load(tmp_path / "out"))) < 1e-5
    assert ptq("verify", "out").code == 0


def test_what_the_card_cannot_know_or_read(ptq, source, tiny, tmp_path):
    done = ptq("quantize", tiny(), "--card", "-o", "a```<b>")
    card = ModelCard.load(tmp_path / "a```<b>" / "README.md")
    assert "--base-model names one" in done.err and "no licence" in done.err and card.data.base_model is None
    assert (
        "<b>" not in MarkdownIt().render(card.text) and as_printed(blocks(card, "python")).config.model_type == "llama"
    )
    assert ptq("quantize", source, "-o", "plain").code == 0
    assert (tmp_path / "plain" / "README.md").read_bytes() == SOURCE_CARD.encode()
    (source / "README.md").write_text("---\nlicense: [\n---\n")
    assert "not valid YAML" in ptq("quantize", source, "--card").err


@pytest.mark.parametrize(("family", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16)])
def test_keep_dtype(ptq, tiny, tmp_path, family, dtype):
    name = "fp16" if dtype == torch.float16 else "bf16"
    wide = ptq("quantize", tiny(family), "-o", "wide", "--json").json["bytes_by_part"]
    done = ptq("quantize", tiny(family), "--keep-dtype", name, "-o", "narrow")
    document, stored = ptq_cli.inspect(tmp_path / "narrow"), load_file(tmp_path / "narrow" / "model.safetensors")
    parts = document["bytes_by_part"]
    assert "Of that: quantized" in done.out and sum(parts.values()) == document["summary"]["bytes"]
    assert (parts["quantized"], 2 * parts["embeddings"]) == (wide["quantized"], wide["embeddings"])
    assert {stored[name].dtype for name, each in document["tensors"].items() if not each["quantized"]} == {dtype}
    found, expected = (logits(load_in_transformers(tmp_path / each)) for each in ("narrow", "wide"))
    assert 0 < relative_error(found, expected) < 0.01
    assert ptq("verify", "narrow", "--against", tiny(family), "--run").code == 0
    assert ptq("export", "narrow", "--to", "float", "-o", "float").code == 0
    exported = load_file(tmp_path / "float" / "model.safetensors")
    assert all(torch.equal(exported[name], each) for name, each in weights_of(tmp_path / "narrow").items())


def test_keep_dtype_refuses_to_overflow(quantized):
    with pytest.raises(ptq_cli.InputError, match=r"beyond the range of F16\. Use --keep-dtype bf16"):
        quantized({"fc1.weight": torch.eye(8), "fc1.bias": torch.full([8], 1e6)}, keep_dtype="fp16")


def test_a_folder_with_only_a_pickle_gets_a_command_that_converts_it(ptq, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder := tmp_path / "old model")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    done = ptq("quantize", folder)
    command = done.err.partition("run: python")[2]
    assert done.code == 2 and subprocess.run(sys.executable + command, shell=True).returncode == 0
    assert ptq("quantize", folder, "-o", "out").code == 0
    assert relative_error(logits(load_in_transformers(tmp_path / "out")), logits(model)) < 0.02
