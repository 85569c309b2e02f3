"""`inspect`, `eval`, `verify` and `diff` on GGUF files: ptq's, llama-quantize's and damaged ones."""

import random

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from llama_cpp import fields_in, needs_llama_cpp, tensors_in
from support import load_in_transformers, mean_kl, save

import ptq_cli
from ptq_cli.targets.gguf.reader import read_gguf

WIDE = {"hidden_size": 256, "num_hidden_layers": 1}
TOKENS = torch.randint(3, 500, (4, 24), generator=torch.Generator().manual_seed(0))


def statuses(document):
    return {check["name"]: check["status"] for check in document["checks"]}


def test_the_header_reads_as_in_the_gguf_package(talker, to_gguf):
    def as_text(value):
        return (
            list(map(as_text, value)) if isinstance(value, list) else value.decode() if type(value) is bytes else value
        )

    file, _ = to_gguf(talker("mixtral", tokenizer="pieces"), scheme="Q4_0")
    ours = read_gguf(file)
    assert {key: as_text(each.value) for key, each in ours.metadata.items()} == {
        key: value for key, value in fields_in(file).items() if not key.startswith("GGUF.")
    }
    for name, (kind, values) in tensors_in(file).items():
        tensor = ours.tensors[name]
        assert tensor.type.name == kind and np.array_equal(tensor.values().reshape(tensor.shape), values)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ3_S"])
def test_ours_beside_another_tools(ptq, talker, to_gguf, float_gguf, tmp_path, kind):
    source = talker(**WIDE, dtype=torch.float32)
    ours, theirs = to_gguf(source, scheme="Q4_K_M")[0], llama_cpp.quantize(float_gguf(source), kind)
    data, original = save(tmp_path / "data.safetensors", {"input_ids": TOKENS}), load_in_transformers(source)
    for file in (ours, theirs):
        document = ptq("inspect", file, "--json").json
        types = {name: each["dtype"] for name, each in document["tensors"].items()}
        assert types == {name: found for name, (found, _) in tensors_in(file).items()}
        assert (document["tensors"]["output.weight"]["sqnr_db"] is None) == (file == theirs)
        assert "Q6_K" in ptq("inspect", file).out and "of 128" in ptq("inspect", file, "--tensor", "attn_q").out
        assert ptq("inspect", file, "--html", "page.html", "--csv", "table.csv").code == 0
        checks = statuses(ptq("verify", file, "--against", source, "--min-sqnr", 12, "--json").json)
        assert checks.pop("hashes") == ("passed" if file == ours else "skipped") and set(checks.values()) == {"passed"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
        figures = ptq("eval", file, "--against", source, "--data", data, "--per-layer", "--json").json
        assert figures["kl"] == pytest.approx(mean_kl(original, model, TOKENS[:, :-1]), rel=1e-3)
        assert len(figures["layers"]) == 9
    changes = ptq("diff", theirs, ours, "--json").json
    assert changes["tensors"]["blk.0.attn_q.weight"]["new"]["scheme"] == "Q4_K" and changes["unchanged_tensors"] == 3
    assert ("general.file_type" in changes["metadata"]) == (kind == "IQ3_S")
    assert "blk.0.attn_q" in ptq("diff", theirs, ours).out
    assert ptq("diff", theirs, ours, "--max-sqnr-drop", 1).code == 2
    other = talker(**WIDE, edit=lambda model: model.lm_head.weight.neg_())
    assert statuses(ptq("verify", theirs, "--against", other, "--json").json)["errors"] == "failed"


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("gpt_neox", {"tie_word_embeddings": True}, {}),
        ("gemma2", {"query_pre_attn_scalar": 32}, {}),
        ("granitemoe", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"transforms": [{"kind": "hadamard"}]}),
    ],
)
def test_a_file_scores_as_the_folder_of_the_same_recipe(talker, to_gguf, quantized, tmp_path, family, settings, keys):
    source, data = talker(family, **settings), save(tmp_path / "data.safetensors", {"input_ids": TOKENS})
    file, folder = to_gguf(source, scheme="Q4_1", **keys)[0], quantized(source, scheme="Q4_1", **keys)
    assert ptq_cli.verify(file, against=source)["passed"]
    found, expected = (ptq_cli.evaluate(each, source, data)["kl"] for each in (file, folder))
    assert found == pytest.approx(expected, rel=1e-3) and found > 0


def test_two_of_ours_differ_by_their_recorded_errors(ptq, talker, to_gguf, quantized):
    source = talker()
    (old, _), (new, _) = (to_gguf(source, scheme=kind) for kind in ("Q5_0", "Q4_0"))
    assert "identical" in ptq("diff", old, old).out
    assert (
        ptq("diff", old, new, "--max-sqnr-drop", 8).code == 0 and ptq("diff", old, new, "--max-sqnr-drop", 3).code == 1
    )
    assert ptq("diff", old, quantized(source)).code == 2
    assert "has other shapes" in ptq("verify", old, "--against", talker(intermediate_size=128)).err


def test_a_changed_weight_is_found(ptq, talker, to_gguf):
    file, _ = to_gguf(source := talker())
    reader = gguf.GGUFReader(file, "r+")
    next(each for each in reader.tensors if each.name == "blk.0.ffn_up.weight").data[0, :2] = 0, 0x7C  # infinity
    reader.data.flush()
    assert statuses(ptq("verify", file, "--json").json) == {"files": "passed", "hashes": "failed", "values": "failed"}
    assert "SHA-256" in ptq("eval", file, "--against", source, "--data", "none.txt").err
    assert "NaN or Inf" in ptq("inspect", file).err


def test_a_damaged_file_gets_a_clear_error(ptq, talker, to_gguf, tmp_path):
    content, damaged = to_gguf(talker())[0].read_bytes(), tmp_path / "damaged.gguf"
    count = content.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    cases = {
        "is truncated": content[:-5000],
        "ends too early": content[:count] + b"\xff" * 6 + content[count + 6 :],
        "does not begin with GGUF": b"<html>",
        "its version is 9": content[:4] + b"\x09" + content[5:],
    }
    for words, broken in cases.items():
        damaged.write_bytes(broken)
        results = ptq("inspect", damaged), ptq("diff", damaged, damaged), ptq("verify", damaged)
        assert [(each.code, words in " ".join(each.err.split())) for each in results] == [
            (2, True),
            (2, True),
            (1, True),
        ]
    chance, start = random.Random(0), content.index(b"token_embd.weight")
    for _ in range(150):
        at = chance.choice([chance.randrange(900), start + chance.randrange(600)])
        damaged.write_bytes(content[:at] + bytes([chance.randrange(256)]) + content[at + 1 :])
        done = ptq("inspect", damaged, "--json")
        assert done.code in (0, 2), (at, done.out)
