"""The usual job in one native pass over the rows: mse scales for symmetric integers, and nearest codes."""

import math
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.dtypes import BFLOAT16, LIMITS, widen
from ptq_cli.formats.encode import SquaredErrors
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.scale_formats import FloatScales
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE
from ptq_cli.kernel import _native
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend
from ptq_cli.scales.choose import ScaleSettings, grid_of
from ptq_cli.scales.grid import Shaping
from ptq_cli.scales.mse import symmetric_rounds

# Between these, float32 holds the squares of a row's weights and errors.
_SAFE_SCALES = 2.0**-40, 2.0**30


@dataclass(frozen=True)
class OnePass:
    """Gives what `choose_scales` and `round_to_nearest` would."""

    settings: ScaleSettings
    dtype: str
    backend: CpuBackend
    width: int
    rounds: list[np.ndarray]

    @classmethod
    def of(cls, settings: ScaleSettings, dtype: str, columns: int, backend: Backend) -> "OnePass | None":
        """None unless the native pass covers these settings."""
        scheme, strategy, grid = settings.scheme, settings.strategy, grid_of(settings, dtype, None)
        width, candidates = scheme.block.columns or columns, strategy.options.get("candidates", 1)
        is_plain = type(grid.storable) is FloatScales and settings.shaping == Shaping() and not scheme.has_terms
        has_blocks = scheme.block.rows == 1 and columns % width == 0
        is_covered = strategy.name == "mse" and scheme.element.evenly_spaced and not grid.is_asymmetric
        if not (isinstance(backend, CpuBackend) and is_plain and has_blocks and is_covered):
            return None
        rounds = symmetric_rounds(grid, width, strategy.options["norm"], candidates, False) if candidates > 1 else []
        return cls(settings, dtype, backend, width, rounds)

    def quantize(self, rows: np.ndarray, limit: float) -> tuple[Quantized, SquaredErrors] | None:
        """None if a weight is not finite, or a scale is near the ends of its dtype or could take one past `limit`."""
        scheme, limits = self.settings.scheme, LIMITS[self.dtype]
        element, values = scheme.element, rows.view(np.uint16) if rows.dtype == BFLOAT16 else widen(rows)
        scales, codes = np.empty((len(rows), rows.shape[1] // self.width), np.float32), np.empty(rows.shape, np.uint8)
        sums = np.empty((len(rows), 3))
        least, most = (math.prod(float(end(abs(each))) for each in self.rounds) for end in (np.min, np.max))
        is_done = _native.quantize_rows(
            self.backend.name,
            np.ascontiguousarray(values),
            scales,
            codes,
            sums,
            lowest=element.lowest,
            highest=element.highest,
            code_offset=element.byte_offset,
            is_signed=scheme.signed_scales,
            dropped_bits=LIMITS["F32"].mantissa_bits - limits.mantissa_bits,
            smallest_scale=max(limits.smallest, SMALLEST_SCALE),
            least_start=max(limits.smallest_normal, _SAFE_SCALES[0]) * 1.02 / least,
            most_start=min(limit / (element.highest - element.lowest), limits.largest, _SAFE_SCALES[1]) / 1.03 / most,
            rounds=[each.tolist() for each in self.rounds],
            norm=self.settings.strategy.options["norm"],
            threads=self.backend.threads,
        )
        if not is_done:
            return None
        return Quantized(scheme, codes, Scales(scales)), SquaredErrors(sums[:, 0], sums[:, 1], int(sums[:, 2].sum()))
