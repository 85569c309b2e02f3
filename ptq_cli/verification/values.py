"""Checks that read the stored numbers: finite values, scales as recorded, and equal scales in fused layers."""

import re
from collections.abc import Iterator

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import require_finite
from ptq_cli.formats.elements import FP8_DTYPES
from ptq_cli.formats.schemes import TENSOR
from ptq_cli.models.graph import module_of
from ptq_cli.plan.fused import fused_sets
from ptq_cli.release.contents import CACHE_SCALE
from ptq_cli.release.manifest import Manifest, QuantizedRecord
from ptq_cli.release.stored import StoredLayer

_DIVISOR = re.compile(r".*\.(\w+_global_scale|input_scale)", re.S)
_CROSS_ATTENTION = re.compile(r"cross|encoder_attn")


def value_problems(checkpoint: Checkpoint, layers: list[StoredLayer], manifest: Manifest | None) -> Iterator[str]:
    """A sentence for each tensor with NaN or Inf, and each scale that is unusable or not as recorded."""
    broken = set()
    for name, tensor in checkpoint.tensors.items():
        try:
            for piece in tensor.pieces() if tensor.dtype in (*WEIGHT_DTYPES, *FP8_DTYPES) else ():
                require_finite(tensor, piece)
                if (fp8 := FP8_DTYPES.get(tensor.dtype)) and np.isnan(fp8.levels).take(piece.view(np.uint8)).any():
                    raise InputError
        except InputError:
            broken.add(name)
            yield f"{name} holds NaN or Inf."
            continue
        divides = _DIVISOR.fullmatch(name) or (CACHE_SCALE.fullmatch(name) and name.endswith("_scale"))
        if divides and tensor.dtype in WEIGHT_DTYPES and not (widen(tensor.read()) > 0).all():
            broken.add(name)
            yield f"{name} is zero or negative, and runtimes divide by it."
    for layer in layers:
        if broken.isdisjoint(layer.slots()):
            record = manifest.stored.get(layer.name) if manifest else None
            yield from _scale_problems(layer, record if isinstance(record, QuantizedRecord) else None)


def _scale_problems(layer: StoredLayer, record: QuantizedRecord | None) -> Iterator[str]:
    scales = layer.scales().values
    ends = float(np.abs(scales).min()), float(np.abs(scales).max())
    if not np.isfinite(ends[1]):
        yield f"The scales of {layer.name} come to NaN or Inf."
    elif ends[1] == 0:
        yield f"All scales of {layer.name} are zero."
    elif record and not np.allclose(ends, (record.scale_min, record.scale_max), rtol=1e-6, atol=0):
        stated = f"{record.scale_min:.4g} to {record.scale_max:.4g}"
        yield f"The scales of {layer.name} run from {ends[0]:.4g} to {ends[1]:.4g}, and the manifest says {stated}."
    elif record and not record.storage.signed_scales and scales.min() < 0:
        yield f"{layer.name} has negative scales, and the manifest says that it has none."
    if record and record.inputs and (stated_scale := record.inputs.scale) is not None:
        for name in layer.slots():
            is_inputs = name.endswith((".input_scale", ".input_global_scale"))
            if is_inputs and (found := widen(layer.checkpoint.tensors[name].read()).item()) != stated_scale:
                yield f"{name} is {found:.6g}, and the manifest says {stated_scale:.6g}."


def fused_problems(layers: list[StoredLayer], shares_tensor_scales: bool) -> Iterator[str]:
    """Sentences on fused layers whose shared scales differ. Runtimes redo FP8's, so only ptq promises equal ones."""
    by_name = {layer.name: layer for layer in layers}
    for names in fused_sets(by_name):
        members = [by_name[name] for name in names]
        if len({(layer.scheme, layer.layout.scale_dtype, layer.shape[1]) for layer in members}) > 1:
            continue
        scheme, suffixes = members[0].scheme, ["weight_global_scale"]
        suffixes += ["weight_scale"] if scheme.block == TENSOR and shares_tensor_scales else []
        if not _CROSS_ATTENTION.search(names[0]):
            suffixes += ["input_global_scale", *(["input_scale"] if scheme.element.name == "int8" else [])]
        for suffix in suffixes:
            parts = [f"{module_of(name)}.{suffix}" for name in names]
            if parts[0] in members[0].slots():
                values = [widen(members[0].checkpoint.tensors[part].read()).item() for part in parts]
                if len(set(values)) > 1:
                    pairs = (f"{part} is {value:.6g}" for part, value in zip(parts, values, strict=True))
                    yield f"Fused layers need equal scales, but {listing(pairs)}."
