"""The IQ1 to IQ3 types and llama.cpp's importance matrix, in whole files."""

import hashlib
import shutil

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from llama_cpp import measured, needs_llama_cpp, tensors_in

import ptq_cli
from ptq_cli import InputError, Recipe
from ptq_cli.adapters.open import open_source
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.make import make_draft
from ptq_cli.targets.gguf.mix_types import mix_types
from ptq_cli.targets.gguf.planning import GgufRules, layout_of

pytestmark = needs_llama_cpp

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "initializer_range": 0.05,
}
NAMES = [*CODEBOOKS, "IQ2_M", "IQ3_XS", "IQ3_M"]


def uneven(model):
    """As in a trained model, some channels of each input are far larger than the others."""
    for name, weight in model.named_parameters():
        weight *= torch.randn_like(weight).exp() / 2 if "layernorm" in name else 1


def weighted_errors(file, floats, matrix):
    ours, original, sums = tensors_in(file), tensors_in(floats), tensors_in(matrix)
    squares = {name: np.square(ours[name][1] - original[name][1]) for name in ours if f"{name}.in_sum2" in sums}
    return {name: (x * sums[f"{name}.in_sum2"][1].reshape(*x.shape[:-2], 1, -1)).sum() for name, x in squares.items()}


@pytest.fixture
def matrix_of(float_gguf, texts):
    return lambda source, *more: llama_cpp.importance_matrix(float_gguf(source), texts["prose"], *more)


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_gguf_decodes_exactly_our_values_and_llama_cpp_runs_them(talker, quantized, exported, prose, texts, kind):
    keys = {"scheme": kind, "target": "ptq", "calibration": prose | {"samples": 4}}
    file, _ = exported(folder := quantized(talker(**SMALL), **keys))
    ours = ptq_cli.load(folder, dtype=torch.float32).state_dict()["model.layers.0.mlp.down_proj.weight"]
    found, values = tensors_in(file)["blk.0.ffn_down.weight"]
    assert found == kind and np.array_equal(values, ours)
    assert measured(file, folder, texts["prose"])[0] < 0.004


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 32}),
        ("llama", {"num_hidden_layers": 8, "tie_word_embeddings": True}),
        ("gpt_neox", {"num_hidden_layers": 8}),
        ("mixtral", {"num_hidden_layers": 8, "num_local_experts": 8}),
        ("qwen3_moe", {"num_hidden_layers": 8, "moe_intermediate_size": 256, "norm_topk_prob": True}),
    ],
)
def test_each_name_has_llama_quantizes_types_and_needs(talker, float_gguf, matrix_of, family, settings):
    source = talker(family, hidden_size=256, **settings)
    template, matrix = float_gguf(source), matrix_of(source)
    draft = make_draft(open_source(source), Recipe(scheme="Q5_1", target="gguf"), ModelCode(), GgufRules())
    layout = layout_of(draft)
    for name in NAMES:
        kinds = mix_types(name, layout, draft.by_name, True)
        ours = {each.name: kinds[each.parts[0].source].name for each in layout.tensors if each.parts[0].source in kinds}
        theirs = {tensor: kind.upper() for tensor, kind in llama_cpp.planned_types(template, name, "--imatrix", matrix)}
        theirs = {tensor: kind.replace("Q4_0", "IQ4_NL") for tensor, kind in theirs.items()}  # as large, and better
        assert sorted(ours.items() ^ theirs.items()) == [], name


def test_without_data_what_llama_cpp_refuses_is_refused(talker, float_gguf, tmp_path):
    template, refused = float_gguf(source := talker(**SMALL)), []
    for name in NAMES:
        try:
            ptq_cli.quantize(source, tmp_path / f"{name}.gguf", Recipe(scheme=name))
        except InputError as error:
            assert "--calib" in str(error)
            refused.append(name)
    assert refused == [name for name in NAMES if llama_cpp.planned_types(template, name) is None] != NAMES
    with pytest.raises(InputError, match="IQ2_XS loses too much"):
        ptq_cli.quantize(source, tmp_path / "a.gguf", Recipe(rules=[{"match": "*.q_proj", "scheme": "IQ2_XS"}]))
    with pytest.raises(InputError, match="needs the strategy 'mse'"):
        ptq_cli.quantize(source, tmp_path / "a.gguf", Recipe(scheme="IQ3_S", method="minmax"))


def test_a_budget_takes_them_unless_the_name_is_a_k_quants(talker, to_gguf, prose):
    source = talker(**SMALL, edit=uneven)
    fitted, named = (
        to_gguf(source, calibration=prose, **keys)[1]
        for keys in ({"budget": {"bits_per_weight": 2.4}}, {"scheme": "Q2_K"})
    )
    assert fitted["budget"]["shares"].keys() & CODEBOOKS and not named["budget"]["shares"].keys() & CODEBOOKS


