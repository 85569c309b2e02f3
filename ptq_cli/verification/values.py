"""Checks that read the stored numbers: finite values, fused sets, and a runtime's rules."""

import re
from collections.abc import Iterator

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.finite import require_finite
from ptq_cli.formats.elements import FP8_DTYPES
from ptq_cli.formats.schemes import TENSOR
from ptq_cli.models.graph import module_of
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.targets import SERVING, objections, takes_negative_scales
from ptq_cli.release.contents import CACHE_SCALE, Contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import Manifest, QuantizedRecord
from ptq_cli.release.stored import StoredLayer
from ptq_cli.verification.lookup import served_lookup_problems, transformers_lookup_problems

_DIVISOR = re.compile(r".*\.(\w+_global_scale|input_scale)", re.S)
_CROSS_ATTENTION = re.compile(r"cross|encoder_attn")


def value_problems(checkpoint: Checkpoint, layers: list[StoredLayer], manifest: Manifest | None) -> Iterator[str]:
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


def target_problems(target: str, declared: Declared, contents: Contents) -> Iterator[str]:
    """Sentences on why `target` cannot run a folder: the planner's rules, and those that only files can break."""
    halves = list(objections(target, contents.layers, contents.graph))
    for layer in contents.layers:
        serves_nvfp4 = target in SERVING and layer.scheme.scale_format.has_global_scale
        is_safe = takes_negative_scales(target, layer) and not serves_nvfp4
        if not is_safe and (layer.scales().values < 0).any():
            halves.append(
                f"it may pick a kernel that needs positive scales ({layer.name}); quantize with --target {target}"
            )
        if target in SERVING and layer.scheme.is_weight_only_integer and not layer.layout.packed:
            halves.append(f"weight-only integers have to be packed ({layer.name})")
        if target not in SERVING and layer.layout.packed and layer.role.module in contents.graph.unpackable:
            halves.append(f"it fails on this architecture's packed layers ({layer.name})")
    if target in SERVING:
        halves += served_lookup_problems(target, declared, contents)
    else:
        halves += transformers_lookup_problems(declared, contents)
    if target != "vllm" and declared.has_online_transforms:
        halves.append("it passes over the transforms that the config asks for at run time")
    return (f"{target} cannot run this: {half}." for half in halves)
