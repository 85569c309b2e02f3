"""Writing one layer, or one kept tensor, into its planned place."""

from collections.abc import Iterator

import numpy as np

from ptq_cli.base.dtypes import LIMITS, narrow, widen
from ptq_cli.base.errors import CheckError, InputError
from ptq_cli.checkpoint.shards import ShardWriter
from ptq_cli.formats.encode import SquaredErrors
from ptq_cli.formats.static import input_stem, store_static
from ptq_cli.release.manifest import BiasGrid
from ptq_cli.release.records import WrittenLayer, written_layer
from ptq_cli.release.results import KeptTensor, QuantizedLayer


@np.errstate(all="ignore")
def write_layer(quantized: QuantizedLayer, shards: ShardWriter) -> WrittenLayer:
    """Writes a layer's codes and scales, from any thread, and returns its record. Raises CheckError on a ruined one."""
    layer, errors = quantized.layer, []

    def codes() -> Iterator[np.ndarray]:
        for piece, own_errors in quantized.codes:
            errors.append(own_errors)
            yield piece

    shards.write_pieces(layer.name + layer.layout.code_suffix, codes())
    scales = {layer.name + suffix: values for suffix, values in layer.layout.store_scales(quantized.scales).items()}
    if static := quantized.inputs.static_scale:
        scales |= store_static(input_stem(layer.name), static, layer.scale_dtype)
    for name, values in scales.items():
        shards.write(name, values)
    return written_layer(quantized, SquaredErrors.joined(errors))


def write_kept(kept: KeptTensor, dtype: str, bits: int | None, shards: ShardWriter) -> BiasGrid | None:
    """Writes a tensor in a float `dtype`, or as it is. With `bits`, it rounds to a symmetric grid, and returns that."""
    name, tensor, grid = kept.name, kept.source.tensors[kept.name], None
    if bits is None and name not in kept.source.edits and dtype == tensor.dtype:
        shards.copy(tensor)
        return None
    if bits is not None:
        peak = float(np.abs(widen(kept.source.read(name))).max())
        grid = BiasGrid(bits=bits, scale=peak / ((1 << (bits - 1)) - 1) or 1.0)

    def stored(values: np.ndarray) -> np.ndarray:
        if grid:
            values = (np.round(values.astype(np.float64) / grid.scale) * grid.scale).astype(np.float32)
        if np.abs(values).max(initial=0) <= LIMITS[dtype].largest:
            return narrow(values, dtype)
        if dtype != tensor.dtype:
            raise InputError(f"{name} has values beyond the range of {dtype}. Use --keep-dtype bf16, or leave it out.")
        raise CheckError(f"A transform takes {name} beyond the range of {dtype}. Remove that step.")

    shards.write_pieces(name, (stored(widen(values)) for values in kept.source.slices(name)))
    return grid
