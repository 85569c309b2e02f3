"""What `ptq inspect` can tell of another tool's compressed-tensors checkpoint, which records no errors."""

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint, natural_order
from ptq_cli.formats.quantized import Scales
from ptq_cli.models.graph import REASONS
from ptq_cli.release.contents import Contents
from ptq_cli.release.figures import figure, scale_figures
from ptq_cli.release.manifest import Storage, Summary
from ptq_cli.release.records import totals
from ptq_cli.release.stored import StoredLayer
from ptq_cli.report.formats import Document


def foreign_document(checkpoint: Checkpoint, contents: Contents) -> Document:
    tensors = {layer.name: _record(layer) for layer in contents.layers}
    for name, tensor in contents.kept.items():
        reason = REASONS.get(contents.graph.roles[name].kind, "ignored")
        tensors[name] = {"shape": list(tensor.shape), "dtype": tensor.dtype, "quantized": False, "reason": reason}
    summary = totals(contents.layers, list(contents.kept.values()), checkpoint.nbytes)
    return without_manifest("compressed-tensors") | {
        "summary": dict.fromkeys(Summary.model_fields) | summary,
        "tensors": {name: tensors[name] for name in sorted(tensors, key=natural_order)},
    }


def without_manifest(layout: str) -> Document:
    note = "There is no ptq manifest, so errors are unknown. `ptq verify --against SOURCE` measures them."
    return {"layout": layout, "recipe": None, "calibration": None, "summary": None, "notes": [note]}


def intact_scales(layer: StoredLayer) -> Scales:
    """A layer's scales. Raises InputError if its tensors have the wrong shapes, or the scales are not finite."""
    problems = layer.misfits()
    with np.errstate(all="ignore"):
        if problems or not np.isfinite((scales := layer.scales()).values).all():
            problem = problems[0] if problems else f"The scales of {layer.name} hold NaN or Inf."
            raise InputError(f"{problem} `ptq verify` lists all that is wrong.")
    return scales


def _record(layer: StoredLayer) -> Document:
    scales = intact_scales(layer).values
    storage = Storage.of(layer.layout, 0).model_dump(mode="json") | {"signed_scales": bool((scales < 0).any())}
    return {
        "shape": list(layer.shape),
        "dtype": layer.layout.scale_dtype,
        "quantized": True,
        "module": layer.role.module,
        "scheme": layer.scheme.name,
        "storage": storage,
        "bits_per_weight": figure(layer.layout.bits / (layer.shape[0] * layer.shape[1])),
        **scale_figures(scales),
        **dict.fromkeys(("sqnr_db", "clipped", "inputs", "fallback")),
        "worst_channels": [],
    }
