"""Measuring a release against its source, from the files of both."""

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.calibration.transforms.hadamard import rotated
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.columns import columns_of
from ptq_cli.checkpoint.dequantize import dequantized
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import unstacked
from ptq_cli.formats.encode import row_energy
from ptq_cli.formats.layout import as_matrix
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Plan, Rotation
from ptq_cli.plan.rotation import with_rotations
from ptq_cli.plan.rules import Rules
from ptq_cli.plan.survey import roles_in
from ptq_cli.recipe.model import Recipe, Transform
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.manifest import KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import as_planned
from ptq_cli.verification.result import Check, judged
from ptq_cli.verification.structure import ParsedRelease

_EXACT_DB = 0.05
_TRANSFORMED_DB = 0.5
_LOSSLESS_DB = 100.0
_BF16_DB = 45.0  # what rounding to bf16 leaves, with a margin
_FP16_SMALLEST = 2.0**-24
_FITTING_ROUNDS = 6


def source_checks(
    source: Checkpoint, release: ParsedRelease, progress: Progress
) -> tuple[Check, Check, dict[str, float]]:
    """The check that `release` has the source's tensors, the check of its errors, and each layer's measured SQNR."""
    layers, kept, manifest = release.layers, release.kept, release.manifest
    mismatches = []
    if manifest:
        changed = manifest.source.changed_files(source)
        mismatches += [f"{name} of {source.name} is not the file that was quantized." for name in changed]
        rotations, source = _rotations(as_planned(source, manifest), manifest)
    else:
        rotations, source = [], dequantized(source)
        source = unstacked(source, source.tensors.keys() - kept.keys())
    edited = rotated(source, rotations)
    names = {*kept, *(layer.name for layer in layers)}
    is_tied = manifest is None and (source.config or {}).get("tie_word_embeddings") is not False
    for name in sorted(names ^ source.tensors.keys()):
        if not (is_tied and name == "lm_head.weight"):
            lacking = "the release" if name in source.tensors else source.name
            mismatches.append(f"{name} is missing from {lacking}.")
    rescalings = [record for record in manifest.transforms if record.producer] if manifest else []
    producers = [f"{record.producer}" for record in rescalings]
    by_rows = {*producers, *(name.removesuffix("weight") + "bias" for name in producers)}
    by_columns = {name for record in rescalings for name in record.layers}

    moved, tuned = [], manifest.distillation.norms if manifest and manifest.distillation else {}
    for name in (name for name in kept if name in source.tensors):
        record = manifest.stored[name] if manifest else None
        if kept[name].shape != source.tensors[name].shape:
            mismatches.append(f"{name} has another shape in {source.name}.")
        elif name not in by_rows and not _is_kept(kept[name], edited, name, record, tuned.get(name)):
            moved.append(name)
    # Another tool's norms and biases differ where it has rescaled the layers beside them, and it leaves no record.
    excused = [] if manifest else [name for name in moved if len(kept[name].shape) == 1]
    mismatches += [f"{name} differs from the source's." for name in moved if name not in excused]
    notes = []
    if is_unrecorded := bool(excused):
        notes.append(
            f"{listing(excused)} differ from the source's, as after smoothing. So each layer's rows and columns were "
            "rescaled to fit before it was measured, and a wrong scale would not show."
        )

    measured, misstated = {}, []
    progress.start("Measuring", len(layers))
    for layer in (layer for layer in layers if layer.name in source.tensors):
        tensor, record = source.tensors[layer.name], manifest.stored[layer.name] if manifest else None
        if tensor.dtype not in WEIGHT_DTYPES or tensor.shape != (tuple(record.shape) if record else layer.shape):
            mismatches.append(f"{layer.name} has another shape, or is not float, in {source.name}.")
            continue
        original = widen(as_matrix(edited.read(layer.name), layer.output_axis))
        restored = layer.quantized().dequantize("F32")
        if isinstance(record, QuantizedRecord) and (runs := record.storage.column_runs):
            restored = restored[:, columns_of(runs, restored.shape[1]).argsort()]
        axes = [axis for axis, rescaled in enumerate((by_columns, by_rows)) if is_unrecorded or layer.name in rescaled]
        found = measured[layer.name] = _sqnr(_fitted(original, restored, axes), restored)
        if isinstance(record, QuantizedRecord):
            gap = min(found, _LOSSLESS_DB) - min(record.sqnr_db, _LOSSLESS_DB)
            if axes:
                # Fitted factors take up some of the error, which raises the figure, and of the signal, which lowers it.
                gap = min(0.0, gap - 10 * np.log10(1 - 10 ** (-max(record.sqnr_db, 0.1) / 10)))
            if abs(gap) > (_TRANSFORMED_DB if record.transformed else _EXACT_DB):
                misstated.append(misstatement(layer.name, found, record))
        else:
            misstated += ruin(layer.name, found)
        progress.advance(1)
    return (
        judged("source", mismatches, f"It has every tensor of {source.name}.", notes),
        judged("errors", misstated, f"The errors of {len(measured)} layers were measured from the files."),
        measured,
    )


