"""The type that llama-quantize gives each tensor under each of its names, as of llama.cpp's build 9222."""

import re
from collections.abc import Container

from ptq_cli.formats.block_types import BLOCK_TYPES, BlockType
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.formats.mixes import MIXES, WIDE_MIXES
from ptq_cli.formats.schemes import scheme_key
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, GgufLayout

# For rows that are no multiple of 256. For the first two it has Q4_0, of the same size, which loses more.
_FALLBACKS = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= dict.fromkeys(CODEBOOKS, "IQ4_NL")
# The smallest mixes have rules of their own, in which this is the type of the tensors that need more bits.
_WIDER = dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_VALUES = re.compile(r".*attn_(v|qkv)\.weight")
_BLOCKS_OF_70B = 80


def mix_types(name: str, layout: GgufLayout, quantized: Container[str], has_data: bool) -> dict[str, BlockType]:
    """The type of each of the source's `quantized` layers. Data stands for llama.cpp's importance matrix."""
    tensors = [each for each in layout.tensors if each.parts and each.parts[0].source in quantized]
    is_wide, name, model = name in WIDE_MIXES, WIDE_MIXES.get(name, name), _Model(layout, has_data)
    usual = MIXES.get(scheme_key(name)) or BLOCK_TYPES["IQ2_XS" if name == "IQ2_S" else name]
    downs = sorted(
        (each.name for each in layout.tensors if "ffn_down" in each.name and each.can_be_a_layer), key=block_of
    )
    values = sorted((each.name for each in layout.tensors if _VALUES.fullmatch(each.name)), key=block_of)
    head = HEAD if any(each.name == HEAD for each in layout.tensors) else EMBEDDINGS
    types = {}
    for tensor in tensors:
        raised = None
        if is_wide and tensor.name in (EMBEDDINGS, HEAD):
            raised = "Q8_0"
        elif tensor.name == head:
            raised = "Q5_K" if name in (*_WIDER, "IQ3_XXS") else "Q6_K"
            raised = "Q8_0" if layout.architecture == "falcon" or name == "Q8_0" or tensor.shape[-1] % 256 else raised
        elif tensor.name == EMBEDDINGS:
            raised = "IQ3_S" if name == "IQ3_XXS" else _WIDER.get(name)
        elif name in _WIDER:
            raised = model.in_smallest(name, tensor.name, downs)
        elif tensor.name in values:
            raised = model.values(name, values.index(tensor.name), len(values))
        elif "ffn_down" in tensor.name:
            raised = model.down(name, block_of(tensor.name))
        elif tensor.name.endswith("attn_output.weight"):
            raised = model.attention_output(name)
        elif tensor.name.endswith("attn_k.weight") and model.has_eight_experts:
            raised = "Q8_0"
        elif tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            raised = {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(name)
        elif name == "IQ3_XS" and re.search("ffn_(gate|up)", tensor.name) and model.is_inner(block_of(tensor.name)):
            raised = "IQ3_XXS"
        kind = BLOCK_TYPES[raised] if raised else usual
        types[tensor] = BLOCK_TYPES[_FALLBACKS[kind.name]] if tensor.shape[-1] % kind.size else kind
    # A layer that fills two tensors of the file takes the smaller type, and layers that share a tensor share one.
    by_size = sorted(types.items(), key=lambda item: -item[1].bits_per_weight)
    kinds = {part.source: kind for tensor, kind in by_size for part in tensor.parts}
    return {layer: kinds[names[0]] for names in layout.sets_of_one_type() if names[0] in kinds for layer in names}


class _Model:
    """Each method gives the type that some tensors have in place of the mix's own, or None."""

    def __init__(self, layout: GgufLayout, has_data: bool) -> None:
        def number(key: str) -> int:
            stated = layout.metadata.get(f"{layout.architecture}.{key}")
            return 0 if stated is None else int(stated.value[0] if isinstance(stated.value, list) else stated.value)

        self._blocks, self._is_falcon = number("block_count"), layout.architecture == "falcon"
        self._has_data, self.has_eight_experts = has_data, number("expert_count") == 8
        self._queries_per_key = number("attention.head_count") // (number("attention.head_count_kv") or 1 << 30)
        is_70b_family = layout.architecture in ("llama", "qwen2") and not self.has_eight_experts
        self._is_70b = is_70b_family and self._blocks == _BLOCKS_OF_70B and self._queries_per_key > 1
        self._is_grouped = self._queries_per_key >= 4 or number("expert_count") >= 4

    def is_inner(self, block: int) -> bool:
        return self._blocks // 8 <= block < 7 * self._blocks // 8

    def in_smallest(self, mix: str, name: str, downs: list[str]) -> str | None:
        if _VALUES.fullmatch(name):
            return "Q4_K" if self._is_grouped else _WIDER[mix]
        if name.endswith("attn_output.weight"):
            wider = "IQ2_XXS" if mix.startswith("IQ1") else "IQ3_S" if _WIDER[mix] == "IQ3_S" else None
            return "Q5_K" if self.has_eight_experts else wider
        if name.endswith("attn_k.weight") and self.has_eight_experts:
            return "Q4_K"
        return _WIDER[mix] if name in downs[: self._blocks // 8] else None

    def values(self, mix: str, index: int, count: int) -> str | None:
        if self.has_eight_experts:
            return "Q8_0"
        raised = {
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if self._queries_per_key >= 4 else None),
            "Q2_K": "Q4_K" if self._queries_per_key >= 4 else "Q3_K",
            **dict.fromkeys(("Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K" if self._queries_per_key >= 4 else None),
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(index, count) else None),
        }.get(mix)
        return "Q5_K" if self._is_70b and (raised or mix[:4]) in ("Q3_K", "Q4_K") else raised

    def down(self, mix: str, block: int) -> str | None:
        is_favoured, is_early = _is_favoured(block, self._blocks), block < self._blocks // 8
        if block < self._blocks // 16 and mix in ("Q3_K_M", "Q4_K_M"):
            return "Q5_K" if mix == "Q3_K_M" else "Q6_K"
        return {
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if is_early and not self._has_data else None),
            "Q4_0": "Q4_1" if is_early and self._has_data else None,
            "Q5_0": "Q5_1" if is_early and self._has_data else None,
            "Q2_K": "Q3_K",
            "Q2_K_S": "Q4_K" if is_early else None,
            "IQ3_M": "Q4_K" if is_early or (is_favoured and self.has_eight_experts) else None,
            "Q3_K_M": "Q4_K" if is_favoured or not self._is_falcon else None,
            "Q3_K_L": "Q4_K" if self._is_falcon else "Q5_K",
            "Q4_K_S": "Q5_K" if is_early and not self._is_falcon else None,
            "Q4_K_M": ("Q5_K" if self._is_falcon else "Q6_K") if is_favoured else None,
            "Q5_K_M": "Q6_K" if is_favoured else None,
        }.get(mix)

    def attention_output(self, mix: str) -> str | None:
        if self._is_falcon:
            return "Q4_K" if mix == "Q3_K_L" else None
        if self.has_eight_experts:
            return "Q5_K" if mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M") or mix[0] == "I" else None
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}.get(mix)


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth of the blocks, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def block_of(name: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", name)) else 0
