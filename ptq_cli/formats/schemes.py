"""Schemes: what is stored for a layer, apart from how its scales and codes are chosen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ptq_cli.base.arrays import Array
from ptq_cli.base.errors import InputError, suggest
from ptq_cli.formats.block_types import BLOCK_TYPES, BlockType, CodebookType
from ptq_cli.formats.elements import E2M1, E4M3, E5M2, ElementFormat, IntFormat
from ptq_cli.formats.scale_formats import E8m0Scales, FloatScales, Fp8Scales, ScaleFormat

Granularity = Literal["tensor", "channel", "group", "tile"]
ZeroPoints = Literal["none", "integer", "real"]


@dataclass(frozen=True)
class Block:
    """The part of an [outputs, inputs] matrix that shares a scale. None spans the whole axis."""

    rows: int | None
    columns: int | None

    @property
    def granularity(self) -> Granularity:
        if self.rows is None:
            return "tensor"
        if self.columns is None:
            return "channel"
        return "group" if self.rows == 1 else "tile"

    @property
    def label(self) -> str:
        sizes = {"group": f"g{self.columns}", "tile": f"{self.rows}x{self.columns}"}
        return sizes.get(self.granularity, self.granularity)

    def size(self, shape: tuple[int, int]) -> tuple[int, int]:
        return self.rows or shape[0], self.columns or shape[1]

    def count(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Blocks down and across a matrix, partial ones included."""
        rows, columns = self.size(shape)
        return -(-shape[0] // rows), -(-shape[1] // columns)


TENSOR = Block(None, None)
CHANNEL = Block(1, None)
FLOAT_SCALES = FloatScales()


@dataclass(frozen=True)
class Activations:
    """How a layer's input is quantized. A row of `block` is one token."""

    element: ElementFormat
    block: Block
    scale_format: ScaleFormat = FLOAT_SCALES
    asymmetric: bool = False
    spans_batch: bool = False
    """One dynamic scale serves all tokens of a batch, as in ONNX Runtime."""

    @property
    def needs_calibration(self) -> bool:
        return self.block == TENSOR or self.scale_format.has_global_scale


@dataclass(frozen=True)
class Scheme:
    name: str
    element: ElementFormat
    block: Block = CHANNEL
    scale_format: ScaleFormat = FLOAT_SCALES
    zero_points: ZeroPoints = "none"
    activations: Activations | None = None
    signed_scales: bool = False
    block_type: BlockType | None = None
    """The GGUF type that it is, which settles all the rest."""

    def scales_of(self, dtype: str, outer: Array | None = None) -> ScaleFormat:
        """The scale format of one matrix, given the dtype of its scales and their outer level."""
        return replace(self.scale_format, dtype=dtype, signed=self.signed_scales, outer=outer)

    @property
    def is_weight_only_integer(self) -> bool:
        return self.element.evenly_spaced and self.activations is None and self.block_type is None

    @property
    def has_fixed_groups(self) -> bool:
        """Whether a standard ties it to one group size and one scale format."""
        return self.scale_format.is_microscaling or self.block_type is not None

    @property
    def has_terms(self) -> bool:
        """Whether its scales are products of `Scales.terms`, and so cannot be chosen or moved one by one."""
        return self.block_type is not None and not self.block_type.has_plain_scales

    @property
    def codebook_type(self) -> CodebookType | None:
        """Its GGUF type, if that rounds runs of weights together."""
        return self.block_type if isinstance(self.block_type, CodebookType) else None

    @property
    def run_length(self) -> int:
        """The adjacent columns that error feedback has to take together."""
        return self.codebook_type.group if self.codebook_type else 1

    @property
    def shares_scale(self) -> bool:
        """Whether some scale spans the tensor, and so must be equal across a fused set."""
        return self.block == TENSOR or self.scale_format.has_global_scale

    @property
    def label(self) -> str:
        if self.block_type:
            return self.block_type.name
        return f"{self.name} {self.block.label}" + (" asym" if self.zero_points != "none" else "")


def scheme_key(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def gguf_scheme(kind: BlockType) -> Scheme:
    zero_points: ZeroPoints = "real" if kind.has_offsets else "none"
    is_signed = not (kind.has_offsets or kind.element.narrow or isinstance(kind, CodebookType))
    block = Block(1, kind.group)
    return Scheme(scheme_key(kind.name), kind.element, block, FLOAT_SCALES, zero_points, None, is_signed, kind)


_INT8 = IntFormat(8)
_NV = Block(1, 16), Fp8Scales()
_MX = Block(1, 32), E8m0Scales()

_NAMED = (
    # Below 8 bits the plan picks the group size from the model's widths.
    *(Scheme(f"w{bits}a16", IntFormat(bits), Block(1, 128)) for bits in range(2, 8)),
    Scheme("w8a16", _INT8),
    Scheme("w8a8", _INT8, activations=Activations(_INT8, CHANNEL)),
    Scheme("w8a8-static", _INT8, activations=Activations(_INT8, TENSOR)),
    Scheme("w4afp8", IntFormat(4), Block(1, 128), activations=Activations(E4M3, CHANNEL)),
    Scheme("fp8", E4M3, TENSOR, activations=Activations(E4M3, TENSOR)),
    Scheme("fp8-dynamic", E4M3, activations=Activations(E4M3, CHANNEL)),
    Scheme("fp8-block", E4M3, Block(128, 128), activations=Activations(E4M3, Block(1, 128))),
    Scheme("fp8-e5m2", E5M2),
    Scheme("nvfp4", E2M1, *_NV, activations=Activations(E2M1, *_NV)),
    Scheme("nvfp4a16", E2M1, *_NV),
    Scheme("mxfp4", E2M1, *_MX, activations=Activations(E2M1, *_MX)),
    Scheme("mxfp4a16", E2M1, *_MX),
    Scheme("mxfp4xfp8", E2M1, *_MX, activations=Activations(E4M3, Block(1, 128))),
    Scheme("mxfp8", E4M3, *_MX, activations=Activations(E4M3, *_MX)),
    Scheme("mxfp8a16", E4M3, *_MX),
    *map(gguf_scheme, BLOCK_TYPES.values()),
)
SCHEMES = {scheme.name: scheme for scheme in _NAMED}


def named_scheme(name: str, other_names: Iterable[str] = ()) -> Scheme:
    """Raises InputError for an unknown name, with the nearest of the schemes' names and the `other_names`."""
    key = scheme_key(name)
    if key == "int8":
        raise InputError(
            "The scheme 'int8' is ambiguous. Choose w8a16 (8-bit weights) or w8a8 (weights and activations)."
        )
    if key == "int4":
        raise InputError("There is no scheme 'int4'. Did you mean 'w4a16'?")
    if key not in SCHEMES:
        # llama.cpp's names are offered as it spells them.
        near, *names = (
            x.upper().replace("-", "_") if re.match(r"i?q\d", x) else x for x in (key, *SCHEMES, *other_names)
        )
        raise InputError(f"There is no scheme {name!r}. {suggest(near, names)}")
    return SCHEMES[key]
