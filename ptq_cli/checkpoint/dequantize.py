"""A quantized original seen as the float one that it stands for. Weights are dequantized as they are read."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow_keeping_nan, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import MANIFEST, Checkpoint, config_dtype, natural_order
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.elements import E2M1, E4M3, FP8_DTYPES
from ptq_cli.formats.packing import unpack

E8M0 = np.append(np.ldexp(np.float32(1), np.arange(255) - 127), np.float32("nan"))
_MX_GROUP, _CODES_IN_WORD = 32, 8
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
class Decoded(StoredTensor):
    """A float view of a weight that the source holds as `codes`."""

    codes: StoredTensor
    scales: StoredTensor

    @property
    def source_format(self) -> str:
        return self.codes.dtype

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        """The source's tensors that it takes the place of."""
        return self.codes, self.scales

    def read_flat(self, start: int, count: int) -> np.ndarray:
        size = self.size // self.shape[0]
        first, last = start // size, -(-(start + count) // size)
        with np.errstate(all="ignore"):
            values = narrow_keeping_nan(np.ascontiguousarray(self._decoded(slice(first, last))), self.dtype)
        return values.reshape(-1)[start - first * size :][:count]

    def release_flat(self, start: int, count: int) -> None:
        self.codes.release_flat(start * self.codes.size // self.size, count * self.codes.size // self.size)

    def _decoded(self, rows: slice) -> np.ndarray:
        raise NotImplementedError


class Mxfp4Stack(Decoded):
    """GPT-OSS's [experts, inputs, outputs], from blocks [experts, outputs, groups, 16] and their exponents."""

    source_format = "MXFP4"

    def _decoded(self, rows: slice) -> np.ndarray:
        blocks, exponents = self.codes.read(rows), self.scales.read(rows)
        levels = E2M1.levels.take(unpack(blocks.reshape(-1, _MX_GROUP // 2), 4, _MX_GROUP))
        values: np.ndarray = levels * E8M0[exponents.reshape(-1, 1)]
        return values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2)


@dataclass(frozen=True)
class PackedInt4(Decoded):
    """A matrix of symmetric integers in compressed-tensors' layout, as Kimi's experts are."""

    stated_shape: StoredTensor
    source_format = "INT4"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.scales, self.stated_shape

    def _decoded(self, rows: slice) -> np.ndarray:
        scales = widen(self.scales.read(rows))
        levels = unpack(self.codes.read(rows), 4, self.shape[1]).astype(np.float32) - 8
        values: np.ndarray = levels.reshape(*scales.shape, -1) * scales[:, :, None]
        return values


def packed_experts(checkpoint: Checkpoint, dtype: str) -> list[Decoded]:
    """A view of each such weight. None if other layers are packed too: that is a tool's result, and no original."""
    tensors = checkpoint.tensors
    packed = [name for name in tensors if name.endswith(("_proj_blocks", ".weight_packed"))]
    if any(".experts." not in f".{name}" for name in packed) or (checkpoint.folder / MANIFEST).exists():
        return []
    views = [(_mxfp4 if name.endswith("blocks") else _int4)(tensors[name], tensors, dtype) for name in packed]
    if taken := [view.name for view in views if view.name in tensors]:
        raise InputError(f"{checkpoint.name} holds {taken[0]} both packed and in float. Remove one of the two forms.")
    return views


def _mxfp4(blocks: StoredTensor, tensors: dict[str, StoredTensor], dtype: str) -> Decoded:
    name = blocks.name.removesuffix("_blocks")
    scales = tensors.get(f"{name}_scales")
    is_usual = scales and blocks.size and len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MX_GROUP // 2)
    if not (scales and is_usual and blocks.dtype == scales.dtype == "U8"):
        raise InputError(f"{blocks.name} is not MXFP4 with its exponents in {name}_scales. Give the float original.")
    experts, outputs, groups = scales.shape
    return Mxfp4Stack(dtype, (experts, groups * _MX_GROUP, outputs), name, blocks.path, -1, blocks, scales)


def _int4(words: StoredTensor, tensors: dict[str, StoredTensor], dtype: str) -> Decoded:
    name = words.name.removesuffix("_packed")
    scales, stated = tensors.get(f"{name}_scale"), tensors.get(f"{name}_shape")
    is_plain = not any(f"{name}_{extra}" in tensors for extra in ("zero_point", "g_idx", "global_scale"))
    if scales and stated and is_plain and stated.dtype in ("I32", "I64") and stated.shape == (2,):
        rows, columns = stated.read().tolist()
        has_codes = words.dtype == "I32" and words.size and words.shape == (rows, columns / _CODES_IN_WORD)
        has_scales = scales.dtype in WEIGHT_DTYPES and scales.size and scales.shape[:-1] == (rows,)
        if has_codes and has_scales and columns % scales.shape[1] == 0:
            return PackedInt4(dtype, (rows, columns), name, words.path, -1, words, scales, stated)
    raise InputError(
        f"{words.name} is already quantized, and not as symmetric int4 in groups, which ptq could read. "
        "Give the float original."
    )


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
