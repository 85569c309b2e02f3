"""Adapters as trainers leave them: with their own files, and with others that must stay behind."""

import json
import shutil

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers
from adapters.test_adapters import Q, edit, merged_model, train
from support import load_in_transformers, logits, randn, read_json, relative_error, tiny_model

import ptq_cli
from ptq_cli import MachineError
from ptq_cli.adapters.open import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
PISSA = {"init_lora_weights": "pissa"}


@pytest.mark.parametrize(("base_has_modules", "keys"), [(True, {}), (False, PISSA)])
def test_a_sentence_transformer_keeps_its_own_modules(tmp_path, tiny, quantized, base_has_modules, keys):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def embedder(folder, pooling):
        parts = [modules.Transformer(str(folder)), modules.Pooling(128, pooling), modules.Dense(128, 32)]
        return SentenceTransformer(modules=parts, device="cpu")

    base, texts = tiny(), ["w1 w2 w3", "w9 w4 w70"]
    if base_has_modules:
        embedder(base, "cls").save(str(base := tmp_path / "base"), create_model_card=False)
    model = embedder(base, "mean")
    model.add_adapter(peft.LoraConfig(r=4, **Q, **keys))
    for seed, parameter in enumerate(each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * randn(*parameter.shape, seed=seed)
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    release = quantized(tmp_path / "tuned")
    found = SentenceTransformer(str(release), device="cpu").encode(texts, convert_to_tensor=True)
    assert relative_error(found, model.encode(texts, convert_to_tensor=True)) < 0.02


def test_whisper_calibrates_on_what_the_fine_tune_transcribes(tmp_path, quantized):
    model = tiny_model("whisper", max_source_positions=50, max_target_positions=12, begin_suppress_tokens=None)
    model.save_pretrained(base := tmp_path / "base")
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(base)
    model = peft.get_peft_model(load_in_transformers(base), peft.LoraConfig(r=4, target_modules=["fc2"]))
    for seed, parameter in enumerate(each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.3 * randn(*parameter.shape, seed=seed)
    model.save_pretrained(tmp_path / "tuned")
    merged_model(tmp_path / "tuned", shutil.copytree(base, tmp_path / "twin"))
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio" / "tone.wav", np.sin(np.arange(40_000) ** 1.2 / 50), 16_000)
    keys = {"method": "gptq", "calibration": {"data": str(tmp_path / "audio")}}
    ours, twins = (quantized(tmp_path / each, **keys) / "model.safetensors" for each in ("tuned", "twin"))
    assert ours.read_bytes() == twins.read_bytes()


@pytest.mark.parametrize("keys", [{}, PISSA])
def test_nothing_private_ships(tmp_path, tiny, quantized, keys):
    base = shutil.copytree(tiny(), tmp_path / "base")
    train(base, tuned := tmp_path / "tuned", **Q, **keys)
    for folder in (base, tuned):
        for name in (".env", "train.jsonl", "train.py", "training_args.bin", "logs/run.txt", "wandb/config.yaml"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("private")
    assert str(base) in (tuned / "README.md").read_text()
    shipped = {path.name: path.read_bytes() for path in quantized(tuned).rglob("*")}
    assert "tokenizer.json" in shipped
    assert not [name for name, each in shipped.items() if each == b"private" or str(tmp_path).encode() in each]


def test_the_fine_tunes_config_wins_but_for_how_it_was_loaded(tmp_path, tiny):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(), rope_parameters=rope, eos_token_id=7)
    expected = logits(train(tiny(), tuned := tmp_path / "tuned", model, **Q))
    model.config.save_pretrained(tuned)
    edit(tuned / "config.json", quantization_config={"load_in_4bit": True}, use_cache=False, dtype="float16")
    merged = merged_model(tuned, tmp_path / "merged")
    assert relative_error(logits(merged), expected) < 2e-5
    assert (merged.config.eos_token_id, merged.config.use_cache, merged.dtype) == (7, True, torch.float32)


def test_the_fine_tunes_processor_and_template_win(tmp_path, tiny):
    base = shutil.copytree(tiny("gemma3"), tmp_path / "base")
    train(base, tuned := tmp_path / "tuned", **Q)
    images = {"image_processor_type": "Gemma3ImageProcessor", "image_mean": [0.1] * 3}
    (base / "processor_config.json").write_text(json.dumps({"image_seq_length": 4, "image_processor": images}))
    (base / "chat_template.json").write_text('{"chat_template": "base"}')
    (tuned / "preprocessor_config.json").write_text(json.dumps(images | {"image_mean": [0.9] * 3}))
    (tuned / "chat_template.jinja").write_text("tuned")
    source = open_source(tuned)
    settings = transformers.ProcessorMixin.get_processor_dict(source.folder)[0]
    assert (settings["image_seq_length"], settings["chat_template"]) == (4, "tuned")
    assert transformers.ImageProcessingMixin.get_image_processor_dict(source.folder)[0]["image_mean"] == [0.9] * 3


def test_the_plan_counts_the_adapters_tensors(ptq, tmp_path, tiny):
    train(tiny(), tmp_path / "tuned", target_modules="all-linear")
    printed = " ".join(ptq("quantize", "tuned", "--dry-run").out.split())
    assert printed.count("part of the adapter") == 1 and "part of the adapter, merged (28)" in printed


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_are_merged_as_they_are_read_in_any_slices(tmp_path, tiny, family):
    train(tiny(family), tmp_path / "tuned", **Q, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    source = open_source(tmp_path / "tuned")
    assert "merged into 6 layers" in str(source.notes)
    tensor = max((each for name, each in source.tensors.items() if "experts" in name), key=lambda each: each.size)
    assert np.array_equal(tensor.read_flat(1_001, tensor.size - 2_000), tensor.read().ravel()[1_001:-999])


def test_peft_merges_a_new_head_and_vocabulary(tmp_path, tiny, quantized):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=5)
    keys = {"task_type": "SEQ_CLS", "trainable_token_indices": [3, 98], "vocabulary": 100}
    expected = logits(train(tiny(), tuned := tmp_path / "tuned", model, **Q, **keys))
    assert relative_error(logits(merged_model(tuned, tmp_path / "merged")), expected) < 2e-5
    ptq_cli.verify(release := quantized(tuned), against=tuned)
    assert "merged it in memory" in str(read_json(release / "ptq_manifest.json")["notes"])


def test_a_base_that_peft_cannot_hold_is_the_machines_fault(tmp_path, tiny, monkeypatch):
    train(tiny(), tmp_path / "tuned", **Q, **PISSA)
    monkeypatch.setattr("ptq_cli.adapters.with_peft.free_memory", lambda: 1000)
    with pytest.raises(MachineError, match=r"pissa is merged in memory.*larger machine"):
        open_source(tmp_path / "tuned")