def test_an_unusable_file_names_the_next_size_up(talker, to_gguf, prose):
    file, document = to_gguf(talker(**SMALL | {"initializer_range": 0.3}), scheme="IQ1_S", calibration=prose)
    assert document["quality"]["verdict"] == "unusable" and "the next size up, IQ1_M" in document["advice"]
    assert llama_cpp.fields_in(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_IQ1_S


def test_distillation_moves_the_factors_of_blocks(talker, to_gguf, prose):
    source, keys = talker(**SMALL), {"scheme": "Q4_K", "calibration": prose | {"samples": 8, "batch_size": 1}}
    keys["rules"] = [{"match": "*", "scheme": "Q2_K"}, {"match": "*.up_proj", "scheme": "IQ2_XS"}]
    (still, _), (moved, document) = (to_gguf(source, distillation={"learning_rate": x}, **keys) for x in (1e-9, 1))
    assert document["distillation"]["after"] < document["distillation"]["before"]
    for name in ("blk.0.ffn_up.weight", "blk.0.ffn_down.weight"):
        before, after = (tensors_in(each)[name][1].reshape(-1, 256) for each in (still, moved))
        factors = (before * after).sum(axis=1, keepdims=True) / np.square(before).sum(axis=1, keepdims=True)
        assert np.abs(factors - 1).max() > 0.003
        np.testing.assert_allclose(after, before * factors, atol=2e-4)


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ3_XXS"])
def test_with_the_same_matrix_no_tensor_loses_more_than_in_llama_quantize(talker, matrix_of, to_gguf, mix):
    matrix, floats = matrix_of(source := talker(**SMALL, edit=uneven)), source.with_suffix(".gguf")
    ours, document = to_gguf(source, scheme=mix, calibration={"data": str(matrix)})
    theirs = llama_cpp.quantize(floats, mix, "--imatrix", matrix)
    assert ours.stat().st_size <= theirs.stat().st_size
    costs = [weighted_errors(each, floats, matrix) for each in (ours, theirs)]
    assert len(costs[0]) == 8 and all(costs[0][name] < costs[1][name] for name in costs[0])
    assert (document["recipe"]["importance_matrix"], document["calibration"]) == ("imatrix.gguf", None)
    assert document["importance_matrix"]["sha256"] == hashlib.sha256(matrix.read_bytes()).hexdigest()


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "gpt_neox"])
def test_both_forms_of_a_matrix_give_each_layer_its_own_columns(talker, matrix_of, to_gguf, prose, family):
    source, keys = (
        talker(family, **SMALL | {"num_hidden_layers": 2, "head_dim": 32}, query_pre_attn_scalar=32, edit=uneven),
        {"scheme": "Q4_0"},
    )
    new, old = matrix_of(source), matrix_of(source, "imatrix.dat", "--output-format", "dat")
    files = [to_gguf(source, importance_matrix=str(each), **keys)[0] for each in (new, old)]
    files.append(to_gguf(source, **keys)[0])
    ours, older, plain = (weighted_errors(each, source.with_suffix(".gguf"), new) for each in files)
    assert ours == pytest.approx(older, rel=0.01)
    assert all(ours[name] < plain[name] for name in ours if "blk" in name and "gate_inp" not in name)


def test_a_matrix_of_another_model_is_refused(talker, matrix_of, to_gguf, quantized, tmp_path):
    source = talker(**SMALL | {"num_hidden_layers": 2})
    others = {
        "columns": talker(**SMALL | {"num_hidden_layers": 2, "intermediate_size": 512}),
        "has no blk.2": talker(**SMALL | {"num_hidden_layers": 3}),
        "it lacks": talker(**SMALL),
        "norms": talker(**SMALL | {"num_hidden_layers": 2}, edit=lambda model: [uneven(model) for _ in range(3)]),
    }
    for why, other in others.items():
        with pytest.raises(InputError, match=f"of another model: .*{why}"):
            to_gguf(source, scheme="Q4_K_M", calibration={"data": str(matrix_of(other))})
    matrix = matrix_of(source, "imatrix.dat", "--output-format", "dat")
    with pytest.raises(InputError, match="is for a GGUF file"):
        quantized(source, scheme="w4a16", calibration={"data": str(matrix)})
    matrix.write_bytes(matrix.read_bytes()[:999])
    for file in (matrix, shutil.copy(source.with_suffix(".gguf"), tmp_path / "model.gguf")):
        with pytest.raises(InputError, match="no importance matrix"):
            to_gguf(source, scheme="Q4_K_M", calibration={"data": str(file)})
    matrix.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        to_gguf(source, scheme="Q4_K_M", calibration={"data": str(matrix)})
