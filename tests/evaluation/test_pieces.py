"""Evaluation holds no whole table in float32 and no whole logits, and the verdict cannot withhold a result."""

import pytest
import torch
from support import load_in_transformers, mean_kl, read_json, save
from torch.utils._python_dispatch import TorchDispatchMode

import ptq_cli
from ptq_cli.evaluation import logits, tables
from ptq_cli.evaluation.metrics import Comparison

TOKENS = torch.randint(4, 96, (3, 30), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(logits, "POSITIONS_AT_ONCE", 7)
    monkeypatch.setattr(tables, "_VALUES_AT_ONCE", 5000)
    return save(tmp_path / "tokens.safetensors", {"input_ids": TOKENS})


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("llama", {}, {"quantize_head": True}),
        ("gemma2", {"final_logit_softcapping": 0.5}, {}),
        ("granite", {"logits_scaling": 0.2}, {}),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, {}),
        ("llama", {"num_hidden_layers": 1}, {}),
    ],
    ids=str,
)
def test_pieces_give_the_kl_of_the_whole_models(tiny, quantized, tokens, family, settings, keys):
    release = quantized(source := tiny(family, **settings), scheme="w3a16", **keys)
    expected = mean_kl(load_in_transformers(source), ptq_cli.load(release), TOKENS[:, :-1])
    assert ptq_cli.evaluate(release, source, tokens)["kl"] == pytest.approx(expected, rel=1e-3)


def test_no_float32_tensor_is_as_large_as_a_table_or_a_batchs_logits(tiny, quantized, tokens):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            # Building a model reserves each weight for a moment, and never touches that memory.
            is_filled = isinstance(result, torch.Tensor) and not result.is_meta and "empty." not in str(function)
            if is_filled and result.dtype == torch.float32:
                self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
            return result

    release = quantized(source := tiny(dtype=torch.bfloat16, vocab_size=5000))
    with Largest() as largest:
        ptq_cli.evaluate(release, source, tokens)
    assert largest.nbytes == 4 * 7 * 5000


def test_the_verdict_does_not_depend_on_memory(tiny, calibration, tmp_path):
    def quality(name, **limits):
        ptq_cli.quantize(tiny(), tmp_path / name, ptq_cli.Recipe(method="mse", calibration=calibration), **limits)
        return read_json(tmp_path / name / "ptq_manifest.json")["quality"]

    assert (ample := quality("ample")) == quality("scarce", max_memory=700_000_000, activation_memory=0)
    assert ample["basis"] == "held-back samples"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), OSError(28, "No space"), KeyError(1)])
def test_a_failed_verdict_withholds_the_result_only_from_a_gate(ptq, tiny, calibration, monkeypatch, tmp_path, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Comparison, "add_text", fail)
    flags = ["--data", calibration["data"], "--seq-len", 32, "--bits", 8]
    done = ptq("quantize", tiny(), *flags, "-o", "a")
    assert done.code == 0 and "its outputs were not measured" in done.err and "Verdict: probably" in done.out
    assert ptq_cli.verify(tmp_path / "a")["passed"]
    assert ptq("quantize", tiny(), *flags, "--max-kl", 1, "-o", "b").code > 1 and not (tmp_path / "b").exists()
