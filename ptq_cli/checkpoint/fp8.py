"""A quantized original seen as the float one that it stands for. Weights are dequantized as they are read."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow_keeping_nan, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, config_dtype, natural_order
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.packed import E8M0, Decoded, packed_experts
from ptq_cli.formats.elements import E4M3, FP8_DTYPES

_SETTINGS_KEYS = ("quantization_config", "compression_config")
# Whatever its name, a scale multiplies.
_SCALE_SUFFIXES, _SCALE_LEAVES = ("_scale_inv", "_scale"), ("scale", "qscale_weight")
_RUN_TIME_SCALE = re.compile(r".*[._]((input|activation|output)_scale(_ub)?|(k|v|q|kv|prob)_scale|qscale_act)", re.S)
_USUAL_TILE = (128, 128)
# Without a negative zero or infinities, the exponent's bias is one more, and 0x80 is the only NaN.
_FNUZ = np.append(E4M3.levels[:127], np.float32(480)) / 2
_LEVELS = {dtype: element.levels for dtype, element in FP8_DTYPES.items()}
_LEVELS["F8_E4M3FNUZ"] = np.concatenate([_FNUZ, [np.nan], -_FNUZ[1:]], dtype=np.float32)


@dataclass(frozen=True)
class Dequantized(Decoded):
    tile: tuple[int, int]
    """The rows and columns that share a scale. Rows run on through the experts of a 3-D tensor."""

    def read_flat(self, start: int, count: int) -> np.ndarray:
        height, width = self.shape[-2:]
        first, last = start // width, -(-(start + count) // width)
        codes = self.codes.read_flat(first * width, (last - first) * width).view(np.uint8)
        values = _LEVELS[self.codes.dtype].take(codes).reshape(-1, width)
        down, across = -(-height // self.tile[0]), -(-width // self.tile[1])
        experts, rows = np.divmod(np.arange(first, last), height)
        bands = (experts * down + rows // self.tile[0]) % (self.scales.size // across)
        low = int(bands.min())
        stored = self.scales.read_flat(low * across, (int(bands.max()) + 1 - low) * across)
        flat = widen(stored) if self.scales.dtype in WEIGHT_DTYPES else E8M0[stored.view(np.uint8)]
        scales = flat.reshape(-1, across)
        with np.errstate(all="ignore"):
            values *= (scales if across == 1 else scales.repeat(self.tile[1], axis=1)[:, :width])[bands - low]
            return narrow_keeping_nan(values, self.dtype).reshape(-1)[start - first * width :][:count]


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with float views of its FP8 weights and 4-bit experts, and without their scales."""
    config, dtype = checkpoint.config, _float_dtype(checkpoint)
    packed = packed_experts(checkpoint, dtype)
    absorbed = {part.name: f"part of a weight in {view.source_format}" for view in packed for part in view.parts}
    tensors = {name: each for name, each in checkpoint.tensors.items() if name not in absorbed}
    weights = [each for each in tensors.values() if each.dtype in _LEVELS and _is_weight(each)]
    if not (weights or packed) or any(name.endswith(("_packed", "_scale_2", "qweight")) for name in tensors):
        return checkpoint
    if re.search(r"'location': '(input|output|k_cache|q_attn)'", str(config)):
        raise InputError(f"{checkpoint.name} rotates its activations at run time. Give its float original.")
    found = {weight.name: scales for weight in weights if (scales := _scales_of(weight.name, tensors))}
    if unscaled := [weight.name for weight in weights if weight.name not in found]:
        raise InputError(
            f"{checkpoint.name} holds FP8 weights with no scales beside them: {listing(unscaled)}. "
            "Give a checkpoint that has each weight's weight_scale or weight_scale_inv, or the float original."
        )
    tiles, views = list(dict.fromkeys(_stated_tiles(config))) or [_USUAL_TILE], {each.name: each for each in packed}
    for weight in weights:
        scales = found[weight.name]
        tile = _tile(weight, scales, tiles)
        views[weight.name] = Dequantized(dtype, weight.shape, weight.name, weight.path, -1, weight, scales, tile)
        absorbed[scales.name] = "FP8 scale, applied to its weight"
    for name, tensor in tensors.items():
        if name.endswith(("input_zero_point", "weight_zero_point")):
            if tensor.read().view(np.uint8).any():
                raise InputError(f"{name} is not zero, and FP8 has no zero points. Give the float original.")
            absorbed[name] = "FP8 zero point"
        elif _RUN_TIME_SCALE.fullmatch(name) and tensor.size <= max(tensor.shape, default=1):
            absorbed[name] = "FP8 scale for the source's activations"
    kinds = " and ".join(sorted({*(each.source_format for each in packed), *(["FP8"] if weights else [])}))
    tensors |= views
    return replace(
        checkpoint,
        tensors={name: tensors[name] for name in sorted(tensors, key=natural_order) if name not in absorbed},
        config=config and _without_settings(config),
        absorbed={name: (checkpoint.tensors[name], reason) for name, reason in absorbed.items()},
        notes=(f"The source is {kinds}. It is dequantized as it is read, and errors are measured against that.",),
    )


def _is_weight(tensor: StoredTensor) -> bool:
    return len(tensor.shape) > 1 and tensor.size > 0 and not tensor.name.endswith(("scale", "_scale_inv", "_point"))


def _scales_of(name: str, tensors: dict[str, StoredTensor]) -> StoredTensor | None:
    names = (
        *(name + suffix for suffix in _SCALE_SUFFIXES),
        *(name.removesuffix("weight") + leaf for leaf in _SCALE_LEAVES),
    )
    return next((tensors[each] for each in names if each in tensors), None)


def _float_dtype(checkpoint: Checkpoint) -> str:
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in WEIGHT_DTYPES and "scale" not in name:
            sizes[tensor.dtype] += tensor.size
    return config_dtype(checkpoint.config) or max(sizes, key=sizes.__getitem__, default="BF16")


def _stated_tiles(section: object) -> Iterator[tuple[int, int]]:
    for key, value in section.items() if isinstance(section, dict) else ():
        match key, value:
            case "weight_block_size" | "block_structure", [int(rows), int(columns)] if min(rows, columns) > 0:
                yield rows, columns
            case "weights", {"group_size": int(columns)} if columns > 0:
                yield 1, columns
            case _:
                yield from _stated_tiles(value)


def _tile(weight: StoredTensor, scales: StoredTensor, stated: list[tuple[int, int]]) -> tuple[int, int]:
    """The rows and columns that share a scale. Edge tiles may be partial, so the config's `stated` sizes decide."""
    *experts, height, width = weight.shape
    own = scales.shape[len(experts) :]
    if len(own) == 4 and own[1] == own[3] == 1:  # ModelOpt keeps the axes that each tile was reduced over
        own = own[::2]
    is_usable = scales.dtype in (*WEIGHT_DTYPES, "F8_E8M0", "U8") and len(experts) <= 1
    if is_usable and (scales.size == 1 or list(scales.shape[: len(experts)]) == experts):
        if scales.size == 1 or own in ((), (1,), (1, 1)):
            return height, width
        if own in ((height,), (height, 1)):
            return 1, width
        for rows, columns in (*stated, *([(1, 32)] if scales.dtype not in WEIGHT_DTYPES else [])):
            if own == (-(-height // rows), -(-width // columns)):
                return rows, columns
    raise InputError(
        f"{scales.name} is {scales.dtype} {list(scales.shape)}, which is not one scale for each tensor, channel or "
        f"{stated[0][0]}x{stated[0][1]} tile of {list(weight.shape)}. Check weight_block_size in config.json."
    )


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _SETTINGS_KEYS
    }
