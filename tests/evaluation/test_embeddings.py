"""Embedding models are judged by their embeddings, which sentence-transformers computes too."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import save_embedder, words

import ptq_cli
from ptq_cli.models.pooling import Embedder

TEXTS = [words(5 + seed % 7, seed) for seed in range(40)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    after = modules.Pooling(64, ("cls", "mean")), modules.Dense(128, 24), modules.LayerNorm(24), modules.Normalize()
    return save_embedder(tmp_path / "embedder", *after)


def test_the_figures_are_those_of_the_encoded_texts(ptq, tmp_path, source, quantized):
    release = quantized(source, scheme="w2a16")
    assert ptq("export", release, "--to", "float", "-o", "float").code == 0
    before, after = (SentenceTransformer(str(each)).encode(TEXTS) for each in (source, tmp_path / "float"))
    nearest = (np.argsort(-each @ each.T)[:, 1:11] for each in (before, after))
    stayed = np.mean([len({*ours} & {*theirs}) / 10 for ours, theirs in zip(*nearest, strict=True)])
    figures = ptq_cli.evaluate(release, source, "texts.txt")
    assert 1 > figures["embedding_cosine"] == pytest.approx((before * after).sum(axis=1).mean(), abs=1e-5)
    assert 1 > figures["neighbour_agreement"] == pytest.approx(stayed, abs=0.01)
    assert "of the nearest 10 stay" in ptq("eval", release, "--against", source, "--data", "texts.txt").out


@pytest.mark.parametrize("gate", [("--min-cosine", 0.999), ("--min-neighbour-agreement", "95%")])
def test_each_gate_passes_8_bits_and_fails_2(ptq, tiny, source, gate):
    passed, failed = (ptq("quantize", source, "--bits", bits, "--data", "texts.txt", *gate) for bits in (8, 2))
    assert (passed.code, failed.code) == (0, 1) and "the embeddings have a cosine of" in " ".join(passed.out.split())
    refused = ptq("quantize", tiny("bert"), "--data", "texts.txt", *gate)
    assert refused.code == 2 and "no pooling" in refused.err


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_every_pooling_is_sentence_transformers(tmp_path, mode):
    (tmp_path / "1").mkdir()
    (pooling := modules.Pooling(8, mode)).save(str(tmp_path / "1"))
    (tmp_path / "modules.json").write_text('[{}, {"type": "sentence_transformers.models.Pooling", "path": "1"}]')
    states = torch.randn(3, 5, 8)
    expected = pooling({"token_embeddings": states, "attention_mask": torch.ones(3, 5).long()})["sentence_embedding"]
    torch.testing.assert_close(Embedder.of(tmp_path)(states), expected)


def test_a_dense_module_that_has_only_a_pickle_is_kept(source, quantized):
    dense = SentenceTransformer(str(source))[2]
    (source / "2_Dense" / "model.safetensors").unlink()
    torch.save(dense.state_dict(), source / "2_Dense" / "pytorch_model.bin")
    assert SentenceTransformer(str(quantized(source))).encode(TEXTS[0]).shape == (24,)
