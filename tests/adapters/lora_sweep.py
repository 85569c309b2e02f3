"""Adapters merged by ptq against the same in peft, over all of LoraConfig's options and peft's other methods.

    cd tests && python -m adapters.lora_sweep [PATTERN]

runs every case whose name matches, and exits 1 if any is wrong. test_sweep.py runs a sample.
"""

import itertools
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import families
import peft
import torch
import transformers
from peft.tuners import lora
from support import load_in_transformers, logits, model_inputs, randn, relative_error, save, tiny_model

import ptq_cli
from ptq_cli.adapters.open import open_source
from ptq_cli.base.arrays import to_torch

# For each family: its settings, its usual targets, its embedding, its head and a norm.
_LLAMA = ["q_proj", "down_proj"], "embed_tokens", "lm_head", "input_layernorm"
_MIXTURE = ["q_proj", "gate_proj", "up_proj", "down_proj"], *_LLAMA[1:]
MODELS = {
    "llama": ("llama", {}, *_LLAMA),
    "tied": ("qwen2", {"tie_word_embeddings": True}, *_LLAMA),
    "gpt2": ("gpt2", {}, ["c_attn", "c_proj"], "wte", "lm_head", "ln_1"),
    "gemma3": ("gemma3", {}, *_LLAMA),
    "roberta": ("roberta", {}, ["query", "value"], "word_embeddings", "decoder", "layer_norm"),
    "t5": ("t5", {}, ["q", "wo"], "shared", "lm_head", "final_layer_norm"),
    "resnet": ("resnet", {}, ["convolution"], "convolution", "classifier.1", "classifier"),
    "mixtral": ("mixtral", {}, ["q_proj", "gate", "w1", "w2", "w3"], *_LLAMA[1:]),
    "qwen3_moe": ("qwen3_moe", {}, *_MIXTURE),
    "deepseek_v3": ("deepseek_v3", {}, ["o_proj", "gate_proj", "up_proj", "down_proj"], *_LLAMA[1:]),
    "gpt_oss": ("gpt_oss", {}, ["q_proj"], *_LLAMA[1:]),
    "granitemoe": ("granitemoe", {}, ["q_proj"], *_LLAMA[1:]),
}
_STARTS = (False, "gaussian", "olora", "pissa", "pissa_niter_4", "orthogonal", "mica", "nora")


def options(targets, embedding, head, norm):
    """Settings by their names. Each name begins with the option that it tries."""
    first = targets[0]
    return {
        "r": {"r": 2},
        "lora_alpha": {"lora_alpha": 3},
        "lora_dropout": {"lora_dropout": 0.1},
        "task_type": {"task_type": "CAUSAL_LM"},
        "target_modules=all-linear": {"target_modules": "all-linear"},
        "target_modules=regex": {"target_modules": rf".*\.1\..*({'|'.join(targets)})"},
        "target_modules=embedding": {"target_modules": [first, embedding]},
        "target_modules=head": {"target_modules": [first, head]},
        "target_modules=both": {"target_modules": [embedding, head]},
        "exclude_modules": {"exclude_modules": r".*\.0\..*"},
        "fan_in_fan_out": {"fan_in_fan_out": True},
        "bias=all": {"bias": "all"},
        "bias=lora_only": {"bias": "lora_only"},
        "lora_bias": {"lora_bias": True},
        "use_rslora": {"use_rslora": True},
        "use_dora": {"use_dora": True},
        "modules_to_save=norm": {"modules_to_save": [norm]},
        "modules_to_save=head": {"modules_to_save": [head]},
        "modules_to_save=embedding": {"modules_to_save": [embedding]},
        "ensure_weight_tying=saved": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "ensure_weight_tying=targeted": {"target_modules": [first, embedding], "ensure_weight_tying": True},
        "layers_to_transform": {"layers_to_transform": [1]},
        "layers_pattern": {"layers_to_transform": [0], "layers_pattern": ["layers", "layer", "h", "block"]},
        "rank_pattern": {"rank_pattern": {first: 2, "down_proj": 6}},
        "alpha_pattern": {"alpha_pattern": {rf"1\..*{first}": 5, "down_proj": 30}},
        "trainable_token_indices=list": {"trainable_token_indices": [3, 7, 40]},
        "trainable_token_indices=dict": {"trainable_token_indices": {embedding: [3, 7], head: [7, 9]}},
        "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
        "target_parameters=experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        "target_parameters=one": {"target_modules": [first], "target_parameters": ["experts.gate_up_proj"]},
        "target_parameters=matrix": {"target_modules": [], "target_parameters": [f"{first}.weight"]},
        "target_parameters=head": {"target_modules": [first], "target_parameters": [f"{head}.weight"]},
        **{f"init_lora_weights={start}": {"init_lora_weights": start} for start in _STARTS},
        "eva_config": {"init_lora_weights": "eva", "eva_config": lora.EvaConfig()},
        "loftq_config": {"init_lora_weights": "loftq", "loftq_config": lora.LoftQConfig(loftq_bits=8)},
        "corda_config": {"init_lora_weights": "corda", "corda_config": lora.config.CordaConfig()},
        "astra_config": {"init_lora_weights": "astra", "astra_config": lora.config.AstraConfig()},
        "lora_ga_config": {"init_lora_weights": "lora_ga", "lora_ga_config": lora.config.LoraGAConfig()},
        "velora_config": {"velora_config": lora.config.VeloraConfig(num_groups=4, init_type="random")},
        "monteclora_config": {"monteclora_config": lora.config.MontecloraConfig()},
        "kasa_config": {"kasa_config": lora.config.KasaConfig()},
        "use_bdlora": {"use_bdlora": lora.config.BdLoraConfig(targets[:1], targets[1:], nblocks=2, match_strict=False)},
        "use_qalora": {"use_qalora": True},
        "qalora_group_size": {"qalora_group_size": 8},
        "alora_invocation_tokens": {"alora_invocation_tokens": [10, 11], "task_type": "CAUSAL_LM"},
        "arrow_config": {"arrow_config": lora.config.ArrowConfig()},
        "megatron_config": {"megatron_config": {}},
        "megatron_core": {"megatron_core": "another.core"},
        "runtime_config": {"runtime_config": lora.LoraRuntimeConfig(ephemeral_gpu_offload=True)},
    }


