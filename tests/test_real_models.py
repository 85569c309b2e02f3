"""Small public models, by their Hugging Face ids."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import SMOL, as_printed, load_in_transformers, relative_error

import ptq_cli
from ptq_cli.checkpoint.checkpoint import open_checkpoint

pytestmark = pytest.mark.hub
TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book."


@torch.no_grad()
def test_the_default_job_barely_moves_smollm(ptq, tmp_path):
    assert ptq("quantize", SMOL).code == 0
    folder = tmp_path / "SmolLM2-135M-Instruct-w8a16"
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(open_checkpoint(SMOL).folder, dtype=torch.float32)
    quantized = load_in_transformers(folder, dtype=torch.float32)
    p, q = (model(**tokens).logits.log_softmax(-1) for model in (original, quantized))
    assert 0 < (p.exp() * (p - q)).sum(-1).mean() < 0.01


@pytest.mark.parametrize(("name", "layers"), [("distilbert/distilgpt2", 24), ("timm/resnet18.a1_in1k", 20)])
def test_a_round_trip_through_export(ptq, tmp_path, name, layers):
    ptq("quantize", name, "-o", "q")
    assert ptq("export", "q", "--to", "float", "-o", "float").code == 0
    source = load_file(open_checkpoint(name).weight_files[0])
    exported = load_file(tmp_path / "float" / "model.safetensors")
    assert {k: (v.shape, v.dtype) for k, v in source.items()} == {k: (v.shape, v.dtype) for k, v in exported.items()}
    changed = [key for key in source if not torch.equal(source[key], exported[key])]
    assert len(changed) == layers
    assert max(relative_error(exported[key], source[key]) for key in changed) < 0.03


def test_whisper_transcribes_by_the_printed_line(ptq):
    model = as_printed(ptq("quantize", "openai/whisper-tiny", "-o", "q").out)
    features = transformers.AutoFeatureExtractor.from_pretrained("q")(torch.zeros(16_000), return_tensors="pt")
    assert torch.equal(*(each.generate(**features, max_new_tokens=4) for each in (model, ptq_cli.load("q"))))
    assert ptq("verify", "q", "--target", "transformers", "--run").code == 0


def test_an_embedding_model_encodes_by_the_printed_line(ptq):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = as_printed(ptq("quantize", name, "-o", "q").out)
    original = SentenceTransformer(str(open_checkpoint(name).folder))
    assert 0.999 < model.similarity(model.encode(TEXT), original.encode(TEXT)) < 1
