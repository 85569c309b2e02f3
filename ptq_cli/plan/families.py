"""What ptq knows about model families, which spares it from importing transformers."""

import re
from dataclasses import dataclass
from typing import Any

from ptq_cli.plan.roles import Anatomy, Kind, Role, evident_kind, module_of, tied_heads
from ptq_cli.source.header import StoredTensor


@dataclass(frozen=True)
class Family:
    """`modules` are regexes for names inside the base model, which the full model holds under `prefix`."""

    prefix: str
    modules: dict[Kind, str]
    ties_by_default: bool = False
    norm_offset: float = 0.0
    """Its norms multiply by this plus their weight."""
    norms_outputs: bool = False
    """A norm lies between a block's layers and the residual stream."""


_DECODER: dict[Kind, str] = {
    "linear": r"layers\.\d+\.(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj)",
    "embedding": r"embed_tokens",
}
_GPT2: dict[Kind, str] = {
    "transposed linear": r"h\.\d+\.(attn\.c_(attn|proj)|mlp\.c_(fc|proj))",
    "embedding": r"wte|wpe",
    "other": r"h\.\d+\.attn\.bias",
}

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "granite"), Family("model", _DECODER)),
    "olmo2": Family("model", _DECODER, norms_outputs=True),
    "smollm3": Family("model", _DECODER, True),
    "gemma": Family("model", _DECODER, True, norm_offset=1.0),
    **dict.fromkeys(("gemma2", "gemma3_text"), Family("model", _DECODER, True, norm_offset=1.0, norms_outputs=True)),
    "gpt2": Family("transformer", _GPT2, True),
}


def known_anatomy(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Anatomy | None:
    """None unless the table accounts for every tensor."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return None
    is_headless = re.search(r"(?<!Head)(?<!Heads)Model\b", str(config.get("architectures"))) is not None
    roles = {}
    for name, tensor in tensors.items():
        module = module_of(name)
        if module in ("lm_head", "score"):
            roles[name] = Role("head", module)
            continue
        inner = module.removeprefix(f"{family.prefix}.")
        listed = (kind for kind, pattern in family.modules.items() if re.fullmatch(pattern, inner))
        if (kind := evident_kind(tensor) or next(listed, None)) is None:
            return None
        roles[name] = Role(kind, inner if is_headless else f"{family.prefix}.{inner}")
    is_tied = config.get("tie_word_embeddings", family.ties_by_default)
    return Anatomy("family table", roles, tied=tied_heads(tensors, roles) if is_tied else {}, base_prefix=family.prefix)
