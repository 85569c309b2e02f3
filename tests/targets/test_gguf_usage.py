"""What llama.cpp's programs do with a file: stopping, prompts and embeddings. And files that others wrote."""

import json
import re
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from llama_cpp import fields_in, needs_llama_cpp, predictions, run, served_embedding
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import edit_json
from tokenizers import Tokenizer, processors

import ptq_cli
from ptq_cli.targets.gguf.reader import read_gguf

TEXT = "Beautiful is better than ugly."


def ending_with_eos(source):
    tokenizer = Tokenizer.from_file(file := str(source / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.save(file)
    return source


def stops_of(file):
    return {int(each) for each in re.findall(r"EOG token += (\d+)", run("llama-tokenize", file, "a").stderr)}


@needs_llama_cpp
@pytest.mark.parametrize("has_template", [False, True])
def test_every_stop_token_stops_or_is_named(talker, to_gguf, float_gguf, has_template):
    source = talker()
    keys = {"gguf_template": str(float_gguf(source))} if has_template else {}
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7, 8, 9, 10, 11, 12]}))
    file, document = to_gguf(source, **keys)
    assert stops_of(file) == {2, 7, 8, 9, 10, 11}
    assert any("stop tokens 12," in note for note in document["notes"])


@needs_llama_cpp
def test_a_tokenizer_that_adds_eos_still_generates(talker, to_gguf, texts):
    file, _ = to_gguf(ending_with_eos(talker()))
    assert ptq_cli.verify(file, run=True)["passed"]
    assert predictions(file, texts["prose"], 64, 1)[1].isfinite().all()


def embedder(source, *steps):
    (source / "chat_template.jinja").unlink()
    first = modules.Transformer(str(source))
    first.tokenizer.pad_token = "<unk>"
    SentenceTransformer(modules=[first, *steps], device="cpu").save(str(folder := source.with_suffix(".st")))
    return folder


@needs_llama_cpp
@pytest.mark.parametrize(("mode", "config"), [("lasttoken", {}), ("mean", {}), ("cls", {"is_causal": False})])
def test_embeddings_are_those_of_sentence_transformers(talker, to_gguf, quantized, exported, mode, config):
    source = ending_with_eos(talker("qwen3", torch.float32, config=config))
    folder = embedder(source, modules.Pooling(128, mode), modules.Normalize())
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXT)
    for file in to_gguf(folder)[0], exported(quantized(folder))[0]:
        assert np.dot(served_embedding(file, TEXT), expected) > 0.995


@needs_llama_cpp
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedder_whose_config_names_a_head(talker, to_gguf, quantized, exported, is_tied):
    folder = embedder(talker("qwen3", torch.float32, tie_word_embeddings=is_tied), modules.Pooling(128, "lasttoken"))
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXT, normalize_embeddings=True)
    rotated, _ = to_gguf(folder, transforms=[{"kind": "hadamard"}])
    assert ptq_cli.verify(rotated, against=folder)["passed"]
    release = quantized(folder)
    assert ptq_cli.verify(release, against=folder)["passed"]
    for file in rotated, exported(release)[0]:
        assert np.dot(served_embedding(file, TEXT), expected) > 0.995


@pytest.mark.parametrize(
    ("steps", "words"),
    [([modules.Pooling(128, "max")], "pool by max"), ([modules.Pooling(128), modules.Dense(128, 8)], "Dense module")],
)
def test_modules_that_llama_cpp_lacks_are_refused(talker, to_gguf, steps, words):
    with pytest.raises(ptq_cli.InputError, match=words):
        to_gguf(embedder(talker("qwen3"), *steps))


@needs_llama_cpp
def test_with_data_a_type_has_the_mix_of_an_importance_matrix(talker, float_gguf, prose, texts, tmp_path):
    source = talker(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=8, num_key_value_heads=1)
    flags = ["-o", matrix := tmp_path / "matrix.gguf", "-c", 64, "--chunks", 1, "-t", 1]
    run("llama-imatrix", template := float_gguf(source), texts["prose"], *flags)
    for name in ("Q4_0", "IQ4_XS", "Q2_K_S"):
        command = ["llama-quantize", "--dry-run", "--imatrix", matrix, template, name]
        log = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
        theirs = sorted(kind.upper() for kind in re.findall(r"-> +[\d.]+ MiB \((\w+)\)", log))
        recipe = ptq_cli.Recipe(scheme=name, **{} if name == "Q2_K_S" else {"calibration": prose})
        plan = ptq_cli.quantize(source, tmp_path / "planned.gguf", recipe, dry_run=True)["tensors"].values()
        assert sorted(each["scheme"].upper().replace("-", "_") for each in plan if each["quantized"]) == theirs


def test_a_rule_gives_one_type_everywhere(talker, to_gguf):
    file, _ = to_gguf(
        talker(hidden_size=256, intermediate_size=256, head_dim=64),
        scheme="Q2_K",
        rules=[{"match": "*", "scheme": "Q2_K"}],
    )
    assert {each.type.name for each in read_gguf(file).tensors.values()} == {"Q2_K", "F32"}


def test_a_templates_local_paths_stay_behind(talker, to_gguf, float_gguf, monkeypatch):
    stated = {
        "general.name": "Home/Alice/Run",
        "general.base_model.0.repo_url": "https://huggingface.co//home/alice/base",
        "general.datasets": ["C:\\Users\\alice\\train.jsonl"],
        "general.license.link": "https://example.org/terms/of/use",
    }
    write = gguf.GGUFWriter.write_header_to_file

    def described(writer):
        writer.kv_data[0] |= {
            key: gguf.GGUFValue(each, gguf.GGUFValueType.get_type(each)) for key, each in stated.items()
        }
        write(writer)

    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_header_to_file", described)
        template = float_gguf(source := talker())
    file, _ = to_gguf(source, gguf_template=str(template))
    assert b"alice" in template.read_bytes() and b"alice" not in file.read_bytes().lower()
    fields = fields_in(file)
    assert (fields["general.name"], fields["general.license.link"]) == (source.name, stated["general.license.link"])


def test_a_blob_with_a_newer_type(ptq, talker, to_gguf, tmp_path):
    file, _ = to_gguf(source := talker())
    content, name = bytearray(file.read_bytes()), b"blk.0.ffn_up.weight"
    struct.pack_into("<I", content, content.index(name) + len(name) + 4 + 16, 99)
    (blob := tmp_path / "sha256-0123").write_bytes(content)
    tensors = ptq("inspect", blob, "--json").json["tensors"]
    assert (tensors[name.decode()]["dtype"], tensors[name.decode()]["bits_per_weight"]) == ("type 99", 8.5)
    assert tensors["blk.1.ffn_up.weight"]["scale_max"] > 0
    assert ptq("inspect", blob, "--html", "a.html", "--csv", "a.csv").code == 0
    for command, code in [
        (["inspect", blob, "--sort", "scale"], 0),
        (["verify", blob], 0),
        (["diff", file, blob], 0),
        (["inspect", blob, "--tensor", name.decode()], 2),
        (["verify", blob, "--against", source], 2),
    ]:
        done = ptq(*command)
        assert (command, done.code, "type 99" in " ".join((done.out + done.err).lower().split())) == (
            command,
            code,
            True,
        )
    assert ptq("diff", file, blob, "--max-scale-change", 5).code == 2
