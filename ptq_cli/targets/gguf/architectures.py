"""A model's settings in llama.cpp's terms, as far as its architectures share them."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.plan.drafts import draft_tensors
from ptq_cli.targets.gguf.settings import Settings

# The only values that llama.cpp has for these keys of a rope.
_FIXED_IN_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
SCALED = ("default", "linear", "yarn")
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Llama."""

    arch: MODEL_ARCH
    own_settings: "Callable[[Model, gguf.GGUFWriter], Iterator[str]] | None" = None
    """Adds what is particular to it, and yields half a sentence for each setting that llama.cpp would not follow."""
    pairs_rope_rows: bool = False
    """Whether llama.cpp rotates neighbouring rows of q and k together, where transformers pairs a head's halves."""
    ropes: tuple[str, ...] = SCALED
    free_in_rope: tuple[str, ...] = ()
    """The keys of a rope for which it has other values than the usual ones."""
    activations: tuple[str, ...] = ("silu", "swish")
    activation_key: str = "hidden_act"
    norm_offset: float = 0.0
    biased: tuple[str, ...] = ()
    """The file's layers that may have a bias."""
    has_any_head_size: bool = True
    has_window: bool = False
    """Whether llama.cpp runs it with its sliding window."""
    has_drafts: bool = False


class Model:
    """A checkpoint of a listed family."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self.checkpoint, self.architecture, self.settings = checkpoint, architecture, Settings(checkpoint)
        self.name: str = gguf.MODEL_ARCH_NAMES[self.architecture.arch]
        self.blocks: int = self.settings["num_hidden_layers"]
        self.heads: int = self.settings["num_attention_heads"]
        self.shapes = {as_in_a_language_model(name): each.shape for name, each in checkpoint.tensors.items()}
        ends = re.compile(r"(model|gpt_neox)\.layers\.\d+\.(self_attn\.o_proj|attention\.dense)\.weight")
        widths = (self.shapes[name][-1] for name in sorted(self.shapes) if ends.fullmatch(name))
        self.head_size: int = next(widths, self.heads) // self.heads
        self.constants: dict[str, np.ndarray] = {}
        """The tensors that the file has and the model lacks."""
        self.notes: list[str] = []

    @cached_property
    def drafts(self) -> int:
        """The draft blocks that the file has."""
        numbers = (re.search(r"layers\.(\d+)\.", name) for name in draft_tensors(self.checkpoint))
        return len({each[1] for each in numbers if each}) * self.architecture.has_drafts

    @property
    def rope(self) -> dict[str, Any]:
        """That of the layers which attend to all positions."""
        return dict(self.settings.rope.get("full_attention", self.settings.rope))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        """Adds the model's settings. Raises InputError if llama.cpp would compute it unlike transformers."""
        own, settings = self.architecture.own_settings, self.settings
        if problem := next(self._unsupported(), None):
            raise self.refusal(problem)
        writer.add_block_count(self.blocks + self.drafts)
        if self.drafts:
            writer.add_nextn_predict_layers(self.drafts)
        writer.add_context_length(self._context())
        writer.add_vocab_size(settings["vocab_size"])
        writer.add_embedding_length(settings["hidden_size"])
        writer.add_feed_forward_length(settings["intermediate_size"] or settings["moe_intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        if self.architecture.arch != MODEL_ARCH.GPTNEOX:
            writer.add_head_count_kv(settings["num_key_value_heads"])
            writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
        if settings.stated.get("is_causal") is False:
            writer.add_causal_attention(False)
        self._add_rope(writer)
        # A writer warns of a key that it has, and a family's own may replace the usual ones.
        particular = gguf.GGUFWriter(None, self.name)
        if problem := next(own(self, particular) if own else iter(()), None):
            raise self.refusal(problem)
        writer.kv_data[0] |= particular.kv_data[0]

    def refusal(self, problem: str) -> InputError:
        way_out = f"Use another format for {self.checkpoint.folder}."
        return InputError(f"GGUF's {self.name} architecture has no form for {problem}. {way_out}")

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
        if kind == "yarn" and (gain := yarn_gain(rope)) != 1:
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
            if rope.get(key) not in (None, fixed) and key not in architecture.free_in_rope:
                yield f"rope with {key} {rope[key]}"
        if kind not in ("default", "longrope", "proportional") and not rope.get("factor"):
            yield "scaled rope that states no factor"
        if not architecture.has_any_head_size and self.head_size * self.heads != settings["hidden_size"]:
            yield "heads that do not add up to the hidden size"


def as_in_a_language_model(name: str) -> str:
    """The name that a tensor has in a model with a head and without a vision tower."""
    name = re.sub(r"^language_model\.|(?<=^model\.)(language|text)_model\.", "", name)
    return f"model.{name}" if re.match(r"(layers|embed_tokens|norm)\.", name) else name


def yarn_gain(rope: dict[str, Any]) -> float:
    """transformers' factor on queries and keys, over the one that llama.cpp applies. Both ignore `attn_factor`."""
    growth = 0.1 * math.log(max(rope["factor"], 1))
    scale, overall = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = (1 + growth * scale) / (1 + growth * overall) if scale and overall else 1 + growth
    return float((rope.get("attention_factor") or usual) / (1 + growth))
