"""The usual jobs in one native pass over the rows: mse scales for integers or the K-quants, and nearest codes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.block_types import BlockType
from ptq_cli.formats.encode import SquaredErrors
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.scale_formats import FloatScales
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE
from ptq_cli.kernel import _native
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend, native_rows
from ptq_cli.scales.choose import ScaleSettings, choose_scales, grid_of
from ptq_cli.scales.grid import Shaping
from ptq_cli.scales.mse import symmetric_rounds
from ptq_cli.scales.terms import nudges_for, trials_for

# Between these, float32 holds the squares of a row's weights and errors.
_SAFE_SCALES = 2.0**-40, 2.0**30
# No candidate's grid reaches this many times as far as the weights do.
_TERMS_HEADROOM = 8


@dataclass(frozen=True)
class OnePass:
    """Gives what `choose_scales` and `round_to_nearest` would."""

    settings: ScaleSettings
    dtype: str
    backend: CpuBackend
    importance: np.ndarray | None
    is_guess: bool

    @classmethod
    def of(
        cls,
        settings: ScaleSettings,
        dtype: str,
        columns: int,
        backend: Backend,
        importance: np.ndarray | None = None,
        is_guess: bool = False,
    ) -> "OnePass | None":
        """None unless the native pass covers these settings."""
        scheme, grid = settings.scheme, grid_of(settings, dtype, None)
        is_plain = type(grid.storable) is FloatScales and settings.shaping == Shaping()
        has_blocks = scheme.block.rows == 1 and columns % (scheme.block.columns or columns) == 0
        is_k_quant = scheme.block_type is not None and scheme.block_type.groups > 1
        is_covered = settings.strategy.name == "mse" and scheme.element.evenly_spaced
        is_covered &= is_k_quant or not grid.is_asymmetric
        if not (isinstance(backend, CpuBackend) and is_plain and has_blocks and is_covered):
            return None
        return cls(settings, dtype, backend, importance, is_guess)

    def quantize(self, rows: np.ndarray, limit: float) -> tuple[Quantized, SquaredErrors] | None:
        """None if a weight is not finite, or a scale is near the ends of its dtype or could take one past `limit`."""
        scheme, element = self.settings.scheme, self.settings.scheme.element
        codes, sums = np.empty(rows.shape, np.uint8), np.empty((len(rows), 3))
        arguments = {
            "body": self.backend.name,
            "values": native_rows(rows),
            "importance": None if self.importance is None else self.importance[None],
            "codes": codes,
            "sums": sums,
            "lowest": element.lowest,
            "highest": element.highest,
            "code_offset": element.byte_offset,
            "norm": self.settings.strategy.options["norm"],
            "threads": self.backend.threads,
        }
        if scheme.block_type and scheme.has_terms:
            scales = self._terms(scheme.block_type, rows.shape, limit, arguments)
        else:
            scales = self._float_scales(rows.shape, limit, arguments)
        if scales is None:
            return None
        return Quantized(scheme, codes, scales), SquaredErrors(sums[:, 0], sums[:, 1], int(sums[:, 2].sum()))

    def in_general(self, rows: np.ndarray) -> Scales:
        """The scales of finite rows that `quantize` does not take."""
        return choose_scales(rows, self.settings, self.dtype, self.backend, self.importance, is_guess=self.is_guess)[0]

    @property
    def _is_measured(self) -> bool:
        return self.importance is not None and not self.is_guess

    def _float_scales(self, shape: tuple[int, int], limit: float, arguments: dict[str, Any]) -> Scales | None:
        scheme, limits, options = self.settings.scheme, LIMITS[self.dtype], self.settings.strategy.options
        grid, width = grid_of(self.settings, self.dtype, None), scheme.block.size(shape)[1]
        rounds = symmetric_rounds(grid, width, options["norm"], options["candidates"], self._is_measured)
        least, most = (math.prod(float(end(abs(each))) for each in rounds) for end in (np.min, np.max))
        scales = np.empty(scheme.block.count(shape), np.float32)
        is_done = _native.quantize_rows(
            **arguments,
            scales=scales,
            is_signed=scheme.signed_scales,
            dropped_bits=LIMITS["F32"].mantissa_bits - limits.mantissa_bits,
            smallest_scale=max(limits.smallest, SMALLEST_SCALE),
            least_start=max(limits.smallest_normal, _SAFE_SCALES[0]) * 1.02 / least,
            most_start=min(limit / grid.steps, limits.largest, _SAFE_SCALES[1]) / 1.03 / most,
            rounds=[each.tolist() for each in rounds],
        )
        return Scales(scales) if is_done else None

    def _terms(self, kind: BlockType, shape: tuple[int, int], limit: float, arguments: dict[str, Any]) -> Scales | None:
        trials = trials_for(kind, self.settings.strategy.options["candidates"], self._is_measured)
        terms = np.empty((shape[0], shape[1] // kind.size, kind.kinds, 1 + kind.groups), np.float32)
        is_done = _native.quantize_term_rows(
            **arguments,
            terms=terms,
            most_multiplier=kind.multipliers[1],
            least_peak=_SAFE_SCALES[0],
            most_peak=min(limit, -kind.span[0]) / _TERMS_HEADROOM,
            stretches=trials.stretches.tolist(),
            shifts=trials.shifts.tolist(),
            factors=list(trials.factors),
            nudges=nudges_for(kind).tolist(),
        )
        return Scales.of_terms(terms, kind.element) if is_done else None
