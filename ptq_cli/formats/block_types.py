"""ggml's block types: what each block holds, and in which bits. docs/gguf.md has the table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.codebook_blocks import LAYOUTS, SIZE, CodebookBlock
from ptq_cli.formats.elements import CODEBOOKS, IQ4, CodebookFormat, ElementFormat, IntFormat

Field = Literal["factors", "multipliers", "codes"]


class Piece(NamedTuple):
    """`width` bits, from bit `low`, of `length` values of a field, which go to bit `shift` of as many bytes."""

    field: Field
    first: int
    length: int
    low: int
    width: int
    byte: int
    shift: int


@dataclass(frozen=True)
class BlockType:
    """A weight is scale * level, or with offsets scale * code - offset.

    Each group's scale is the block's fp16 factor times the group's whole multiplier, and so is its offset. In a block
    of one group the multipliers are 1, and are not stored.
    """

    name: str
    element: ElementFormat
    size: int
    group: int
    pieces: tuple[Piece, ...]
    has_offsets: bool = False
    multipliers: tuple[int, int] = (1, 1)
    """The lowest and the highest."""

    @property
    def groups(self) -> int:
        return self.size // self.group

    @property
    def kinds(self) -> int:
        """How many factors a block has: that of its scales, and any of its offsets."""
        return 1 + self.has_offsets

    @property
    def has_plain_scales(self) -> bool:
        """Whether a block has one fp16 scale and nothing else, as any other scheme's group may."""
        return self.groups == self.kinds == 1

    @cached_property
    def nbytes(self) -> int:
        return max(piece.byte + piece.length for piece in self.pieces)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.size

    @property
    def span(self) -> tuple[float, float]:
        """The lowest and the highest weight that a block can hold, with the largest factors that fp16 has."""
        scale, element = LIMITS["F16"].largest * self.multipliers[1], self.element
        if self.has_offsets:
            return -scale, scale * (element.highest - element.lowest)
        return scale * element.lowest, scale * -element.lowest

    def pack(self, codes: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """The bytes [rows, bytes] of uint8 `codes` [rows, columns], under `terms` as `Scales` has them."""
        terms = terms.reshape(-1, self.kinds, 1 + self.groups)
        factors = (terms[:, :, 0] * self._signs).astype("<f2")
        multipliers = (terms[:, :, 1:] + self._bias).astype(np.int8).reshape(len(terms), -1)
        fields = {"factors": factors, "multipliers": multipliers, "codes": codes.reshape(-1, self.size)}
        # With the blocks along the last axis, each piece is a few passes over contiguous bytes.
        columns = {name: np.ascontiguousarray(values.view(np.uint8).T) for name, values in fields.items()}
        columns["codes"] = columns["codes"] ^ self._sign_bit
        blocks = np.zeros((self.nbytes, len(terms)), np.uint8)
        for field, first, length, low, width, byte, shift in self.pieces:
            bits = columns[field][first : first + length] & ((1 << width) - 1 << low)
            blocks[byte : byte + length] |= _shifted(bits, shift - low)
        return np.ascontiguousarray(blocks.T).reshape(len(codes), -1)

    def codes_in(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._field(rows, "codes", self.size) ^ self._sign_bit).reshape(len(rows), -1)

    def terms_in(self, rows: np.ndarray) -> np.ndarray:
        factors = self._field(rows, "factors", 2 * self.kinds).view("<f2") * self._signs
        terms = np.ones((len(factors), self.kinds, 1 + self.groups), np.float32)
        terms[:, :, 0] = factors
        if self.groups > 1:
            multipliers = self._field(rows, "multipliers", self.kinds * self.groups).view(np.int8)
            terms[:, :, 1:] = multipliers.reshape(-1, self.kinds, self.groups) - self._bias
        return terms.reshape(len(rows), -1, *terms.shape[1:])

    def _field(self, rows: np.ndarray, name: Field, count: int) -> np.ndarray:
        blocks = rows.reshape(-1, self.nbytes).T
        values = np.zeros((count, blocks.shape[1]), np.uint8)
        for field, first, length, low, width, byte, shift in self.pieces:
            if field == name:
                bits = np.ascontiguousarray(blocks[byte : byte + length]) & ((1 << width) - 1 << shift)
                values[first : first + length] |= _shifted(bits, low - shift)
        return np.ascontiguousarray(values.T)

    @property
    def _signs(self) -> np.ndarray:
        """Q4_1 and Q5_1 add their offset, where the K-quants take it away."""
        return np.array([1, -1 if self.groups == 1 else 1][: self.kinds], np.float32)

    @property
    def _bias(self) -> int:
        """Signed numbers of 8 bits are stored as two's complement, and shorter ones counted from their lowest."""
        return -self.multipliers[0] if -128 < self.multipliers[0] < 0 else 0

    @property
    def _sign_bit(self) -> int:
        return 0x80 if self.element.bits == 8 else 0


@dataclass(frozen=True)
class CodebookType(BlockType):
    """A type whose runs of weights are vectors of a codebook. Its multipliers are odd."""

    element: CodebookFormat

    @classmethod
    def named(cls, name: str, group: int, most_multiplier: int) -> "CodebookType":
        return cls(name, CODEBOOKS[name], SIZE, group, (), False, (1, most_multiplier))

    @cached_property
    def nbytes(self) -> int:
        return len(LAYOUTS[self.name]) // 8

    def pack(self, codes: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return self._block.pack(codes.reshape(-1, SIZE), terms.reshape(-1, 1 + self.groups)).reshape(len(codes), -1)

    def codes_in(self, rows: np.ndarray) -> np.ndarray:
        return self._block.codes_in(rows.reshape(-1, self.nbytes)).reshape(len(rows), -1)

    def terms_in(self, rows: np.ndarray) -> np.ndarray:
        return self._block.terms_in(rows.reshape(-1, self.nbytes)).reshape(len(rows), -1, 1, 1 + self.groups)

    @cached_property
    def _block(self) -> CodebookBlock:
        return CodebookBlock(self.element, self.group, tuple(LAYOUTS[self.name]))


def _shifted(bits: np.ndarray, places: int) -> np.ndarray:
    """NumPy has vector loops for products and quotients of bytes, but not for shifts on every processor."""
    return np.asarray(bits * np.uint8(1 << places) if places >= 0 else bits // np.uint8(1 << -places))


def _plane(field: Field, count: int, low: int, width: int, run: int) -> list[Piece]:
    """Bits of `count` values. Each `run` of them fills the next bits of as many bytes, until those are full."""
    per_byte = 8 // width
    return [
        Piece(field, index * run, run, low, width, index // per_byte * run, index % per_byte * width)
        for index in range(count // run)
    ]


def _factors(kinds: int) -> list[Piece]:
    return _plane("factors", 2 * kinds, 0, 8, 2 * kinds)


def _in_turn(*planes: list[Piece]) -> tuple[Piece, ...]:
    pieces: list[Piece] = []
    for plane in planes:
        start = max((piece.byte + piece.length for piece in pieces), default=0)
        pieces += [piece._replace(byte=start + piece.byte) for piece in plane]
    return tuple(pieces)


_NIBBLES, _FIFTH_BITS = _plane("codes", 32, 0, 4, 16), _plane("codes", 32, 4, 1, 1)
# Of eight scales and eight offsets, the first four of each keep their six bits together.
_SIX_BITS = [
    piece
    for kind in (0, 1)
    for piece in (
        Piece("multipliers", 8 * kind, 4, 0, 6, 4 * kind, 0),
        Piece("multipliers", 8 * kind + 4, 4, 4, 2, 4 * kind, 6),
        Piece("multipliers", 8 * kind + 4, 4, 0, 4, 8, 4 * kind),
    )
]
_Q2_K = _in_turn(_plane("multipliers", 32, 0, 4, 16), _plane("codes", 256, 0, 2, 32), _factors(2))
_Q3_K = _in_turn(
    *(_plane("codes", 256, 2, 1, 32), _plane("codes", 256, 0, 2, 32)),
    *(_plane("multipliers", 16, 0, 4, 8), _plane("multipliers", 16, 4, 2, 4), _factors(1)),
)
_Q4_K = _in_turn(_factors(2), _SIX_BITS, _plane("codes", 256, 0, 4, 32))
_Q5_K = _in_turn(_factors(2), _SIX_BITS, _plane("codes", 256, 4, 1, 32), _plane("codes", 256, 0, 4, 32))
_Q6_K = _in_turn(
    _plane("codes", 256, 0, 4, 64), _plane("codes", 256, 4, 2, 32), _plane("multipliers", 16, 0, 8, 16), _factors(1)
)
_IQ4_XS = _in_turn(
    _factors(1), _plane("multipliers", 8, 4, 2, 1), _plane("multipliers", 8, 0, 4, 1), _plane("codes", 256, 0, 4, 16)
)

# From the fewest bits to the most. Among types of one size, the one that usually loses least comes first.
BLOCK_TYPES = {
    each.name: each
    for each in (
        CodebookType.named("IQ1_S", 32, 15),
        CodebookType.named("IQ1_M", 16, 15),
        CodebookType.named("IQ2_XXS", 32, 31),
        CodebookType.named("IQ2_XS", 16, 31),
        CodebookType.named("IQ2_S", 16, 31),
        BlockType("Q2_K", IntFormat(2), 256, 16, _Q2_K, True, (0, 15)),
        CodebookType.named("IQ3_XXS", 32, 31),
        CodebookType.named("IQ3_S", 32, 31),
        BlockType("Q3_K", IntFormat(3), 256, 16, _Q3_K, False, (-32, 31)),
        BlockType("IQ4_XS", IQ4, 256, 32, _IQ4_XS, False, (-32, 31)),
        BlockType("Q4_K", IntFormat(4), 256, 32, _Q4_K, True, (0, 63)),
        BlockType("IQ4_NL", IQ4, 32, 32, _in_turn(_factors(1), _NIBBLES)),
        BlockType("Q4_0", IntFormat(4), 32, 32, _in_turn(_factors(1), _NIBBLES)),
        BlockType("Q4_1", IntFormat(4), 32, 32, _in_turn(_factors(2), _NIBBLES), True),
        BlockType("Q5_K", IntFormat(5), 256, 32, _Q5_K, True, (0, 63)),
        BlockType("Q5_0", IntFormat(5), 32, 32, _in_turn(_factors(1), _FIFTH_BITS, _NIBBLES)),
        BlockType("Q5_1", IntFormat(5), 32, 32, _in_turn(_factors(2), _FIFTH_BITS, _NIBBLES), True),
        BlockType("Q6_K", IntFormat(6), 256, 16, _Q6_K, False, (-128, 127)),
        # llama.cpp never writes -128, and some of its kernels negate codes.
        BlockType("Q8_0", IntFormat(8, narrow=True), 32, 32, _in_turn(_factors(1), _plane("codes", 32, 0, 8, 32))),
    )
}


def nearest_type(wanted: BlockType, width: int) -> BlockType | None:
    """The smallest type with at least the bits of `wanted` that divides rows of `width`, if any does."""
    fitting = (each for each in (wanted, *BLOCK_TYPES.values()) if width % each.size == 0)
    return next((each for each in fitting if each.bits_per_weight >= wanted.bits_per_weight), None)
