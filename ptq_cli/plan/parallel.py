"""Whether tensor parallelism can split a model's layers over several GPUs."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ptq_cli.models.graph import module_of
from ptq_cli.plan.plan import Weight

_CUT_BY_INPUTS = re.compile("o_proj|down_proj|out_proj|w2|wo|fc2|dense|dense_4h_to_h")
_CUT_BY_OUTPUTS = re.compile("(q|gate|up|gate_up|qkv|q_b)_proj|w1|w3|wq|fc1|dense_h_to_4h")
_CUT_BY_HEADS = re.compile("k_proj|v_proj|wk|wv")
_WORD_BITS = 32


def parts_of(layer: Weight, ways: int, config: dict[str, Any]) -> tuple[int, int]:
    """Into how many parts a layer's rows and its columns are cut. Too few key and value heads are repeated."""
    leaf = module_of(layer.name).rpartition(".")[2]
    if _CUT_BY_HEADS.fullmatch(leaf):
        return min(ways, _count(config, "num_key_value_heads") or ways), 1
    return ways if _CUT_BY_OUTPUTS.fullmatch(leaf) else 1, ways if _CUT_BY_INPUTS.fullmatch(leaf) else 1


def split_objections(ways: int, layers: Sequence[Weight], config: dict[str, Any]) -> Iterator[str]:
    """Half-sentences on why these layers cannot be split over that many GPUs."""
    for layer in layers if ways > 1 else ():
        (rows, columns), (down, across), block = layer.shape, parts_of(layer, ways, config), layer.scheme.block
        # A cut may not fall inside a group, nor inside a packed word.
        per_word = _WORD_BITS // math.gcd(_WORD_BITS, layer.scheme.element.bits)
        width = math.lcm(block.columns or 1, per_word if layer.scheme.is_weight_only_integer else 1)
        if across > 1 and columns % (across * width):
            yield f"{columns} columns cannot be split into {across} parts that are multiples of {width} ({layer.name})"
        if down > 1 and rows % (down * (height := block.rows or 1)):
            yield f"{rows} rows cannot be split into {down} parts that are multiples of {height} ({layer.name})"
    if (heads := _count(config, "num_attention_heads")) % ways:
        yield f"{heads} attention heads cannot be split into {ways} parts"
    if (shared := _count(config, "num_key_value_heads")) and shared % ways and ways % shared:
        yield f"{shared} key and value heads can be neither split into {ways} parts nor repeated to fill them"


def _count(config: dict[str, Any], key: str) -> int:
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    return count if isinstance(count := text.get(key), int) and count > 0 else 0