# Each pair of these is tried, on the tied model and on a mixture.
_PAIRED = re.compile(
    r"target_modules=(all|emb|head)|bias=all|lora_bias|use_(rs|do)|modules_to|ensure|\w+a_pattern|rank_|trainable"
    r"|layer_rep|target_parameters=(exp|head)|init_lora_weights=(pissa|olora)$|kasa"
)


def cases():
    """From each case's name to its model, its config's class and that config's keys."""
    found = {}
    for model, (_, _, targets, *names) in MODELS.items():
        usual, tried = {"r": 4, "lora_alpha": 12, "target_modules": targets}, options(targets, *names)
        found |= {f"{model} {name}": (model, peft.LoraConfig, usual | keys) for name, keys in tried.items()}
        for one, other in itertools.combinations(filter(_PAIRED.match, tried), 2):
            if model in ("tied", "mixtral") and not tried[one].keys() & tried[other].keys():
                found[f"{model} {one} {other}"] = (model, peft.LoraConfig, usual | tried[one] | tried[other])
        for name in filter(_PAIRED.match, tried) if model in ("llama", "tied") else ():
            found[f"{model} resized {name}"] = (model, peft.LoraConfig, usual | tried[name] | {"vocabulary": 100})
    for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items():
        keys = {"target_modules": ["q_proj", "o_proj"], "total_step": 9, "num_virtual_tokens": 2}
        keys |= {"feedforward_modules": [], "task_type": "CAUSAL_LM", "block_size": 32, "n_frequency": 99}
        keys |= {"vector_length": 32, "token_indices": [3, 7], "adapter_len": 2, "adapter_layers": 1}
        keys = {key: value for key, value in keys.items() if key in config.__dataclass_fields__}
        keys |= {"target_modules": ["embed_tokens"]} if "token_indices" in keys else {}
        keys |= {"target_modules": "self_attn"} if "adapter_len" in keys else {}
        found[f"llama peft_type={kind.value}"] = ("llama", config, keys)
    return found


def _prepare(model, config):
    """Shows the data to the starts that need it."""
    start = getattr(config, "init_lora_weights", None)

    @torch.no_grad()
    def run():
        for row in range(2):  # CorDA takes one at a time
            model(**{key: each[row : row + 1] for key, each in model_inputs(model).items()})

    if start == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: model(**model_inputs(model)).logits.square().mean().backward())
    elif start in ("corda", "astra"):
        getattr(getattr(lora, start), f"preprocess_{start}")(model, config, run_model=run)


def _load(base, vocabulary, new_rows=None):
    model = load_in_transformers(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()) if vocabulary and new_rows else ():
        table.weight.data[96:] = new_rows
    return model


