"""Stored tensors, and the bit streams in which they hold codes."""

import math
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import Array, contiguous, namespace
from ptq_cli.base.dtypes import DTYPES


@dataclass(frozen=True)
class Slot:
    """The dtype and shape of one stored tensor."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


def word_count(codes: int, bits: int, word_bytes: int) -> int:
    return -(-codes * bits // (8 * word_bytes))


def pack(codes: Array, bits: int, word_bytes: int) -> Array:
    """Each row of uint8 codes as a little-endian bit stream, zero-padded to whole words."""
    xp = namespace(codes)
    rows, count = codes.shape
    if spare := -count % 32:
        codes = xp.concat([codes, xp.zeros((rows, spare), dtype=xp.uint8, device=codes.device)], axis=1)
    stream = contiguous(codes)
    if bits == 4:
        pairs = stream.view(xp.int16)
        stream = xp.astype(pairs | (pairs >> 4), xp.uint8)
    elif bits < 8:
        # Eight codes fill a 64-bit word. Closing the gaps in pairs, fours and eights leaves `bits` bytes.
        words = stream.view(xp.int64)
        for lanes, low_half in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            words = (words & low_half) | ((words & ~low_half) >> (lanes * (8 - bits)))
        stream = words.view(xp.uint8).reshape(rows, -1, 8)[:, :, :bits].reshape(rows, -1)
    return contiguous(stream[:, : word_count(count, bits, word_bytes) * word_bytes])


def unpack(stream: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of each row of a bit stream."""
    stream = np.ascontiguousarray(stream).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    if bits == 4:
        pairs = stream.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    rows = len(stream)
    eights = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(rows, -1, bits)
    words = np.pad(eights, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
    codes = np.empty((rows, words.shape[1], 8), np.uint8)
    for position in range(8):
        codes[:, :, position] = (words[:, :, 0] >> (position * bits)) & ((1 << bits) - 1)
    return codes.reshape(rows, -1)[:, :count]


def pack_columns(codes: np.ndarray, bits: int) -> np.ndarray:
    """One bit stream of int32 words per column, running down the output axis."""
    return np.asarray(pack(codes.T, bits, 4).view(np.int32).T)


def unpack_columns(words: np.ndarray, bits: int, rows: int) -> np.ndarray:
    return unpack(words.T, bits, rows).T


def packed_columns_slot(shape: tuple[int, ...], bits: int) -> Slot:
    return Slot("I32", (word_count(shape[0], bits, 4), shape[1]))
