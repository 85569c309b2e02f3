"""Choosing scales for layers that a runtime fuses, and that therefore share a per-tensor or global scale."""

from itertools import accumulate, pairwise

import numpy as np

from ptq_cli.base.arrays import Array
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.rows import stacked
from ptq_cli.kernel.backend import Backend
from ptq_cli.scales.choose import ScaleSettings, choose_scales, describe_fallback


@np.errstate(all="ignore")
def choose_together(
    matrices: list[Array], settings: ScaleSettings, dtype: str, backend: Backend, importance: Array | None = None
) -> tuple[list[Scales], str | None]:
    """Searches the matrices as one, and gives each its own scales, with any fallback that was taken."""
    scales, fallen = choose_scales(stacked(matrices), settings, dtype, backend, importance)
    bounds = pairwise(accumulate((matrix.shape[0] for matrix in matrices), initial=0))
    is_by_rows = len(matrices) > 1 and settings.scheme.block.rows
    return [scales.take(slice(*rows)) if is_by_rows else scales for rows in bounds], describe_fallback(fallen, settings)