def _train(model, folder, config):
    """Saves an adapter whose every trainable tensor has moved, and gives the trained model."""
    torch.manual_seed(1)
    _prepare(model, config)
    model = peft.get_peft_model(model, config)
    for seed, parameter in enumerate(each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * randn(*parameter.shape or [1], seed=seed).reshape(parameter.shape)
    model.save_pretrained(folder)
    return model.eval()


def _attempt(action):
    try:
        return action()
    except Exception:
        return None


def _agree(found, expected, tolerance=1e-4):
    return found is not None and found.shape == expected.shape and relative_error(found, expected) < tolerance


def judge(case, root, *, also_quantizes=False):
    """What became of a case, in a few words. They begin with WRONG if ptq is at fault."""
    model, config, keys = case
    base, folder = root / model, Path(tempfile.mkdtemp(dir=root))
    if not base.exists():
        tiny_model(MODELS[model][0], **MODELS[model][1]).save_pretrained(base)
    load = partial(_load, base, (keys := dict(keys)).pop("vocabulary", None))
    trained = _attempt(lambda: logits(_train(load(), folder / "tuned", config(**keys))))
    if trained is None or not trained.isfinite().all():
        return "peft cannot make it"
    # Rows that the adapter does not hold are not the trained ones, though no logit here may depend on them.
    loaded = _attempt(lambda: peft.PeftModel.from_pretrained(load(torch.nan), folder / "tuned").eval())
    theirs = _attempt(lambda: loaded.merge_and_unload())
    _attempt(lambda: theirs.save_pretrained(folder / "theirs"))
    peft_is_right = _agree(_attempt(lambda: logits(load_in_transformers(folder / "theirs"))), trained)
    peft_is_right = peft_is_right and all(each.isfinite().all() for each in theirs.parameters())
    try:
        merged = open_source(folder / "tuned")
        if also_quantizes:
            ptq_cli.quantize(folder / "tuned", folder / "release", device="cpu")
    except ptq_cli.InputError as error:
        return f"WRONG: refused ({error})" if peft_is_right else "refused, and peft's merge fails or is another model"
    found = logits(ours := load_in_transformers(_saved(merged, folder / "ours")))
    state = ours.state_dict()
    released = ptq_cli.load(folder / "release").state_dict() if also_quantizes else state
    if not all((released[key] - each).double().norm() <= 0.02 * each.double().norm() for key, each in state.items()):
        return "WRONG: the release is not the merged model"
    if peft_is_right:
        if differing := [
            k for k, each in theirs.state_dict().items() if not torch.allclose(state[k], each, 1e-4, 2e-5)
        ]:
            return f"WRONG: other weights than peft's in {differing[0]}"
        return "the weights of peft's merge"
    if _agree(found, trained):
        return "the trained model, which peft's merge is not"
    return f"WRONG: not the trained model ({relative_error(found, trained):.1e})"


def judge_mixture(family, root):
    """As `judge`, for LoRA on all the stacked experts of one of transformers' families."""
    model = _attempt(lambda: families.build(family))
    stacks = [name for name, each in model.named_parameters() if each.ndim == 3 and "expert" in name] if model else []
    if not stacks:
        return "no stacked experts"
    if set(stacks) & {name for pair in model.all_tied_weights_keys.items() for name in pair}:
        return "tied experts, which ptq refuses to part"
    model.save_pretrained(root / "base")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=[], target_parameters=stacks)
    load = type(model).from_pretrained
    theirs = _attempt(lambda: _train(load(root / "base"), root / "tuned", config).merge_and_unload().state_dict())
    if theirs is None:
        return "peft cannot make it"
    merged = open_source(root / "tuned")
    state = load(_saved(merged, root / "ours")).state_dict()
    if differing := [key for key in stacks if not torch.allclose(state[key], theirs[key], 1e-4, 2e-5)]:
        return f"WRONG: other weights than peft's in {differing[0]}"
    return "the weights of peft's merge" + ", by peft" * ("in memory" in str(merged.notes))


def _saved(checkpoint, folder):
    save(folder / "model.safetensors", {name: to_torch(each.read()) for name, each in checkpoint.tensors.items()})
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    return folder


def main(pattern=""):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    judges = {name: partial(judge, case, also_quantizes=name.count(" ") == 1) for name, case in cases().items()}
    for family in families.CLASSES:
        if "expert" in str(_attempt(partial(families.tiny_config, family))):
            judges[f"mixture {family}"] = partial(judge_mixture, family)
    for name, run in judges.items():
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as root:
                try:
                    outcome = run(Path(root))
                except Exception as error:
                    outcome = f"WRONG: {error!r:.300}"
            print(f"{name}: {outcome}", flush=True)
            counts[outcome.partition(":")[0]] += 1
    print(*(f"{count:5} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
