"""Between an element format's values, its unsigned codes, and the bit streams that hold them."""

from functools import cache

import numpy as np

from ptq_cli.base.arrays import Array, contiguous, lookup, namespace
from ptq_cli.formats.elements import ElementFormat, FloatFormat, IntFormat

_FLOAT32_MANTISSA_BITS = 23


def encode(values: Array, element: ElementFormat) -> Array:
    """One uint8 per value of the format: a float's bit pattern, or an integer plus 2^(bits-1)."""
    xp = namespace(values)
    if isinstance(element, IntFormat):
        return xp.astype(values, xp.int8).view(xp.uint8) + (1 << (element.bits - 1))
    return lookup(_code_table(element), _leading_bits(values, element))


def decode(codes: Array, element: ElementFormat) -> Array:
    return lookup(value_table(element), codes)


@cache
def value_table(element: ElementFormat) -> np.ndarray:
    """The float32 value of every code; NaN where a float format has no finite one."""
    codes = np.arange(1 << element.bits)
    if isinstance(element, IntFormat):
        return (codes - (1 << (element.bits - 1))).astype(np.float32)
    exponent, mantissa = np.divmod(codes[: len(codes) // 2], 1 << element.mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << element.mantissa_bits)
    magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + element.min_exponent)
    magnitudes[magnitudes > element.highest] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def _leading_bits(values: Array, element: FloatFormat) -> Array:
    """The sign, exponent and first mantissa bits of float32s, which identify a value of the format."""
    dropped = _FLOAT32_MANTISSA_BITS - element.mantissa_bits
    return (values.view(namespace(values).int32) >> dropped) & ((1 << (32 - dropped)) - 1)


@cache
def _code_table(element: FloatFormat) -> np.ndarray:
    values = value_table(element)
    codes = np.flatnonzero(np.isfinite(values))
    table = np.zeros(1 << (9 + element.mantissa_bits), np.uint8)
    table[_leading_bits(values[codes], element)] = codes
    return table


def packed_bytes(count: int, bits: int, word_bytes: int) -> int:
    return -(-count * bits // (8 * word_bytes)) * word_bytes


def pack(codes: Array, bits: int, word_bytes: int) -> Array:
    """Each row of uint8 codes as a little-endian bit stream, zero-padded to whole words."""
    xp = namespace(codes)
    rows, count = codes.shape
    if spare := -count % 32:
        codes = xp.concat([codes, xp.zeros((rows, spare), dtype=xp.uint8, device=codes.device)], axis=1)
    stream = contiguous(codes)
    if bits < 8:
        # Eight codes fill a 64-bit word. Closing the gaps in pairs, fours and eights leaves `bits` bytes.
        words = stream.view(xp.int64)
        for lanes, low_half in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            words = (words & low_half) | ((words & ~low_half) >> (lanes * (8 - bits)))
        if bits == 4:
            stream = xp.astype(words, xp.int32).view(xp.uint8)
        else:
            stream = words.view(xp.uint8).reshape(rows, -1, 8)[:, :, :bits].reshape(rows, -1)
    return contiguous(stream[:, : packed_bytes(count, bits, word_bytes)])


def unpack(stream: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of each row of a bit stream."""
    stream = np.ascontiguousarray(stream).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    rows = len(stream)
    eights = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(rows, -1, bits)
    words = np.pad(eights, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
    codes = np.empty((rows, words.shape[1], 8), np.uint8)
    for position in range(8):
        codes[:, :, position] = (words[:, :, 0] >> (position * bits)) & ((1 << bits) - 1)
    return codes.reshape(rows, -1)[:, :count]