def misstatement(name: str, sqnr: float, record: QuantizedRecord) -> str:
    return f"{name} has an SQNR of {sqnr:.2f} dB, and the manifest says {record.sqnr_db:.2f}."


def ruin(name: str, sqnr: float) -> list[str]:
    return [f"{name} has an SQNR of {sqnr:.1f} dB: nothing of the source's weight is left."] * (sqnr <= 0)


def _rotations(source: Checkpoint, manifest: Manifest) -> tuple[list[Rotation], Checkpoint]:
    """The release's rotations, planned again since they need no data, and `source` with its head untied if need be."""
    if not (spaces := {record.space for record in manifest.transforms if record.kind == "hadamard"}):
        return [], source
    step = Transform(kind="hadamard", residual="residual" in spaces)
    try:
        plan = with_rotations(Plan(source, Recipe(), Rules(), roles_in(source, ModelCode())[0]), step)
    except InputError:
        return [], source  # it is another model, as its tensors will show
    return plan.rotations, plan.source


def _is_kept(stored: StoredTensor, source: EditedCheckpoint, name: str, record: object, tuned: float | None) -> bool:
    """Whether `stored` equals the source's tensor, up to what a transform, a bias grid or being `tuned` explains."""
    original = source.tensors[name]
    if stored.equals(original) and name not in source.edits:
        return True
    if stored.dtype not in WEIGHT_DTYPES or original.dtype not in WEIGHT_DTYPES or not stored.size:
        return False
    if isinstance(record, KeptRecord) and record.narrowed_to and not (name in source.edits or tuned):
        return stored.read().tobytes() == narrow(original.read(), record.narrowed_to).tobytes()
    if isinstance(record, KeptRecord) and not (record.grid or name in source.edits or tuned):
        return False
    expected, found = (
        np.atleast_2d(widen(each)).reshape(-1, each.shape[-1] if each.ndim else 1)
        for each in (source.read(name), stored.read())
    )
    if isinstance(record, KeptRecord) and record.grid:
        return bool(np.abs(found - expected).max() <= record.grid.scale / 2 + np.abs(expected).max() / 128)
    if tuned:
        return bool((np.abs(found - expected) <= (tuned + 1 / 128) * np.abs(expected) + _FP16_SMALLEST).all())
    return _sqnr(expected, found) > _BF16_DB


def _sqnr(original: np.ndarray, restored: np.ndarray) -> float:
    ratio = sqnr_db(row_energy(original).sum(), row_energy(restored - original).sum())
    return figure(np.nan_to_num(ratio, nan=-150.0))


def _fitted(original: np.ndarray, restored: np.ndarray, axes: list[int]) -> np.ndarray:
    """`original` under the positive factors, for columns (0) and rows (1), that bring it closest to `restored`."""
    for axis in axes * (_FITTING_ROUNDS if len(axes) > 1 else 1):
        factors = (original * restored).sum(axis, keepdims=True) / np.square(original).sum(axis, keepdims=True)
        original = original * np.nan_to_num(factors, nan=1, posinf=1).clip(1e-6)
    return original
