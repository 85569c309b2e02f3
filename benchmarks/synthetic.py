"""Checkpoints of random weights in the shapes of published models, for the benchmarks beside this file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ptq_cli.base.dtypes import narrow
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES, ShardWriter, write_json
from ptq_cli.formats.layout import Slot

SMALL_VOCABULARY, _HEAD = 4096, 128


@dataclass(frozen=True)
class Shapes:
    architecture: str
    model_type: str
    hidden: int
    inner: int
    cached_heads: int
    experts: int = 0
    heads: int = 32

    def block(self) -> dict[str, tuple[int, ...]]:
        wide, cached = self.heads * _HEAD, self.cached_heads * _HEAD
        shapes: dict[str, tuple[int, ...]] = {"q_proj": (wide, self.hidden), "o_proj": (self.hidden, wide)}
        shapes |= dict.fromkeys(("k_proj", "v_proj"), (cached, self.hidden))
        shapes |= dict.fromkeys(("q_norm", "k_norm"), (_HEAD,)) if self.model_type != "llama" else {}
        shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()}
        for mlp in [f"mlp.experts.{number}" for number in range(self.experts)] or ["mlp"]:
            shapes |= dict.fromkeys((f"{mlp}.gate_proj", f"{mlp}.up_proj"), (self.inner, self.hidden))
            shapes[f"{mlp}.down_proj"] = self.hidden, self.inner
        shapes |= {"mlp.gate": (self.experts, self.hidden)} if self.experts else {}
        return shapes | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (self.hidden,))

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        config |= {"dtype": "bfloat16", "hidden_size": self.hidden, "intermediate_size": self.inner, "head_dim": _HEAD}
        config |= {"num_attention_heads": self.heads, "num_key_value_heads": self.cached_heads}
        config |= {"max_position_embeddings": 8192}
        routing = {"num_experts": self.experts, "num_experts_per_tok": 8, "moe_intermediate_size": self.inner}
        return config | (routing | {"norm_topk_prob": True} if self.experts else {})


LLAMA_3_8B = Shapes("LlamaForCausalLM", "llama", 4096, 14336, 8)
SMOL_1_7B = Shapes("LlamaForCausalLM", "llama", 2048, 8192, 16, heads=16)
QWEN3_30B_A3B = Shapes("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 768, 4, experts=128)
# The same attention, and one MLP as wide as the eight experts that a token passes.
QWEN3_DENSE = Shapes("Qwen3ForCausalLM", "qwen3", 2048, 6144, 4)


def generated(folder: Path, model: Shapes, blocks: int, vocabulary: int = SMALL_VOCABULARY) -> Path:
    """Writes the checkpoint, unless an earlier run has."""
    if (folder / "config.json").exists():
        return folder
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, model.hidden))
    shapes |= {
        f"model.layers.{block}.{name}": shape for block in range(blocks) for name, shape in model.block().items()
    }
    slots = {
        f"{name}.weight": Slot("BF16", shape) for name, shape in (shapes | {"model.norm": (model.hidden,)}).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    writer = ShardWriter(folder, ({name: slot} for name, slot in slots.items()), DEFAULT_SHARD_BYTES)
    generator = np.random.default_rng(0)
    pool = narrow(generator.standard_normal(1 << 24, np.float32) / 64, "BF16")
    for name, slot in slots.items():
        if len(slot.shape) == 1:
            writer.write(name, narrow(np.ones(slot.shape, np.float32), "BF16"))
        else:
            starts = generator.integers(len(pool) - slot.shape[1], size=slot.shape[0])
            writer.write_pieces(name, (pool[start : start + slot.shape[1]] for start in starts))
    write_json(folder / "config.json", model.config() | {"vocab_size": vocabulary, "num_hidden_layers": blocks})
    return folder


def random_tokens(folder: Path, samples: int, vocabulary: int = SMALL_VOCABULARY, length: int = 512) -> Path:
    """Writes calibration data."""
    tokens, path = np.random.default_rng(0).integers(vocabulary, size=(samples, length)), folder / "tokens.safetensors"
    save_file({"input_ids": tokens}, path)
    return path


def random_text(model: Path, tokens: int) -> Path:
    """Gives a generated model a tokenizer with a word for each token, and writes a text of them beside its folder."""
    words = [f"w{number}" for number in range(SMALL_VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    write_json(model / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    lines = np.random.default_rng(0).choice(words, (tokens // 64, 64))
    (path := model.with_name("words.txt")).write_text("\n".join(map(" ".join, lines)))
    return path
