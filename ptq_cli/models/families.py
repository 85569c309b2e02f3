"""What ptq knows about model families, which spares it from importing transformers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.models.graph import Kind, ModuleGraph, Role, evident_kind, module_of, tied_heads

Shapes = dict[str, tuple[int, ...]]


def _decoder_shapes(family: "Family", config: dict[str, Any]) -> Shapes:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = (config["head_dim"] if family.states_head_dim else config.get("head_dim")) or hidden // heads
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    reading = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    widening = {"gate_proj": inner, "up_proj": inner}
    if family.is_fused:
        reading, widening = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
    linears = {f"self_attn.{name}": (rows, hidden) for name, rows in reading.items()}
    biased = list(linears) if family.has_qkv_bias else []
    linears |= {f"mlp.{name}": (rows, hidden) for name, rows in widening.items()}
    linears |= {"self_attn.o_proj": (hidden, queries), "mlp.down_proj": (hidden, inner)}
    if config.get("attention_bias") or config.get("mlp_bias"):
        raise KeyError("families differ in which biases these switch on")
    block: Shapes = {f"{name}.weight": shape for name, shape in linears.items()}
    block |= {f"{name}.bias": linears[name][:1] for name in biased}
    block |= {f"{name}_layernorm.weight": (hidden,) for name in family.norms}
    if family.qk_norm:
        widths = (head_dim, head_dim) if family.qk_norm == "head" else (queries, keys)
        block |= {f"self_attn.{kind}_norm.weight": (width,) for kind, width in zip("qk", widths, strict=True)}
    outside: Shapes = {"embed_tokens.weight": (config["vocab_size"], hidden), "norm.weight": (hidden,)}
    return outside | _repeated("layers", config["num_hidden_layers"], block)


def _gpt2_shapes(family: "Family", config: dict[str, Any]) -> Shapes:
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    if config.get("add_cross_attention") or hidden % config["n_head"]:
        raise KeyError("not the plain decoder")
    layers: Shapes = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden), "ln_1": (hidden,)}
    layers |= {"mlp.c_fc": (hidden, inner), "mlp.c_proj": (inner, hidden), "ln_2": (hidden,)}
    block = {f"{name}.weight": shape for name, shape in layers.items()}
    block |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    outside: Shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    return outside | {"ln_f.weight": (hidden,), "ln_f.bias": (hidden,)} | _repeated("h", config["n_layer"], block)


def _gpt_neox_shapes(family: "Family", config: dict[str, Any]) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    if config.get("attention_bias") is False or hidden % config["num_attention_heads"]:
        raise KeyError("not the plain decoder")
    layers: Shapes = {"attention.query_key_value": (3 * hidden, hidden), "attention.dense": (hidden, hidden)}
    layers |= {"mlp.dense_h_to_4h": (inner, hidden), "mlp.dense_4h_to_h": (hidden, inner)}
    layers |= {f"{name}_layernorm": (hidden,) for name in family.norms}
    block = {f"{name}.weight": shape for name, shape in layers.items()}
    block |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    outside: Shapes = {"embed_in.weight": (config["vocab_size"], hidden)}
    outside |= {f"final_layer_norm.{leaf}": (hidden,) for leaf in ("weight", "bias")}
    return outside | _repeated("layers", config["num_hidden_layers"], block)


def _repeated(name: str, count: int, block: Shapes) -> Shapes:
    return {f"{name}.{n}.{leaf}": shape for n in range(min(count, _MOST_BLOCKS)) for leaf, shape in block.items()}


_DECODER: dict[Kind, str] = {
    "linear": r"layers\.\d+\.(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj)",
    "embedding": r"embed_tokens",
}
_GPT2: dict[Kind, str] = {
    "transposed linear": r"h\.\d+\.(attn\.c_(attn|proj)|mlp\.c_(fc|proj))",
    "embedding": r"wte|wpe",
    "other": r"h\.\d+\.attn\.bias",
}
_GPT_NEOX: dict[Kind, str] = {
    "linear": r"layers\.\d+\.(attention\.(query_key_value|dense)|mlp\.dense_(h_to_4h|4h_to_h))",
    "embedding": r"embed_in",
    "other": r"layers\.\d+\.attention\.bias",
}
# Buffers that older versions of transformers saved, and that it now passes over.
_STALE_BUFFER = re.compile(r".*(rotary_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias)")
_MOST_BLOCKS = 10_000


@dataclass(frozen=True)
class Family:
    """The module names and tensor shapes of one model family. The defaults describe Llama."""

    name: str
    """How the names of its classes begin."""
    prefix: str = "model"
    """Where a class with a head holds the base model."""
    modules: dict[Kind, str] = field(default_factory=lambda: _DECODER)
    """Regexes for the names of modules inside the base model."""
    shapes: Callable[["Family", dict[str, Any]], Shapes] = _decoder_shapes
    """The base model's tensors under a config. It raises where the config leaves them in doubt."""
    head: str = "lm_head"
    """What checkpoints call the language-model head, which transformers loads as lm_head."""
    ties_by_default: bool = False
    norms: tuple[str, ...] = ("input", "post_attention")
    norm_offset: float = 0.0
    """Its norms multiply by this plus their weight."""
    qk_norm: Literal["head", "projection"] | None = None
    has_qkv_bias: bool = False
    is_fused: bool = False
    states_head_dim: bool = False
    """Its default head_dim is not the hidden size over the heads."""

    @property
    def norms_outputs(self) -> bool:
        """Whether a norm lies between a block's layers and the residual stream."""
        return "post_feedforward" in self.norms


