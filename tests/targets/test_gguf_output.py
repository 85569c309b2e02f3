"""`ptq quantize -o model.gguf`: types, mixes, budgets, embeddings and heads, and what is refused."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from llama_cpp import fields_in, tensors_in
from support import edit_json, load_in_transformers, logits, mean_kl, read_json, relative_error, weights_of

import ptq_cli
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.recipe.files import shipped
from ptq_cli.release.results import SolvedBlock
from ptq_cli.release.writer import ReleaseWriter
from ptq_cli.targets.gguf.settings import Settings

WIDE = {"hidden_size": 256, "num_hidden_layers": 1}
DOWN, EMBEDDINGS = "model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight"


def in_transformers(file):
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


def types_in(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors if len(each.shape) > 1}


@pytest.mark.parametrize("kind", [name for name in BLOCK_TYPES if name not in CODEBOOKS])
def test_gguf_decodes_exactly_our_values(talker, quantized, to_gguf, kind):
    keys = {"scheme": kind, "rules": [{"match": "*_proj", "scheme": kind}]}
    file, _ = to_gguf(source := talker(**WIDE), **keys)
    ours, theirs = weights_of(quantized(source, **keys)), tensors_in(file)
    names = {"blk.0.ffn_down.weight": DOWN, "token_embd.weight": EMBEDDINGS, "output.weight": "lm_head.weight"}
    assert [theirs[name][0] for name in names] == [kind, kind, "Q8_0" if kind == "Q8_0" else "Q6_K"]
    assert all(np.array_equal(theirs[name][1], ours[own]) for name, own in names.items())


@pytest.mark.parametrize("method", [name for name, file in shipped().items() if file.is_method])
def test_every_method(talker, to_gguf, prose, method):
    source = talker(**WIDE, dtype=torch.float32, tie_word_embeddings=True, initializer_range=0.03)
    rules = [{"match": "*", "scheme": "Q4_K"}, {"match": "*embed_tokens", "scheme": "Q6_K"}]
    rules += [{"match": "*.up_proj", "scheme": "Q3_K"}, {"match": "*.gate_proj", "scheme": "Q5_0"}]
    rules += [] if method == "kl" else [{"match": "*.q_proj", "scheme": "IQ4_XS"}]
    keys = {"calibration": prose} if method in ("awq", "smoothquant", "gptq", "realign", "distill") else {}
    file, _ = to_gguf(source, scheme="Q4_K", method=method, rules=rules, **keys)
    assert {"Q3_K", "Q4_K", "Q5_0", "Q6_K"} <= set(types_in(file).values())
    assert relative_error(logits(in_transformers(file)), logits(load_in_transformers(source))) < 0.3
    assert ptq_cli.verify(file, against=source)["passed"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_data_lowers_the_loss_of_embeddings_and_heads(talker, to_gguf, prose, is_tied):
    def narrow_down(model):
        """As in a trained model, the blocks read and write a few directions of the stream far more than others."""
        directions = torch.linalg.qr(torch.randn(256, 8, generator=torch.Generator().manual_seed(0))).Q
        onto = directions @ directions.T
        for name, weight in model.model.layers.named_parameters():
            if name.endswith("_proj.weight"):
                weight.copy_(6 * (onto @ weight if "o_proj" in name or "down_proj" in name else weight @ onto))

    source = talker(**WIDE, dtype=torch.float32, tie_word_embeddings=is_tied, edit=narrow_down)
    keys = {"ignore": ["*_proj"], "rules": [{"match": "*", "scheme": "Q3_K"}], "scheme": "Q3_K"}
    (plain, _), (solved, document) = to_gguf(source, **keys), to_gguf(source, calibration=prose, **keys)
    assert document["tensors"][EMBEDDINGS]["rounding"]["end_loss"] == "kl"
    original = load_in_transformers(source)
    assert mean_kl(original, in_transformers(solved)) < 0.6 * mean_kl(original, in_transformers(plain))


def test_the_command(ptq, talker, tmp_path):
    source = talker(**WIDE)
    (source / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 20, "top_p": "high"}))
    planned = ptq("quantize", source, "--scheme", "Q4_K_M", "--dry-run", "--json").json
    done = ptq("quantize", source, "--scheme", "q4_k_m")
    file = tmp_path / f"{source.name}-Q4_K_M.gguf"
    assert done.code == 0 and f"llama-cli -m {file.name}" in done.out
    manifest, fields = read_json(tmp_path / f"{file.name}.ptq_manifest.json"), fields_in(file)
    assert planned["summary"]["bytes"] == manifest["summary"]["bytes"] == file.stat().st_size
    assert (manifest["layout"], manifest["budget"]["mix"], list(manifest["files"])) == ("gguf", "Q4_K_M", [file.name])
    assert fields["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert {key: fields[key] for key in fields if "sampling" in key} == {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
    }
    content = file.read_bytes()
    assert ptq("quantize", source, "-o", file).code == 2
    assert ptq("quantize", source, "--scheme", "Q4_K_M", "--force").code == 0 and file.read_bytes() == content
    (tmp_path / "mine.gguf").write_text("mine")
    assert ptq("quantize", source, "-o", "mine.gguf", "--force").code == 2
    assert (tmp_path / "mine.gguf").read_text() == "mine" and not list(tmp_path.glob(".ptq*"))


def test_a_folder_of_gguf_types_exports_to_the_same_tensors(talker, quantized, exported, to_gguf):
    source = talker("mixtral", **WIDE)
    found, expected = (
        tensors_in(exported(quantized(source, scheme="Q3_K_M"))[0]),
        tensors_in(to_gguf(source, scheme="Q3_K_M")[0]),
    )
    assert found.keys() == expected.keys() and all(np.array_equal(found[n][1], expected[n][1]) for n in found)


def test_a_row_that_the_type_does_not_divide(talker, to_gguf):
    file, document = to_gguf(talker(intermediate_size=200), rules=[{"match": "*_proj", "scheme": "Q5_K"}])
    types, notes = types_in(file), " ".join(document["notes"])
    assert [types[f"{name}.weight"] for name in ("blk.0.attn_q", "blk.0.ffn_down", "output")] == [
        "Q5_0",
        "BF16",
        "Q8_0",
    ]
    assert "Q5_K does not divide the rows of" in notes and "Q5_0 there" in notes and "float there" in notes


def test_a_folder_refuses_rows_that_hold_only_part_of_a_block(ptq, tiny):
    result = ptq("quantize", tiny(), "--scheme", "Q4_K", "--target", "ptq", "--dry-run")
    assert (result.code, "256 does not divide the 128 inputs" in " ".join(result.err.split())) == (2, True)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_sizes_share_one_measurement_and_count_the_whole_file(ptq, talker, prose, cache, tmp_path, family):
    source, flags = talker(family, **WIDE), ["--calib", prose["data"], "--samples", 8, "--seq-len", 32, "--json"]
    size = ptq("quantize", source, "--scheme", "Q4_K_M", "--dry-run", "--json").json["summary"]["bytes"]
    assert ptq("quantize", source, "--scheme", "Q4_K_M", "-o", "a.gguf", "--method", "mse", *flags).code == 0
    done = ptq("quantize", source, "--fit", limit := int(0.8 * size), "-o", "b.gguf", "--method", "mse", *flags)
    assert "Reusing the sensitivities" in done.err and len(list(cache.glob("sensitivity-*"))) == 1
    assert 0.95 * size < (tmp_path / "a.gguf").stat().st_size <= size
    assert 0.95 * limit < (tmp_path / "b.gguf").stat().st_size <= limit
    assert done.json["tensors"][EMBEDDINGS]["quantized"] and len(done.json["budget"]["shares"]) > 1


def test_a_stored_copy_of_a_tied_head_is_left_out(talker, to_gguf, quantized):
    source = talker(edit=lambda model: model.lm_head.weight.copy_(model.model.embed_tokens.weight))
    edit_json(source / "config.json", tie_word_embeddings=True)
    file, document = to_gguf(source)
    assert "output.weight" not in types_in(file) and "tied to" in document["tensors"]["lm_head.weight"]["reason"]
    assert ptq_cli.verify(file, against=source)["passed"]
    assert ptq_cli.verify(quantized(source, scheme="Q8_0"), against=source, run=True)["passed"]


def test_a_failed_gate_leaves_no_file(ptq, talker, tmp_path):
    (tmp_path / "gates.yaml").write_text("gates: {min_sqnr: 30}")
    done = ptq("quantize", source := talker(), "--scheme", "Q4_0", "--config", "gates.yaml", "-o", "m.gguf")
    assert done.code == 1 and "ffn_down" in done.out and not list(tmp_path.glob("m.gguf*"))
    (tmp_path / "gates.yaml").write_text("gates: {min_sqnr: 10}")
    done = ptq("quantize", source, "--scheme", "Q4_0", "--config", "gates.yaml", "-o", "m.gguf")
    assert done.code == 0 and "written everything" in done.err and ptq("verify", "m.gguf").code == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"scheme": "w3a16"}, "GGUF has no form for w3a16"),
        ({"scheme": "Q4_K", "group_size": 64}, "groups of 32"),
        ({"scheme": "Q6_K", "asymmetric": True}, "no offsets"),
        ({"scheme": "Q4_K", "target": "vllm"}, "vllm does not load GGUF"),
        ({"scheme": "Q4_K_M", "budget": {"fit": "1GB"}}, "already stands for a size"),
        ({"scheme": "Q4_K_X"}, "Q4_K_S"),
        ({"rules": [{"match": "*", "scheme": "Q4_K_M"}]}, "Name one type, such as Q4_K"),
        ({"ignore": ["*.experts.0.w1"]}, "as one tensor, of one type"),
        ({"budget": {"fit": 1000}}, "below the smallest size"),
        ({"scheme": "Q2_K", "ignore": ["*.experts.*"], "calibration": {"data": "self"}}, "Q2_K's size is below"),
        ({"kv_cache": "fp8"}, "no place for kv_cache"),
    ],
    ids=str,
)
def test_what_is_refused(talker, to_gguf, tmp_path, keys, words):
    with pytest.raises(ptq_cli.InputError, match=words):
        to_gguf(talker("mixtral"), **keys)
    assert not list(tmp_path.glob("*.gguf*"))


def test_without_data_it_imports_no_torch(talker, tmp_path):
    program = "import sys, ptq_cli; ptq_cli.quantize(*sys.argv[1:], ptq_cli.Recipe(scheme='Q4_K_M'), device='cpu')"
    program += "; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program, talker("gpt_neox"), tmp_path / "m.gguf"], check=True)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": None}),
        ("llama", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("gpt_neox", {"rotary_emb_base": 500}),
    ],
    ids=str,
)
def test_an_older_config_has_the_rope_that_transformers_gives_it(talker, family, older):
    source = talker(family, config={"rope_parameters": None} | older)
    assert Settings(open_checkpoint(source)).rope == transformers.AutoConfig.from_pretrained(source).rope_parameters


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_an_untied_head_in_compressed_tensors(tiny, quantized, calibration, family, has_data):
    keys = {"scheme": "w4a16", "quantize_head": True} | ({"calibration": calibration} if has_data else {})
    folder = quantized(tiny(family), **keys)
    heads = [each for each in ptq_cli.inspect(folder)["tensors"].values() if each.get("module") == "lm_head"]
    assert [bool(each["rounding"]) for each in heads] == [has_data]
    assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5
    assert ptq_cli.verify(folder, against=tiny(family), target="transformers")["passed"]


def test_a_tied_head_is_not(tiny, quantized):
    with pytest.raises(ptq_cli.InputError, match="cannot load a tied one"):
        quantized(tiny(tie_word_embeddings=True), quantize_head=True)


def test_a_calibrated_mix_that_was_killed_resumes_to_the_same_bytes(talker, to_gguf, prose, tmp_path, monkeypatch):
    source, keys, add = talker(hidden_size=256), {"scheme": "Q4_K_M", "calibration": prose}, ReleaseWriter.add
    whole, _ = to_gguf(source, **keys)
    solved = []

    def counted(writer, result):
        solved.extend([result] * isinstance(result, SolvedBlock))
        if len(solved) == limit:
            raise KeyboardInterrupt
        add(writer, result)

    monkeypatch.setattr(ReleaseWriter, "add", counted)
    path, limit = tmp_path / "resumed.gguf", 4  # the embeddings and the head, then the first block, are written
    with pytest.raises(KeyboardInterrupt):
        ptq_cli.quantize(source, path, ptq_cli.Recipe(**keys), device="cpu")
    solved, limit = [], None
    ptq_cli.quantize(source, path, ptq_cli.Recipe(**keys), device="cpu")
    assert sum(bool(each.names) for each in solved) == 1 and path.read_bytes() == whole.read_bytes()
