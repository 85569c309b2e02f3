"""The families that ptq can state in llama.cpp's terms: each one's settings, and what llama.cpp would get wrong."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.modules import sentence_modules
from ptq_cli.models.usage import architecture_of
from ptq_cli.targets.gguf.settings import Settings

TEMPLATE_ADVICE = "Convert the model to a float GGUF with llama.cpp, and give that as --gguf-template"

# The only values that llama.cpp has for these keys of a rope.
_FIXED_IN_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_SCALED = ("default", "linear", "yarn")
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Llama."""

    arch: MODEL_ARCH
    own_settings: "Callable[[Model, gguf.GGUFWriter], Iterator[str]] | None" = None
    """Adds what is particular to it, and yields half a sentence for each setting that llama.cpp would not follow."""
    pairs_rope_rows: bool = False
    """Whether llama.cpp rotates neighbouring rows of q and k together, where transformers pairs a head's halves."""
    ropes: tuple[str, ...] = _SCALED
    has_partial_rope: bool = False
    activations: tuple[str, ...] = ("silu", "swish")
    activation_key: str = "hidden_act"
    norm_offset: float = 0.0
    biased: tuple[str, ...] = ()
    """The file's layers that may have a bias."""
    has_any_head_size: bool = True
    has_window: bool = False
    """Whether llama.cpp runs it with its sliding window."""