_GEMMA = Family("Gemma", ties_by_default=True, norm_offset=1.0, states_head_dim=True)
_GEMMA2 = replace(_GEMMA, name="Gemma2", norms=(*_GEMMA.norms, "pre_feedforward", "post_feedforward"))
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2", has_qkv_bias=True),
    "qwen3": Family("Qwen3", qk_norm="head", states_head_dim=True),
    "phi3": Family("Phi3", is_fused=True),
    "granite": Family("Granite"),
    "olmo2": Family("Olmo2", norms=("post_attention", "post_feedforward"), qk_norm="projection"),
    "smollm3": Family("SmolLM3", ties_by_default=True),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, name="Gemma3", qk_norm="head"),
    "gpt2": Family("GPT2", "transformer", _GPT2, _gpt2_shapes, ties_by_default=True),
    "gpt_neox": Family("GPTNeoX", "gpt_neox", _GPT_NEOX, _gpt_neox_shapes, "embed_out"),
}


def fits_table(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> bool:
    """Whether the tensors are exactly those that a listed family has under `config`. If not, transformers decides."""
    family = FAMILIES[config["model_type"]]
    try:
        expected = family.shapes(family, config)
        [architecture] = config["architectures"]
        ending = architecture.removeprefix(family.name)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return False
    found = {
        name.removeprefix(f"{family.prefix}."): tensor.shape
        for name, tensor in tensors.items()
        if not _STALE_BUFFER.fullmatch(name)
    }
    if ending not in ("ForCausalLM", "LMHeadModel"):
        return ending in ("Model", "TextModel") and found == expected
    if f"{family.head}.weight" in found or not config.get("tie_word_embeddings", family.ties_by_default):
        expected[f"{family.head}.weight"] = next(iter(expected.values()))  # the shape of the embedding
    return found == expected


def known_graph(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> ModuleGraph | None:
    """The module graph from the family table, or None unless the table accounts for every tensor."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return None
    is_headless = re.search(r"(?<!Head)(?<!Heads)Model\b", str(config.get("architectures"))) is not None
    roles = {}
    for name, tensor in tensors.items():
        module = module_of(name)
        if module.partition(".")[0] in (family.head, "lm_head", "score") and not evident_kind(tensor):
            roles[name] = Role("head", "lm_head" if module == family.head else module)
            continue
        inner = module.removeprefix(f"{family.prefix}.")
        listed = (kind for kind, pattern in family.modules.items() if re.fullmatch(pattern, inner))
        if (kind := evident_kind(tensor) or next(listed, None)) is None:
            return None
        roles[name] = Role(kind, inner if is_headless else f"{family.prefix}.{inner}")
    is_tied = config.get("tie_word_embeddings", family.ties_by_default)
    return ModuleGraph(
        "family table", roles, tied=tied_heads(tensors, roles) if is_tied else {}, base_prefix=family.prefix
    )
