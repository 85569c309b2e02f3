"""Exports tiny models to MLX, and holds their logits in mlx-lm against the release's.

`python tests/mlx_sweep.py [FAMILY ...]` does so for every family of mlx-lm, under each setting of its config.
"""

import copy
import inspect
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import families
import mlx.core as mx
import mlx_lm.models
import numpy as np
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import MODEL_REMAPPING, _get_classes
from support import relative_error, save_tokenizer

import ptq_cli
from ptq_cli.base.progress import Progress
from ptq_cli.models.architecture import quietly
from ptq_cli.pipeline.export import export
from ptq_cli.targets.mlx.config import config_objections, model_objections, spelt_out
from ptq_cli.targets.mlx.families import FAMILIES

_MODULES = Path(mlx_lm.models.__file__).parent.glob("*.py")
IN_MLX = sorted({each.stem for each in _MODULES if "\nclass Model(" in each.read_text()} | MODEL_REMAPPING.keys())
TOKENS = torch.randint(5, 100, (1, 24), generator=torch.Generator().manual_seed(0))
POSITIONS = 64
TOLERANCE = 2e-3  # mlx-lm swaps GELU and its tanh form freely
SAME = "The release's logits"

_SCALED = {"factor": 4.0, "original_max_position_embeddings": POSITIONS // 4}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 8.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0} | _SCALED,
    "yarn": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.5} | _SCALED,
    "yarn with mscale": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.7} | _SCALED,
    "yarn with attention_factor": {"rope_type": "yarn", "attention_factor": 1.5} | _SCALED,
    "yarn, not truncated": {"rope_type": "yarn", "truncate": False} | _SCALED,
    "longrope": {"rope_type": "longrope", "short_factor": 4.0, "long_factor": 4.0} | _SCALED,
    "longrope with short factors": {"rope_type": "longrope", "short_factor": 1.5, "long_factor": 4.0} | _SCALED,
}
_ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_BASES = {
    "deepseek_v2": {"n_group": 2, "topk_group": 1},
    "gpt_neox": {"intermediate_size": 4 * families.WIDTH},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "phi3": {"original_max_position_embeddings": POSITIONS // 4},
} | dict.fromkeys(("cohere2", "gemma3_text"), _ALTERNATING)
_ROPE_NAMES = ("rope_theta", "rope_scaling", "partial_rotary_factor")
# Keys that do not reach a model's logits, or that any model has to read for its tensors to fit.
_IDLE = re.compile(
    r".*(drop(out)?(_\w+)?|_ids?|_coef|jitter(_noise)?|_version|_token_index)|(output|return|summary|init|use_cache|_).*"
    r"|model_type|architectures|dtype|id2label|label2id|problem_type|is_encoder_decoder|chunk_size_feed_forward"
    r"|pretraining_tp|(max_position_embedding|n_position|num_hidden_layer|num_attention_head)s|n_layer|n_head|n_embd"
    r"|hidden_size|vocab_size|rope_parameters|num_logits_to_keep|use_mamba_kernels|time_step_(min|max|floor)"
)
# The first pattern that matches a whole key gives its other value.
_OTHERS = {
    r".*(_eps|epsilon)": lambda _: 0.1,
    r".*(softcap(ping)?|soft_cap|clip_qkv|swiglu_limit)": lambda _: 0.5,
    r"(hidden|mlp_hidden|mamba_hidden)_act(ivation)?|activation(_function)?": lambda v: (
        "silu" if v == "relu" else "relu"
    ),
    r"sliding_window|attention_window_size|attention_chunk_size": lambda _: 6,
    r"head_dim": lambda _: 2 * families.HEAD,
    r"num_key_value_heads": lambda value: 1 + (value == 1),
    r"q_lora_rank": lambda value: None if value else 32,
    r"mlp_layer_types": lambda value: value[::-1] if "dense" in value else ["dense", *value[1:]],
    r"use_bidirectional_attention": lambda _: True,
    r"time_step_limit": lambda _: [0.5, 0.6],
    r"position_embedding_type": lambda _: "rope",
    r"n_inner|moe_latent_size": lambda _: 96,
    r"mlp_only_layers": lambda _: [0],
    r"topk_method": lambda value: "group_limited_greedy" if value == "greedy" else value,
}


def base_config(family):
    """The tiny config of a family, as a dictionary."""
    config = families.tiny_config(family).to_dict()
    config |= {"max_position_embeddings": POSITIONS} if "max_position_embeddings" in config else {}
    config |= {"sliding_window": POSITIONS} if config.get("sliding_window") else {}
    config |= _BASES.get(family, {})
    return with_rope(config, {}, "")


def with_rope(config, keys, layer_type="full_attention"):
    """The config with further rope parameters, for that type of layer if each has its own."""
    config = copy.deepcopy(config)
    given = config.get("rope_parameters") or {}
    if rope := given if "rope_type" in given else given.get(layer_type):
        kept = {
            key: rope[key] for key in ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta") if key in rope
        }
        kept |= {"original_max_position_embeddings": POSITIONS // 4} if "llama_4_scaling_beta" in rope else {}
        size = config.get("qk_rope_head_dim") or families.HEAD * rope.get("partial_rotary_factor", 1)
        keys = {
            key: [value] * int(size // 2) if key[:5] in ("short", "long_") else value for key, value in keys.items()
        }
        rope.clear()
        rope |= {"rope_type": "default"} | kept | keys
    return config


def _other(key, value):
    if rule := next((rule for pattern, rule in _OTHERS.items() if re.fullmatch(pattern, key)), None):
        return rule(value)
    match value:
        case bool():
            return not value
        case float():
            return 1.5 * value + 0.25
        case int():
            return value + (32 if value >= 32 else value or 1)
        case list():
            return value[::-1] if value != value[::-1] else [1 - each if each in (0, 1) else each for each in value]
    return value


def changes(config):
    """For each setting of a config, a function that gives a config another value of it."""
    # transformers may follow a key that its config does not declare, and mlx-lm one that transformers passes over.
    own = inspect.signature(_get_classes(config)[1]).parameters
    config = (
        {"head_dim": None}
        | {key: each.default for key, each in own.items() if key not in _ROPE_NAMES and each.default is not each.empty}
        | config
    )
    others = {key: {key: _other(key, value)} for key, value in config.items() if not _IDLE.fullmatch(key)}
    if "use_sliding_window" in others:
        others["sliding_window"] = {
            "sliding_window": 6,
            "use_sliding_window": True,
            "max_window_layers": 1,
            "layer_types": None,
        }
    elif "layer_types" in others and "sliding_attention" in (config["layer_types"] or ()):
        others["layer_types"] |= {"sliding_window": 6, "layer_types": config["layer_types"][::-1]}
    if set(config.get("layer_types") or ["full_attention"]) == {"full_attention"} and "layer_types" in config:
        others["layer_types"] = _ALTERNATING | {"sliding_window": 6, "use_sliding_window": True}
    found = {key: lambda each, own=own: each | own for key, own in others.items() if own[key] != config[key]}
    if rope := config.get("rope_parameters"):

        def put(layer_type, **keys):
            def change(each):
                given = (each := copy.deepcopy(each))["rope_parameters"]
                given.get(layer_type, given).update(keys)
                return each | {key: keys[key] for key in keys.keys() & each.keys()}

            return change

        share = 0.5 if rope.get("partial_rotary_factor", 1) == 1 else 1.0
        found["rope_theta"] = put("full_attention", rope_theta=50.0)
        found["partial_rotary_factor"] = put("full_attention", partial_rotary_factor=share)
        if "sliding_attention" in rope:
            found["sliding rope_theta"] = put("sliding_attention", rope_theta=7.0)
            found["sliding rope_type"] = put("sliding_attention", **ROPES["linear"])
    return found


def rope_configs(config):
    for name, keys in ROPES.items() if config.get("rope_parameters") else ():
        # Dynamic scaling begins past the model's length.
        yield name, with_rope(config, keys) | ({"max_position_embeddings": 16} if name == "dynamic" else {})


@torch.no_grad()
def built(config):
    """A model in which every parameter matters, or None if transformers cannot run that config."""
    torch.manual_seed(0)
    try:
        read = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
        model = transformers.AutoModelForCausalLM.from_config(read, attn_implementation="eager").float().eval()
        biases = [each for name, each in model.named_buffers() if name.endswith("bias") and each.ndim == 1]
        for each in (*model.parameters(), *biases):
            each += torch.randn_like(each) * (0.1 if each.ndim > 1 else 0.2)
        model(TOKENS, use_cache=False)
    except Exception:
        return None
    return model


def in_mlx(folder):
    """The logits of a prompt and of one more step, as mlx-lm generates."""
    model, _ = mlx_lm.load(str(folder))
    cache, tokens = make_prompt_cache(model), mx.array(TOKENS.numpy())
    is_dynamic = '"dynamic"' in (folder / "config.json").read_text()  # whose cached keys depend on the prompt's length
    parts = [tokens] if is_dynamic else [tokens[:, :-1], tokens[:, -1:]]
    return torch.cat([torch.tensor(np.array(model(each, cache=cache).astype(mx.float32))) for each in parts], 1)


@torch.no_grad()
def outcome(model, **keys):
    """`SAME`, "Refused: ..." or "FAILED: ...", for a model or its folder."""
    with tempfile.TemporaryDirectory() as name:
        source, release, exported = (Path(name) / each for each in ("source", "release", "mlx"))
        if not isinstance(model, Path):
            model.save_pretrained(source)
        save_tokenizer(source := model if isinstance(model, Path) else source)
        recipe = ptq_cli.Recipe(scheme="w4a16", method="mse", target="mlx", **keys)
        try:
            ptq_cli.quantize(source, release, recipe, device="cpu", threads=1)
        except ptq_cli.InputError as error:
            return f"Refused: {error}"
        try:
            export(str(release), "mlx", exported, Progress(), embeddings="float")
            expected = ptq_cli.load(release)
            expected.set_attn_implementation("eager")  # the others may lack soft caps
            error = relative_error(in_mlx(exported), expected(TOKENS, use_cache=False).logits)
        except Exception as failure:
            return f"FAILED: {failure!r:.300}"
        return SAME if error < TOLERANCE else f"FAILED: an error of {error:.2g}"


def _refusal(config):
    try:
        return next((f"Refused: {each}" for each in config_objections(spelt_out(SimpleNamespace(config=config)))), None)
    except Exception:
        return "Not a config that transformers takes"


def _together(base, tried):
    """Yields each change's outcome. They are tried at once, and in halves where that does not give `SAME`."""
    config = base
    for change in tried.values():
        config = change(config)
    found = _refusal(config) or (outcome(model) if (model := built(config)) else "Not a config that transformers takes")
    if found == SAME or len(tried) <= 1:
        yield from ((name, found) for name in tried)
        return
    items = list(tried.items())
    halves = [each for half in (items[::2], items[1::2]) for each in _together(base, dict(half))]
    yield from halves
    if found.startswith("FAILED") and not any(each.startswith("FAILED") for _, each in halves):
        yield " and ".join(tried), found


def outcomes(family, ropes=tuple(ROPES)):
    """Yields the name and the outcome of each case of a family."""
    if family not in FAMILIES:
        config = {"model_type": family, "architectures": ["ForCausalLM"]}
        yield "any", f"Refused: {next(model_objections(SimpleNamespace(config=config), []))}"
        return
    base = base_config(family)
    yield "plain", outcome(built(base))
    found = changes(base)
    refusals = {name: refusal for name, change in found.items() if (refusal := _refusal(change(base)))}
    yield from refusals.items()
    yield from _together(base, {name: change for name, change in found.items() if name not in refusals})
    for name, config in rope_configs(base):
        yield from _together(config, {name: lambda each: each}) if name in ropes else ()


def main(names):
    torch.set_num_threads(1)
    counts = Counter()
    for family in names or IN_MLX:
        with quietly():
            found = dict(outcomes(family))
        counts.update(own := Counter(each.partition(":")[0] for each in found.values()))
        print(family, dict(own), {name: each for name, each in found.items() if "FAILED" in each} or "", flush=True)
    print(dict(counts))
    return counts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
