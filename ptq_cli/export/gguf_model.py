"""A transformers config as llama.cpp wants it: the architecture, its settings and its tensors' names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.architecture import empty_model
from ptq_cli.models.code import ModelCode

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_ARCHITECTURES = {
    ("llama", "LlamaForCausalLM"): gguf.MODEL_ARCH.LLAMA,
    ("mistral", "MistralForCausalLM"): gguf.MODEL_ARCH.LLAMA,
    ("qwen2", "Qwen2ForCausalLM"): gguf.MODEL_ARCH.QWEN2,
    ("qwen3", "Qwen3ForCausalLM"): gguf.MODEL_ARCH.QWEN3,
}
# The keys that each kind of rope may have. Any other would change it in a way that the file could not state.
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "original_max_position_embeddings"},
}
_ANY_ROPE = {"rope_type", "type", "rope_theta"}
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass(frozen=True)
class Expected:
    """A tensor that the architecture has: its name in the file, and its shape."""

    gguf_name: str
    shape: tuple[int, ...]
    paired_rows: int | None
    """The size of a head whose halves are interleaved, since llama.cpp rotates neighbouring rows together."""


class GgufModel:
    """A model's architecture in GGUF's terms. It refuses whatever llama.cpp would compute unlike transformers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        keys = checkpoint.config or {}
        classes = keys.get("architectures")
        found = str(keys.get("model_type")), str(classes[0] if isinstance(classes, list) and classes else None)
        if found not in _ARCHITECTURES:
            what = f"{found[1]} (model type {found[0]})" if checkpoint.config else f"a model with no {CONFIG}"
            raise InputError(
                f"ptq has no GGUF form for {what}. It exports Llama, Mistral, Qwen2 and Qwen3 language models; "
                "`--to float` takes any model."
            )
        try:
            self._skeleton = empty_model(checkpoint, ModelCode())
        except InputError as error:
            raise InputError(f"Cannot use {checkpoint.folder / CONFIG}: {error}.") from error
        self._architecture = _ARCHITECTURES[found]
        self.name: str = gguf.MODEL_ARCH_NAMES[self._architecture]
        config: Any = self._skeleton.config
        self.config = config
        self._head: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._rope: dict[str, Any] = config.rope_parameters
        if problem := self._unsupported():
            raise InputError(f"GGUF's {self.name} architecture has no form for {problem}. Use `--to float`.")
        is_windowed = found[0] == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
        self._context: int = config.max_position_embeddings
        if self._rope["rope_type"] == "yarn":  # which is usually switched on without raising the limit
            stretched = int(self._rope["factor"] * self._rope["original_max_position_embeddings"])
            self._context = max(self._context, stretched)
        self.notes: list[str] = []
        if is_windowed and config.sliding_window and config.sliding_window < self._context:
            self._context = config.sliding_window
            self.notes.append(
                f"llama.cpp runs this architecture without its sliding window, so the file states a context of "
                f"{self._context} tokens. Beyond that, outputs differ."
            )

    def tensors(self) -> dict[str, Expected]:
        """The architecture's tensors, by their names in transformers. The head is among them even if it is tied."""
        names = gguf.get_tensor_name_map(self._architecture, self.config.num_hidden_layers)
        rotated = ("q_proj", "k_proj") if self.name == "llama" else ()
        return {
            name: Expected(
                str(names.get_name(name, try_suffixes=(".weight", ".bias"))),
                tuple(tensor.shape),
                self._head if name.split(".")[-2] in rotated else None,
            )
            for name, tensor in self._skeleton.state_dict().items()
        }

    @cached_property
    def constants(self) -> dict[str, np.ndarray]:
        """The tensors that the file has and the model lacks: Llama 3's factors for the rope's frequencies."""
        if self._rope["rope_type"] != "llama3":
            return {}
        scaled = ROPE_INIT_FUNCTIONS["llama3"](self.config)[0].double().numpy()
        plain = float(self._rope["rope_theta"]) ** -(np.arange(0, self._head, 2) / self._head)
        return {"rope_freqs.weight": (plain / scaled).astype(np.float32)}

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self._rope
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self._context)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _unsupported(self) -> str | None:
        config, kind = self.config, self._rope["rope_type"]
        if config.hidden_act not in ("silu", "swish"):
            return f"the activation {config.hidden_act}, only for silu"
        kinds = [each for each in _ROPE_KEYS if each != "llama3" or self.name == "llama"]
        if kind not in kinds:
            return f"rope of type {kind}, only for {', '.join(kinds)}"
        for key in sorted(self._rope.keys() - _ROPE_KEYS[kind] - _ANY_ROPE):
            if self._rope[key] not in (None, _ROPE_DEFAULTS.get(key)):
                return f"rope with {key} {self._rope[key]}"
        if self.name == "qwen2" and self._head * config.num_attention_heads != config.hidden_size:
            return "heads that do not add up to the hidden size"
        if "factor" in _ROPE_KEYS[kind] and not self._rope.get("factor"):
            return "scaled rope that states no factor"
        if self.name == "qwen3" and config.attention_bias:
            return "biases in attention"
        return None