class Model:
    """A checkpoint of a listed family. Raises InputError for any other."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        found = str((checkpoint.config or {}).get("model_type")), architecture_of(checkpoint.config)
        if found[1] and sentence_modules(checkpoint.folder):  # which saves the model without its head
            found = found[0], re.sub("(Text)?Model$", "ForCausalLM", found[1])
        if found not in ARCHITECTURES:
            what = f"{found[1]} (model type {found[0]})" if checkpoint.config else f"a model with no {CONFIG}"
            raise InputError(f"ptq has no GGUF form of its own for {what}. {TEMPLATE_ADVICE}.")
        self._folder = checkpoint.folder
        self.architecture, self.settings = ARCHITECTURES[found], Settings(checkpoint)
        self.name: str = gguf.MODEL_ARCH_NAMES[self.architecture.arch]
        self.blocks: int = self.settings["num_hidden_layers"]
        self.heads: int = self.settings["num_attention_heads"]
        ends = ("layers.0.self_attn.o_proj.weight", "layers.0.attention.dense.weight")
        widths = (tensor.shape[-1] for name, tensor in checkpoint.tensors.items() if name.endswith(ends))
        self.head_size: int = next(widths, self.heads) // self.heads
        self.constants: dict[str, np.ndarray] = {}
        """The tensors that the file has and the model lacks."""
        self.notes: list[str] = []

    @property
    def rope(self) -> dict[str, Any]:
        """That of the layers which attend to all positions."""
        return dict(self.settings.rope.get("full_attention", self.settings.rope))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        """Adds the model's settings. Raises InputError if llama.cpp would compute it unlike transformers."""
        own, settings = self.architecture.own_settings, self.settings
        if problem := next(self._unsupported(), None) or next(own(self, writer) if own else iter(()), None):
            raise self.refusal(problem)
        writer.add_block_count(self.blocks)
        writer.add_context_length(self._context())
        writer.add_vocab_size(settings["vocab_size"])
        writer.add_embedding_length(settings["hidden_size"])
        writer.add_feed_forward_length(settings["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        if self.architecture.arch != MODEL_ARCH.GPTNEOX:
            writer.add_head_count_kv(settings["num_key_value_heads"])
            writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
        if settings.stated.get("is_causal") is False:
            writer.add_causal_attention(False)
        self._add_rope(writer)

    def refusal(self, problem: str) -> InputError:
        return InputError(
            f"GGUF's {self.name} architecture has no form for {problem}. Use another format for {self._folder}."
        )

    def _add_rope(self, writer: gguf.GGUFWriter) -> None:
        rope, kind = self.rope, self.rope["rope_type"]
        writer.add_rope_dimension_count(int(self.head_size * (rope.get("partial_rotary_factor") or 1)))
        writer.add_rope_freq_base(rope["rope_theta"])
        trained = rope.get("original_max_position_embeddings", 0)
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(trained)
        if kind == "yarn" and (gain := _yarn_gain(rope)) != 1:
            writer.add_rope_scaling_attn_factors(gain)
        if kind == "longrope":
            stretch = max(rope.get("factor") or self.settings["max_position_embeddings"] / trained, 1)
            usual = math.sqrt(1 + math.log(stretch) / math.log(trained))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)
            for length in ("long", "short"):
                self.constants[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"], np.float32)
        if kind == "llama3":
            turns = trained / (2 * np.pi) * rope["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low) if high > low else turns > low).clip(0, 1)
            self.constants["rope_freqs.weight"] = (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)

    def _context(self) -> int:
        settings, rope = self.settings, self.rope
        context: int = settings["max_position_embeddings"]
        if rope["rope_type"] == "yarn":  # which is usually switched on without raising the limit
            context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
        if self.architecture.has_window:
            return context
        if settings["model_type"] in ("mistral", "mixtral", "phi3"):
            is_windowed = settings.stated.get("sliding_window", True)
        else:
            is_windowed = settings.stated.get("use_sliding_window") and "sliding_attention" in (
                settings["layer_types"] or ["sliding_attention"]
            )
        if is_windowed and (window := settings["sliding_window"]) and window < context:
            self.notes.append(
                f"llama.cpp runs this architecture without its sliding window, so the file states a context of "
                f"{window} tokens. Beyond that, outputs differ."
            )
            return int(window)
        return context

    def _unsupported(self) -> Iterator[str]:
        architecture, settings, rope, kind = self.architecture, self.settings, self.rope, self.rope["rope_type"]
        if (activation := settings[architecture.activation_key]) not in architecture.activations:
            yield f"the activation {activation}, only for {architecture.activations[0]}"
        if kind not in architecture.ropes:
            yield f"rope of type {kind}, only for {', '.join(architecture.ropes)}"
        for key, fixed in _FIXED_IN_ROPE.items():
            if rope.get(key) not in (None, fixed) and not (architecture.has_partial_rope and "partial" in key):
                yield f"rope with {key} {rope[key]}"
        if kind not in ("default", "longrope") and not rope.get("factor"):
            yield "scaled rope that states no factor"
        if not architecture.has_any_head_size and self.head_size * self.heads != settings["hidden_size"]:
            yield "heads that do not add up to the hidden size"


def _yarn_gain(rope: dict[str, Any]) -> float:
    """transformers' factor on queries and keys, over the one that llama.cpp applies. Both ignore `attn_factor`."""
    growth = 0.1 * math.log(max(rope["factor"], 1))
    scale, overall = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = (1 + growth * scale) / (1 + growth * overall) if scale and overall else 1 + growth
    return float((rope.get("attention_factor") or usual) / (1 + growth))


def _gpt_neox(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    writer.add_parallel_residual(model.settings["use_parallel_residual"])
    writer.add_layer_norm_eps(model.settings["layer_norm_eps"])
    if model.settings.stated.get("attention_bias") is False:
        yield "attention without biases"


def _gemma(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings, is_third = model.settings, model.architecture.arch == MODEL_ARCH.GEMMA3
    period, blocks_of_27b = (6, 62) if is_third else (2, 46)
    divisor = settings["hidden_size"] // model.heads if model.blocks == blocks_of_27b else model.head_size
    if settings["query_pre_attn_scalar"] != divisor:
        yield f"a query_pre_attn_scalar other than {divisor}"
    is_full = [each == "full_attention" for each in settings["layer_types"]]
    if is_full != _every(period, model.blocks) or not any(is_full):
        yield f"any pattern but full attention in one layer of {period}"
    if settings.stated.get("use_bidirectional_attention"):
        yield "bidirectional attention"
    writer.add_sliding_window(settings["sliding_window"])
    if final := settings["final_logit_softcapping"]:
        writer.add_final_logit_softcapping(final)
    if is_third:
        local = settings.rope["sliding_attention"]
        writer.add_rope_freq_base_swa(local["rope_theta"])
        if local["rope_type"] != "default" or settings["attn_logit_softcapping"]:
            yield "scaled rope in the sliding layers, or capped attention"
    elif None in (settings.stated.get(f"{each}_logit_softcapping", True) for each in ("attn", "final")):
        yield "logits or attention without a cap"
    else:
        writer.add_attn_logit_softcapping(settings["attn_logit_softcapping"])


def _smollm3(model: Model, _: gguf.GGUFWriter) -> Iterator[str]:
    if [not has_rope for has_rope in model.settings["no_rope_layers"][: model.blocks]] != _every(4, model.blocks):
        yield "any pattern but no rope in every fourth layer"


def _granite(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    writer.add_attention_scale(model.settings["attention_multiplier"])
    writer.add_embedding_scale(model.settings["embedding_multiplier"])
    writer.add_residual_scale(model.settings["residual_multiplier"])
    writer.add_logit_scale(model.settings["logits_scaling"])
    if model.architecture.arch == MODEL_ARCH.GRANITE_MOE:
        yield from _experts(model, writer)


def _experts(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings = model.settings
    writer.add_expert_count(settings.stated.get("num_experts") or settings["num_local_experts"])
    writer.add_expert_used_count(settings["num_experts_per_tok"])
    if model.architecture.arch == MODEL_ARCH.QWEN3MOE:
        writer.add_expert_feed_forward_length(settings["moe_intermediate_size"])
        if not settings["norm_topk_prob"]:
            yield "router weights that are not normalized"
        if settings.stated.get("mlp_only_layers") or settings["decoder_sparse_step"] != 1:
            yield "layers without experts"


def _every(period: int, blocks: int) -> list[bool]:
    return [(block + 1) % period == 0 for block in range(blocks)]


_QKV = ("attn_q", "attn_k", "attn_v")
_LLAMA = Architecture(
    MODEL_ARCH.LLAMA,
    pairs_rope_rows=True,
    ropes=("default", "linear", "llama3", "yarn"),
    biased=(*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
)
_GRANITE = replace(_LLAMA, arch=MODEL_ARCH.GRANITE, own_settings=_granite, ropes=_SCALED)
_GEMMA2 = Architecture(
    MODEL_ARCH.GEMMA2,
    _gemma,
    ropes=("default",),
    activations=_GELU,
    activation_key="hidden_activation",
    norm_offset=1.0,
    has_window=True,
)
_GEMMA3 = replace(_GEMMA2, arch=MODEL_ARCH.GEMMA3, ropes=("default", "linear"))
_PARTIAL: dict[str, Any] = {"has_partial_rope": True, "has_any_head_size": False}

# By the config's model type and class.
ARCHITECTURES: dict[tuple[str, str | None], Architecture] = {
    ("llama", "LlamaForCausalLM"): _LLAMA,
    ("mistral", "MistralForCausalLM"): _LLAMA,
    ("mixtral", "MixtralForCausalLM"): replace(_LLAMA, own_settings=_experts),
    ("qwen2", "Qwen2ForCausalLM"): Architecture(MODEL_ARCH.QWEN2, biased=_QKV, has_any_head_size=False),
    ("qwen3", "Qwen3ForCausalLM"): Architecture(MODEL_ARCH.QWEN3),
    ("qwen3_moe", "Qwen3MoeForCausalLM"): Architecture(MODEL_ARCH.QWEN3MOE, _experts),
    ("gemma2", "Gemma2ForCausalLM"): _GEMMA2,
    ("gemma3_text", "Gemma3ForCausalLM"): _GEMMA3,
    ("gemma3", "Gemma3ForConditionalGeneration"): _GEMMA3,
    ("phi3", "Phi3ForCausalLM"): Architecture(MODEL_ARCH.PHI3, ropes=("default", "longrope"), **_PARTIAL),
    ("gpt_neox", "GPTNeoXForCausalLM"): Architecture(
        MODEL_ARCH.GPTNEOX,
        _gpt_neox,
        activations=_GELU,
        biased=("attn_qkv", "attn_output", "ffn_up", "ffn_down", "attn_norm", "ffn_norm", "output_norm"),
        **_PARTIAL,
    ),
    ("granite", "GraniteForCausalLM"): _GRANITE,
    ("granitemoe", "GraniteMoeForCausalLM"): replace(_GRANITE, arch=MODEL_ARCH.GRANITE_MOE),
    ("smollm3", "SmolLM3ForCausalLM"): Architecture(MODEL_ARCH.SMOLLM3, _smollm3, pairs_rope_rows=True),
    ("olmo2", "Olmo2ForCausalLM"): Architecture(MODEL_ARCH.OLMO2, has_any_head_size=False),
}
