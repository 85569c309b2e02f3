"""How vLLM and SGLang name, fuse and look up a checkpoint's linear layers. docs/runtimes.md has their versions."""

from dataclasses import dataclass, field
from typing import Literal

from ptq_cli.plan.fused import FUSED

# Of DeepSeek-V3.2 and GLM-5. Both runtimes merge the two into one float matrix.
INDEXER = r"(^|\.)indexer\.(wk|weights_proj)$"


@dataclass(frozen=True)
class Naming:
    """What a runtime does differently for one model type."""

    renames: dict[str, str] = field(default_factory=dict)
    """Regex substitutions, in order, from a module's name in the checkpoint to the name that is looked up."""
    entry_prefixes: dict[str, str] = field(default_factory=dict)
    """It rewrites each entry of `targets` and `ignore` by the first of these that the entry starts with."""
    entry_parts: dict[str, str] = field(default_factory=dict)
    """It also replaces these anywhere in an entry."""
    targeted_by_members: tuple[str, ...] = ()
    """Fused modules that it finds in `targets` by their members, beyond those of every model."""
    float_only: str | None = None
    """A regex for more of the checkpoint's modules that it builds in float."""


@dataclass(frozen=True)
class Runtime:
    renames: dict[str, str]
    """Like a model type's, for every model."""
    fused: dict[tuple[str, ...], str]
    """Layers of one parent that it multiplies as one matrix, and its name for that."""
    lookup: tuple[Literal["name", "members", "class"], ...]
    """What it looks for in `targets`, in order."""
    targeted_by_members: tuple[str, ...]
    ignored_by_members: tuple[str, ...]
    """Fused modules that count as ignored when all their members are."""
    ignores_by_suffix: bool
    """Whether a plain entry of `ignore` also matches the last parts of a longer name."""
    rewrites_regexes: bool
    """Whether `entry_prefixes` also apply to a regex that starts with one."""
    refuses_unlisted: bool
    """Whether it stops at a linear layer that is neither targeted nor ignored."""
    models: dict[str, Naming]
    """By model type. A model with a `text_config` also takes the renames of that one's type."""


_DECODER = ("qkv_proj", "gate_up_proj")
_ALL_IN_VLLM = (*_DECODER, "in_proj_qkvz", "in_proj_ba", "fused_qkv_a_proj")

# A checkpoint that was saved without its head is served inside a class that has one.
_HEADLESS = {r"^layers\.": "model.layers."}
_EXPERT_LEAVES = {
    rf"(experts\.\d+)\.{old}$": rf"\1.{new}"
    for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
}
# Both keep the names that transformers gave multimodal models before version 5.
_MULTIMODAL = {
    r"^model\.(vision_tower|multi_modal_projector|visual)\.": r"\1.",
    r"^(model\.language_model|model)\.": "language_model.model.",
    r"^lm_head$": "language_model.lm_head",
    r"^vision_tower\.(encoder|head)\.": r"vision_tower.vision_model.\1.",
}
_LANGUAGE = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
_LLAVA = _LANGUAGE | {"model.vision_tower.": "vision_tower.", "model.multi_modal_projector.": "multi_modal_projector."}
_QWEN_VL = _LANGUAGE | {"model.visual.": "visual."}
_ANY_OTHER = {"model.": "language_model.model."}
_NEMOTRON = {r"^backbone\.": "model."}

VLLM = Runtime(
    renames=_HEADLESS,
    fused=FUSED,
    lookup=("name", "members", "class"),
    targeted_by_members=_ALL_IN_VLLM,
    ignored_by_members=_ALL_IN_VLLM,
    ignores_by_suffix=False,
    rewrites_regexes=True,
    refuses_unlisted=False,
    models={
        **dict.fromkeys(("gemma3", "llava"), Naming(_MULTIMODAL, _LLAVA)),
        "mistral3": Naming(_MULTIMODAL, _LLAVA | _ANY_OTHER, float_only=r"\.merging_layer$"),
        **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Naming(_MULTIMODAL, _QWEN_VL | _ANY_OTHER)),
        **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Naming(_MULTIMODAL, _QWEN_VL)),
        "nemotron_h": Naming(_NEMOTRON, {"backbone": "model"}),
        **dict.fromkeys(("bert", "roberta", "xlm-roberta"), Naming({r"\.attention\.self\.": ".attention.output."})),
    },
)

_SGLANG_LLAVA = _MULTIMODAL | {r"^(vision_tower\..*\.(self_attn|attention))\.(o|out)_proj$": r"\1.proj"}
_SGLANG_QWEN_VL = {
    r"^model\.language_model\.": "model.",
    r"^model\.visual\.": "visual.",
    r"attn\.qkv$": "attn.qkv_proj",
}
_QKV = {"attn.qkv": "attn.qkv_proj"}
_PROJECTOR, _VISUAL = r"(^|\.)multi_modal_projector\.", r"(^|\.)visual\."

SGLANG = Runtime(
    renames=_HEADLESS | _EXPERT_LEAVES,
    fused=FUSED | {("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj_with_mqa"},
    lookup=("name", "class", "members"),
    targeted_by_members=("fused_qkv_a_proj_with_mqa",),
    ignored_by_members=_DECODER,
    ignores_by_suffix=True,
    rewrites_regexes=False,
    refuses_unlisted=True,
    models={
        # Its Llama has the same names inside any other model.
        **dict.fromkeys(("llama", "mistral", "ministral3"), Naming({r"^language_model\.model\.": "model."})),
        **dict.fromkeys(("qwen2", "qwen3_moe", "gemma2", "gemma3_text"), Naming(targeted_by_members=_DECODER)),
        "gemma3": Naming(_SGLANG_LLAVA, targeted_by_members=_DECODER),
        **dict.fromkeys(("llava", "mistral3"), Naming(_SGLANG_LLAVA, float_only=_PROJECTOR)),
        "qwen2_vl": Naming(_SGLANG_QWEN_VL, _QWEN_VL | _ANY_OTHER, _QKV),
        "qwen2_5_vl": Naming(_SGLANG_QWEN_VL, _QWEN_VL | _ANY_OTHER, _QKV, _DECODER),
        **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Naming({}, _QWEN_VL | _ANY_OTHER, _QKV, float_only=_VISUAL)),
        **dict.fromkeys(
            ("qwen3_5", "qwen3_5_moe"),
            Naming(targeted_by_members=(*_DECODER, "in_proj_qkvz", "in_proj_ba"), float_only=_VISUAL),
        ),
        "nemotron_h": Naming(_NEMOTRON, {"backbone.": "model."}, targeted_by_members=("qkv_proj",)),
    },
)

RUNTIMES = (VLLM, SGLANG)
