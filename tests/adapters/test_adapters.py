"""Merged adapters, against peft running the same adapter unmerged."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, read_json, relative_error, save, tiny_model

import ptq_cli
from ptq_cli import CheckError, InputError
from ptq_cli.adapters import views
from ptq_cli.adapters.open import open_source
from ptq_cli.base.arrays import to_torch
from ptq_cli.base.files import sha256

pytestmark = pytest.mark.filterwarnings("ignore")
Q = {"target_modules": ["q_proj"]}
TIED = {"tie_word_embeddings": True}
BOTH = ["embed_tokens", "lm_head"]


def train(base, folder, model=None, vocabulary=None, **keys):
    """Saves an adapter whose every trainable tensor has moved, and gives the model as peft runs it."""
    model = model or load_in_transformers(base)
    model.name_or_path = str(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | keys))
    for seed, parameter in enumerate(each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * randn(*parameter.shape, seed=seed)
    model.save_pretrained(folder)
    return model.eval()


def merged_model(source, folder):
    checkpoint = open_source(source)
    save(folder / "model.safetensors", {name: to_torch(tensor.read()) for name, tensor in checkpoint.tensors.items()})
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    return load_in_transformers(folder)


def edit(path, **keys):
    path.write_text(json.dumps(read_json(path) | keys))


@pytest.fixture
def adapter(tmp_path, tiny):
    train(tiny(), tmp_path / "tuned", **Q)
    return tmp_path / "tuned"


CASES = {
    "patterns": (
        "llama",
        {},
        {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}},
    ),
    "rslora": ("llama", {}, Q | {"use_rslora": True}),
    "dora": ("llama", {}, {"target_modules": ["k_proj", *BOTH], "use_dora": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head", "wpe"], "use_dora": True}),
    "biases": ("qwen2", {}, Q | {"bias": "all", "lora_bias": True}),
    "convolution": ("resnet", {}, {"target_modules": ["convolution"], "use_dora": True}),
    "saved norms": ("llama", {}, Q | {"modules_to_save": ["input_layernorm"]}),
    "tied, on the embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, saved head": ("llama", TIED, Q | {"modules_to_save": ["lm_head"]}),
    "tied, kept so": ("llama", TIED, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied LoRA, kept so": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": ("llama", {}, Q | {"vocabulary": 100}),
    "resized and saved": ("llama", TIED, Q | {"vocabulary": 100, "modules_to_save": BOTH}),
    "resized and targeted": ("llama", TIED, {"target_modules": ["embed_tokens"], "vocabulary": 100}),
    "renamed": ("llava", {}, {"target_modules": ["q_proj", "lm_head"]}),
    "renamed and tied": ("gemma3", {}, {"target_modules": ["q_proj", "lm_head"]}),
    "tied bias": ("roberta", {}, {"target_modules": ["query", "decoder"]}),
    "encoder and decoder": ("t5", {}, {"target_modules": ["q", "v"], "task_type": "SEQ_2_SEQ_LM"}),
    "experts": ("mixtral", {}, Q),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_is_the_one_that_peft_runs(tmp_path, tiny, case):
    family, settings, keys = CASES[case]
    base = tiny(family, **settings)
    expected = logits(train(base, tmp_path / "tuned", **keys))
    model = merged_model(tmp_path / "tuned", tmp_path / "merged")
    assert relative_error(logits(model), expected) < 2e-5
    assert relative_error(logits(load_in_transformers(base))[..., :96], expected[..., :96]) > 1e-3
    if case in ("tied, kept so", "tied LoRA, kept so"):
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("family", "auto", "keys"),
    [
        ("llama", "SequenceClassification", Q | {"task_type": "SEQ_CLS"}),
        ("roberta", "SequenceClassification", {"target_modules": ["query"], "task_type": "SEQ_CLS"}),
        ("bert", "TokenClassification", {"target_modules": ["query"], "task_type": "TOKEN_CLS"}),
        ("vit", "ImageClassification", {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    ],
)
def test_a_new_head(tmp_path, tiny, quantized, family, auto, keys):
    loader = getattr(transformers, f"AutoModelFor{auto}")
    model = loader.from_pretrained(tiny(family), num_labels=5, ignore_mismatched_sizes=True)
    expected = logits(train(tiny(family), tmp_path / "tuned", model, **keys))
    assert relative_error(logits(merged_model(tmp_path / "tuned", tmp_path / "merged")), expected) < 2e-5
    release = quantized(tmp_path / "tuned")
    ptq_cli.verify(release, against=tmp_path / "tuned")
    assert relative_error(logits(load_in_transformers(release)), expected) < 0.05


def test_a_base_saved_without_its_prefix(tmp_path):
    tiny_model("gpt2").transformer.save_pretrained(base := tmp_path / "base")
    edit(base / "config.json", architectures=["GPT2LMHeadModel"])
    expected = logits(train(base, tmp_path / "tuned", target_modules=["c_proj", "lm_head"]))
    assert relative_error(logits(merged_model(tmp_path / "tuned", tmp_path / "merged")), expected) < 2e-5


@pytest.mark.parametrize("keys", [{}, {"method": "gptq", "scheme": "w4a16"}], ids=["no data", "gptq"])
def test_every_command_sees_the_merged_model(ptq, tmp_path, tiny, adapter, quantized, calibration, keys):
    beside = shutil.copytree(adapter, shutil.copytree(tiny(), tmp_path / "beside"), dirs_exist_ok=True)
    edit(beside / "adapter_config.json", base_model_name_or_path="/no/such/base")
    twin = shutil.copytree(tiny(), tmp_path / "twin")
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(beside))
    assert relative_error(logits(merged_model(beside, twin)), expected) < 2e-5
    keys = keys and keys | {"calibration": calibration}
    weights = (quantized(twin, **keys) / "model.safetensors").read_bytes()
    for source in (beside, adapter / "adapter_model.safetensors"):
        release = quantized(source, **keys)
        assert (release / "model.safetensors").read_bytes() == weights
        assert not list(release.glob("adapter*"))
        manifest = read_json(release / "ptq_manifest.json")
        assert {*manifest["source"]["files"]} == {
            *("model.safetensors", "config.json", "adapter_config.json", "adapter_model.safetensors")
        }
        assert load_file(adapter / "adapter_model.safetensors").keys() < manifest["tensors"].keys()
        assert "merged into 2 layers" in str(manifest["notes"])
        assert str(tmp_path.parent) not in str(manifest)
    gates = {"max_kl": 0.01, "data": calibration["data"], "seq_len": 32, "samples": 2}
    ptq_cli.verify(release, against=adapter, gates=gates)
    with pytest.raises(CheckError):
        ptq_cli.verify(release, against=tiny())
    assert ptq("inspect", adapter, "--json").json["tensors"] == ptq("inspect", twin, "--json").json["tensors"]
    assert ptq("export", release, "--to", "float", "-o", "float").code == 0


def test_no_value_depends_on_how_a_tensor_is_sliced(tmp_path, tiny, monkeypatch):
    train(tiny(dtype=torch.bfloat16), tmp_path / "tuned", target_modules=BOTH, use_dora=True)
    names = ("lm_head.weight", "model.embed_tokens.weight")
    whole = {name: open_source(tmp_path / "tuned").tensors[name].read().ravel() for name in names}
    monkeypatch.setattr(views, "_BAND", 1000)
    for name in names:
        tensor = open_source(tmp_path / "tuned").tensors[name]
        assert tensor.dtype == "BF16"
        assert np.array_equal(tensor.read_flat(1_001, 11_287), whole[name][1_001:])


def test_an_fp8_base(tmp_path, tiny, adapter, quantized):
    fp8 = quantized(tiny(), scheme="fp8-dynamic")
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(fp8))
    base = merged_model(adapter, tmp_path / "merged")
    decoded = tiny_model()
    decoded.load_state_dict(ptq_cli.load(fp8, dtype=torch.float32).state_dict())
    assert relative_error(logits(base), logits(peft.PeftModel.from_pretrained(decoded, adapter))) < 2e-5
    ptq_cli.verify(quantized(adapter), against=adapter)


def test_a_relative_base_and_one_on_the_hub(tmp_path, tiny, adapter, monkeypatch):
    monkeypatch.chdir(tmp_path)  # from which the path leads nowhere
    shutil.copytree(tiny(), tmp_path / "base")
    edit(adapter / "adapter_config.json", base_model_name_or_path="../base")
    assert open_source(adapter).files["model.safetensors"].resolve() == tmp_path / "base" / "model.safetensors"
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or tiny()
    )
    edit(adapter / "adapter_config.json", base_model_name_or_path="owner/model", revision="v2")
    assert open_source(adapter).name == "tuned"
    assert asked == [("owner/model", "v2")]


def test_the_adapters_tokenizer_takes_the_place_of_the_bases(tmp_path, tiny, adapter, quantized):
    base = shutil.copytree(tiny(), tmp_path / "base")
    (base / "special_tokens_map.json").write_text('{"eos_token": "w1"}')
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(), eos_token="w7", chat_template="tuned")
    tokenizer.save_pretrained(adapter)
    found = transformers.AutoTokenizer.from_pretrained(release := quantized(adapter))
    assert (found.eos_token, found.chat_template) == ("w7", "tuned")
    assert {"special_tokens_map.json", "generation_config.json"} & {path.name for path in release.iterdir()} == {
        "generation_config.json"
    }


def test_merging_imports_no_torch(tmp_path, adapter):
    code = f"import ptq_cli, sys; ptq_cli.quantize({str(adapter)!r}, 'out', device='cpu'); "
    code += "assert not {'torch', 'transformers', 'peft'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING.*on top"),
        ({"peft_type": "IA3"}, "which peft .* does not know"),
        ({"peft_type": "NEXT_YEARS"}, "peft cannot merge.*NEXT_YEARS"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga.*path_initial_model"),
        ({"alora_invocation_tokens": [5]}, "only after certain tokens"),
        ({"layer_replication": [[0, 1]]}, r"no place for .*layers\.1"),
        ({"use_next_years_trick": True}, "use_next_years_trick"),
        ({"r": 8}, "at rank 8"),
        ({"r": 0}, "bad r"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
        ({"use_dora": True}, "not a whole DoRA layer"),
        ({"target_modules": ["v_proj"]}, "leaves it out"),
        ({"task_type": "SEQ_CLS"}, r"neither holds score\.weight"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base, the adapter's base, does not exist"),
    ],
)
def test_a_config_that_cannot_be_merged_is_refused(adapter, keys, message):
    edit(adapter / "adapter_config.json", **keys)
    with pytest.raises(InputError, match=message):
        open_source(adapter)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("v_head.weight", (1, 128), "has no layer"),
        ("model.layers.0.self_attn.q_proj.lora_E", (4, 1), "has no layer"),
        ("model.layers.0.self_attn.q_proj.lora_B.bias", (128,), "which has none"),
        ("model.norm.weight", (64,), "does not fit"),
        ("model.embed_tokens.weight", (100, 128), r"does not hold lm_head\.weight"),
    ],
)
def test_no_tensor_is_left_unused(adapter, name, shape, message):
    file = adapter / "adapter_model.safetensors"
    save(file, load_file(file) | {f"base_model.model.{name}": randn(*shape)})
    with pytest.raises(InputError, match=message):
        open_source(adapter)


def test_incomplete_adapters_and_bases_that_cannot_take_one(tmp_path, tiny, adapter, quantized):
    with pytest.raises(InputError, match="LoRA adapter and no model"):
        quantized(load_file(adapter / "adapter_model.safetensors"))
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(quantized(tiny())))
    with pytest.raises(InputError, match="already quantized"):
        open_source(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="never unpickles"):
        open_source(adapter)
    train(tiny("t5"), tmp_path / "t5", target_modules=["lm_head"])
    with pytest.raises(InputError, match="cannot hold them apart"):
        open_source(tmp_path / "t5")


def test_an_old_release_with_a_copied_config_opens_and_fails_verification(ptq, tiny, adapter, quantized):
    release = quantized(tiny())
    copied = shutil.copy(adapter / "adapter_config.json", release / "adapter_config.json")
    record = {"adapter_config.json": {"sha256": sha256(copied), "bytes": copied.stat().st_size}}
    edit(release / "ptq_manifest.json", files=read_json(release / "ptq_manifest.json")["files"] | record)
    assert ptq("inspect", release).code == 0
    assert "lacks its source's adapter" in ptq("export", release, "--to", "float", "-o", "float").err
    with pytest.raises(CheckError, match="not merged"):
        ptq_cli.verify(release)
