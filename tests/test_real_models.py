"""Small public models, by their Hugging Face ids."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import SMOL, load_in_transformers, relative_error

from ptq_cli.source.checkpoint import open_checkpoint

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
