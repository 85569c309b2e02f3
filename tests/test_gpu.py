"""Whole calibrated jobs on a GPU, beside the same on a CPU."""

import pytest
import torch
from support import randn, relative_error, save, tiny_model, words

import ptq_cli
from ptq_cli import Recipe

pytestmark = pytest.mark.gpu
DEVICES = "cpu", "cuda"
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768}
JOBS = {
    "realign": ("llama", WIDE, {}),
    "gptq": ("llama", {}, {"method": "gptq"}),
    "asymmetric": ("llama", {}, {"asymmetric": True}),
    "per channel": ("llama", {}, {"granularity": "channel"}),
    "coded scales": ("llama", {}, {"scales": {"strategy": "adaptive", "format": "coded"}}),
    "nvfp4": ("llama", {}, {"scheme": "nvfp4"}),
    "mxfp4": ("llama", {}, {"scheme": "mxfp4a16"}),
    "fp8": ("llama", {}, {"scheme": "fp8", "kv_cache": "fp8"}),
    "static": ("llama", {}, {"scheme": "w8a8-static", "transforms": [{"kind": "smooth"}]}),
    "gguf types": ("llama", WIDE, {"scheme": "Q4_K", "target": "ptq"}),
    "distill": ("llama", {}, {"method": "distill"}),
    "budget": ("llama", {}, {"scheme": None, "budget": {"bits_per_weight": 4.5}}),
    "experts": ("qwen3_moe", {}, {}),
    "stacked experts": ("gpt_oss", {}, {}),
    "transposed": ("gpt2", {}, {}),
    "encoder and decoder": ("t5", {}, {}),
    "convolutions": ("resnet", {}, {}),
}


def samples(family, seed):
    if family == "resnet":
        return {"pixel_values": randn(64, 3, 16, 16, seed=seed)}
    tokens = torch.randint(4, 96, (96, 32), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens.flip(0)} if family == "t5" else {})


def end_losses(document):
    return {name: record["rounding"]["end_loss"] for name, record in document["tensors"].items() if record["quantized"]}


@pytest.fixture
def on(tmp_path):
    def job(device, source, family="llama", memory=None, **keys):
        data = {"data": str(save(tmp_path / "data.safetensors", samples(family, seed=1))), "samples": 64}
        folder, recipe = tmp_path / f"{device}-{memory}", Recipe(**{"scheme": "w4a16", "calibration": data} | keys)
        document = ptq_cli.quantize(source, folder, recipe, device=device, activation_memory=memory)
        assert (document["backend"] == "cuda") == (device == "cuda")
        return folder, document

    return job


@pytest.mark.parametrize(("family", "settings", "keys"), JOBS.values(), ids=JOBS)
def test_it_loses_no_more_than_on_a_cpu(tiny, on, family, settings, keys):
    folders, documents = zip(*(on(device, tiny(family, **settings), family, **keys) for device in DEVICES), strict=True)
    assert end_losses(documents[0]) == end_losses(documents[1])
    with torch.no_grad():
        models = tiny_model(family, **settings), *map(ptq_cli.load, folders)
        expected, *found = (model(**samples(family, seed=2)).logits for model in models)
    on_cpu, on_gpu = (relative_error(each, expected) for each in found)
    assert 0 < on_gpu < 1.15 * on_cpu


def test_the_memory_budget_changes_no_byte(monkeypatch, tiny, on):
    monkeypatch.setattr("ptq_cli.models.spill._WORTH_SPILLING", 1)
    source = tiny(dtype=torch.bfloat16, num_hidden_layers=3)
    folders = [on("cuda", source, memory=memory)[0] for memory in (None, 1, 1_000_000)]
    assert len({(folder / "ptq_manifest.json").read_bytes() for folder in folders}) == 1


def test_eval_gives_the_cpus_figures(tmp_path, tiny, quantized):
    folder, data = quantized(tiny(), scheme="w4a16"), save(tmp_path / "data.safetensors", samples("llama", seed=1))
    on_cpu, on_gpu = (ptq_cli.evaluate(folder, tiny(), data, device=device)["kl"] for device in DEVICES)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


def test_the_model_writes_its_own_text(tmp_path, tiny, on, cache):
    (tmp_path / "text.txt").write_text("\n".join(words(31, seed) for seed in range(40)))
    data = {"data": str(tmp_path / "text.txt"), "samples": 16, "seq_len": 32}
    folder, _ = on("cuda", tiny(dtype=torch.bfloat16), calibration=data)
    assert ptq_cli.inspect(folder)["calibration"]["self_written"]["samples"] == 8
