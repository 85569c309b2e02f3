"""GGUF's blocks of 32 weights, filled with the codes of a scheme that is no GGUF type. docs/gguf.md has the mapping."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.layout import WeightLayout
from ptq_cli.release.stored import StoredLayer

BLOCK = 32
WHAT_WORKS = "a GGUF type, or w4a16, w5a16, symmetric w8a16 or mxfp4a16, per channel or in groups of a multiple of 32"

# By the element, and whether there are zero points.
_INTEGER_TYPES = {
    ("int4", False): Type.Q4_0,
    ("int4", True): Type.Q4_1,
    ("int5", False): Type.Q5_0,
    ("int5", True): Type.Q5_1,
    ("int8", False): Type.Q8_0,
}
# By the element and the scale format, for types that store the scales as the release does.
_NATIVE_TYPES = {("e2m1", "e8m0"): Type.MXFP4}


@dataclass
class Drift:
    """What rounding a layer's scales and offsets to fp16 did."""

    inexact: int = 0
    error: float = 0.0
    energy: float = 0.0

    @property
    def relative_error(self) -> float:
        return float(np.sqrt(self.error / (self.energy or 1)))


def block_type(layout: WeightLayout) -> Type | None:
    """The type that holds such a layer without rounding it again, if its rows are whole blocks."""
    scheme = layout.scheme
    if scheme.block_type:
        return Type[scheme.block_type.name]
    if scheme.block.columns and scheme.block.columns % BLOCK:
        return None
    native = _NATIVE_TYPES.get((scheme.element.name, scheme.scale_format.name))
    return native or _INTEGER_TYPES.get((scheme.element.name, scheme.zero_points != "none"))


def carried_rows(layer: StoredLayer, slices: list[slice], drift: Drift) -> Iterator[np.ndarray]:
    """The GGUF blocks of each slice of a layer's rows, as [rows, bytes]. `drift` gains the error of fp16 scales."""
    kind, scales, bits = block_type(layer.layout), layer.scales(), layer.scheme.element.bits
    height, width = layer.scheme.block.size(layer.shape)
    across = np.arange(0, layer.shape[1], BLOCK) // width
    for rows in slices:
        where = np.ix_(np.arange(rows.start, rows.stop) // height, across)
        codes, steps = layer.codes(rows).reshape(-1, BLOCK), scales.values[where].reshape(-1, 1)
        if kind is None or kind == Type.MXFP4:
            fields = layer.scheme.scale_format.store(steps)["_scale"], (codes[:, :16] & 15) | (codes[:, 16:] << 4)
            blocks = np.concatenate(fields, axis=1)
        else:
            zero_points = None if scales.zero_points is None else scales.zero_points[where].reshape(-1, 1)
            factors = _in_fp16(codes, steps, zero_points, 1 << (bits - 1), drift).astype(np.float32)
            factors[:, 1:] *= -1  # an offset is taken away
            blocks = BLOCK_TYPES[kind.name].pack(codes, np.stack([factors, np.ones_like(factors)], axis=2))
        yield blocks.reshape(rows.stop - rows.start, -1)


@np.errstate(over="ignore", invalid="ignore")
def _in_fp16(
    codes: np.ndarray, steps: np.ndarray, zero_points: np.ndarray | None, middle: int, drift: Drift
) -> np.ndarray:
    """Each block's scale, and for an asymmetric one the weight that code 0 stands for."""
    exact = steps.astype(np.float64)
    if zero_points is not None:
        exact = np.concatenate([exact, -(middle + zero_points) * exact], axis=1)
    rounded = exact.astype(np.float16)
    levels = codes - np.float32(middle if zero_points is None else 0)
    sums, squares = levels.sum(axis=1), np.einsum("ij,ij->i", levels, levels)

    def energy(fields: np.ndarray) -> float:
        step, offset = fields[:, 0], fields[:, 1:].sum(axis=1)
        return max(float((step**2 * squares + 2 * step * offset * sums + BLOCK * offset**2).sum()), 0.0)

    drift.inexact += int(np.count_nonzero(rounded != exact))
    drift.error += energy(rounded - exact) if np.isfinite(rounded).all() else np.inf
    drift.energy += energy(exact)
    return rounded
