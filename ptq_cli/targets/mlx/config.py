"""A model's config as mlx-lm reads it, and the settings that mlx-lm would pass over in silence."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.usage import predicts_text
from ptq_cli.plan.plan import Weight
from ptq_cli.release.config import plain_config
from ptq_cli.targets.mlx.families import FAMILIES

SPLIT_BY_MLX = ".kv_b_proj.weight"
_PREFIXES = ("model.", "transformer.", "backbone.", "gpt_neox.", "lm_head.", "embed_out.")
# What mlx-lm reads of each kind of rope scaling.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "longrope": ("long_factor",),
}
_ANY_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"}
_ANY_ROPE_KEYS |= {"max_position_embeddings", "original_max_position_embeddings"}


def model_objections(checkpoint: Checkpoint, layers: Sequence[Weight]) -> Iterator[str]:
    """Half-sentences on why mlx-lm would not load this model, or would compute something else."""
    config = checkpoint.config or {}
    if not predicts_text(config):
        yield "mlx-lm runs only causal language models"
    elif str(name := config.get("model_type")) not in FAMILIES:
        yield f"mlx-lm has no {name} that is known to compute what transformers does"
    elif stray := [each.name for each in layers if not each.name.startswith(_PREFIXES)]:
        yield f"mlx-lm needs tensors under the names of a model with a head, and {stray[0]} is not"
    else:
        try:
            yield from config_objections(spelt_out(checkpoint))
        except InputError as error:
            yield str(error)


def spelt_out(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config with transformers' defaults, which are not always mlx-lm's, and each key under all of its names."""
    from ptq_cli.models.architecture import model_class, quietly

    with quietly():
        _, read = model_class(checkpoint, ModelCode())
    full = plain_config(json.loads(read.to_json_string(use_diff=False)))
    return {alias: full[key] for alias, key in read.attribute_map.items() if key in full} | full


def mlx_config(full: dict[str, Any]) -> dict[str, Any]:
    """A config that is spelt out, with the keys from before transformers 5, which are all that most of mlx-lm knows."""
    config, ropes = dict(full), _ropes(full)
    if rope := ropes.get("full_attention") or next(iter(ropes.values()), None):
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        # The tokenizer loads through transformers, which wants the base in there too if layers have their own.
        scaling |= {} if "" in ropes else {"rope_theta": rope["rope_theta"]}
        config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling | {"type": rope["rope_type"]}
    if local := ropes.get("sliding_attention"):
        config["rope_local_base_freq"] = local["rope_theta"]
    if "num_attention_heads" in config and not config.get("head_dim"):
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    family = FAMILIES[full["model_type"]]
    config |= {family.period: _period(full)} if family.period else {}
    config.pop("rope_traditional", None)  # which only mlx-lm would read
    return config | family.keys(config)


def config_objections(full: dict[str, Any]) -> Iterator[str]:
    """Half-sentences on why mlx-lm would not compute what transformers does under a config that is spelt out."""
    family = FAMILIES[name := full["model_type"]]
    for rope in _ropes(full).values():
        if (kind := rope["rope_type"]) == "default":
            continue
        if kind not in family.ropes.split():
            yield f"mlx-lm's {name} does not scale rope by {kind} as transformers does"
        elif key := _unread(rope, full):
            yield f"mlx-lm does not apply the {key} of {kind} as transformers does"
    if family.period and not _period(full):
        yield f"mlx-lm's {name} needs layer_types in which every nth layer has full attention"
    found = settings(mlx_config(full))
    for key, value in family.fixed.items():
        if key in found and found[key] not in (value if isinstance(value, tuple) else (value,)):
            advice = ", so it is right only if max_position_embeddings is no larger" * (key == "sliding_window")
            yield f"mlx-lm's {name} does not follow {key} = {json.dumps(found[key])} in config.json{advice}"


def settings(full: dict[str, Any]) -> dict[str, Any]:
    """The config's values, with None for those that ask for nothing unusual."""
    heads, ropes = full.get("num_attention_heads"), _ropes(full)
    found = full | {
        "partial_rotary_factor": min((r.get("partial_rotary_factor", 1) for r in ropes.values()), default=1)
    }
    local, whole = ropes.get("sliding_attention"), ropes.get("full_attention")
    found["sliding rope_type"] = local["rope_type"] if local else "default"
    found["sliding rope_theta"] = local["rope_theta"] if local and whole else None
    window, kinds = full.get("sliding_window") or 0, full.get("layer_types") or ()
    mlps = full.get("mlp_layer_types") or []
    is_usual = {
        "mlp_layer_types": mlps == sorted(mlps) and mlps.count("dense") == full.get("first_k_dense_replace", 0),
        "intermediate_size": full.get("intermediate_size") == 4 * full.get("hidden_size", 0),
        "head_dim": isinstance(heads, int) and full.get("head_dim") == full.get("hidden_size", 0) / heads,
        "num_key_value_heads": full.get("num_key_value_heads") == heads,
        "layer_types": set(kinds) == {"full_attention"},
        "sliding_window": not 0 < window < (full.get("max_position_embeddings") or window + 1)
        or set(kinds) == {"full_attention"},
        "sliding rope_theta": local and whole and local["rope_theta"] == whole["rope_theta"],
    }
    return found | {key: None for key, holds in is_usual.items() if holds and key in found}


def _ropes(full: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The rope parameters of each type of layer, or under "" those of all."""
    given = full.get("rope_parameters") or {}
    each = {"": given} if "rope_type" in given else {key: one for key, one in given.items() if isinstance(one, dict)}
    return {kind: {key: value for key, value in rope.items() if value is not None} for kind, rope in each.items()}


def _unread(rope: dict[str, Any], full: dict[str, Any]) -> str | None:
    """A key of a rope's scaling that has another value than mlx-lm assumes."""
    assumed = {"truncate": True, "short_factor": rope.get("long_factor")}
    if original := rope.get("original_max_position_embeddings"):
        assumed["factor"] = full["max_position_embeddings"] / original
    if bool(rope.get("mscale")) != bool(rope.get("mscale_all_dim")):  # transformers takes both or neither
        return "mscale"
    others = rope.keys() - {*_ANY_ROPE_KEYS, *_ROPE_KEYS[rope["rope_type"]]}
    return min((key for key in others if rope[key] != assumed.get(key)), default=None)


def _period(full: dict[str, Any]) -> int | None:
    places = [index + 1 for index, kind in enumerate(full["layer_types"]) if kind == "full_attention"]
    return places[0] if places and places == list(range(places[0], len(full["layer_types"]) + 1, places[0])) else None
