"""Weights at the ends of a GGUF type's reach, and tokenizers' splits: samples of the two sweeps, and more."""

import gguf_split_sweep as splits
import gguf_type_sweep as types
import numpy as np
import pytest
import torch
from llama_cpp import needs_llama_cpp, tensors_in, token_ids
from tokenizers import pre_tokenizers

import ptq_cli
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.targets.gguf.splits import split_name

DOWN = "model.layers.0.mlp.down_proj.weight"
PEAKS = [("Q2_K", "weight", 10.0), ("Q3_K", "weight", 1e6), ("Q4_K", "weight", 1e5), ("Q4_0", "row", 1e6)]


@needs_llama_cpp
@pytest.mark.parametrize("cases", [types.CASES[::13], PEAKS], ids=["sample", "peaks"])
def test_no_worse_than_llama_cpps_encoder(cases, tmp_path):
    assert {types.outcome(*case, tmp_path) for case in cases} == {"stored", "refused"}


@pytest.mark.parametrize("has_data", [False, True])
def test_a_large_row_is_stored_or_named(talker, to_gguf, prose, has_data):
    def with_row(size):
        return talker(hidden_size=256, num_hidden_layers=1, edit=lambda model: model.get_parameter(DOWN)[3].mul_(size))

    keys = {"rules": [{"match": "*", "scheme": "Q4_K"}]} | ({"calibration": prose} if has_data else {})
    row = tensors_in(to_gguf(with_row(3e6), **keys)[0])["blk.0.ffn_down.weight"][1][3]
    assert row.std() == pytest.approx(3e5, rel=0.15)
    with pytest.raises(ptq_cli.InputError, match=f"{DOWN} has weights outside .* --ignore"):
        to_gguf(with_row(1e8), **keys)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_rounding_ends_when_no_code_is_within_the_limit(array):
    weights, scales = array(np.zeros((1, 32), np.float32)), Scales(*array(np.float32([[[1e4]], [[-30]]])))
    with pytest.raises(ptq_cli.InputError, match="no code"):
        round_to_nearest(weights, scales, named_scheme("Q4_1"), 65504)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen35", "equal"),
        ("bailingmoe", "equal"),
        ("gpt-4o", "but for"),
        ("deepseek-v3", "but for"),
        ("youtu", "refused"),
    ],
)
def test_a_split_against_llama_tokenize(name, words, tmp_path):
    assert words in splits.outcome(name, tmp_path)


@pytest.mark.parametrize(
    "steps",
    [
        [splits.LLAMA3.replace("{1,3}", "{1,4}"), splits.BYTES],
        [splits.LLAMA3.replace("?i:", "?:"), splits.BYTES],
        ["[\u10d0-\u10ff]", splits.LLAMA3, splits.BYTES],
        [splits.LLAMA3],
        [pre_tokenizers.ByteLevel(add_prefix_space=True)],
        [pre_tokenizers.WhitespaceSplit(), splits.WORDS],
    ],
)
def test_a_split_that_is_only_near_one_has_no_name(steps):
    assert split_name(splits.tokenizer_of(steps)) is None


@needs_llama_cpp
def test_skipping_merges_matters_only_for_a_word_that_they_miss(tmp_path):
    tokenizer = splits.tokenizer_of(splits.NAMES["qwen2"], skips_merges=True)
    assert split_name(tokenizer) == "qwen2"
    assert token_ids(splits.written(tokenizer, tmp_path)[0], splits.TEXT) == tokenizer.encode(splits.TEXT).ids
    tokenizer = type(tokenizer).from_str(tokenizer.to_str().replace('"vocab":{', '"vocab":{"unreached":2000,'))
    assert split_name(tokenizer) is None
