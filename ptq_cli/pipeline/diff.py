"""The document of `ptq diff`: what changed from one release to the next."""

import os
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.release.figures import figure
from ptq_cli.report.compared import Compared
from ptq_cli.report.formats import Document
from ptq_cli.targets.registry import target_of
from ptq_cli.verification.result import Check, concluded, gated

_FLOAT_DB = 150.0


def diff(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    max_sqnr_drop: float | None = None,
    max_scale_change: float | None = None,
    max_size_increase: float | None = None,
) -> Document:
    """Compares two releases or GGUF files. Past a limit, in dB, percent and percent, CheckError has the document."""
    if (target := target_of(old)) is not target_of(new):
        raise InputError("A GGUF file can be compared only with another. `ptq export --to gguf` makes one of a folder.")
    before, after = target.compared(old), target.compared(new)
    if max_sqnr_drop is not None and None in (before.sections["recipe"], after.sections["recipe"]):
        raise InputError("--max-sqnr-drop needs a ptq manifest beside both files. `ptq eval` measures any file.")
    changes = {name: _tensor_change(name, before, after) for name in before.tensors | after.tensors}
    tensors = {name: change for name, change in changes.items() if change}
    sides = ((name, change[side] or {}) for name, change in tensors.items() for side in ("old", "new"))
    unknown = next((name for name, side in sides if "bits_per_weight" in side and "scale_max" not in side), None)
    if unknown and max_scale_change is not None:
        raise InputError(f"--max-scale-change needs the scales of {unknown}, whose type cannot be decoded.")
    files = before.files, after.files
    sections = {name: _differences(before.sections[name], after.sections[name]) for name in before.sections}
    document = {
        "old": os.fspath(old),
        "new": os.fspath(new),
        "identical": files[0] == files[1],
        **sections,
        "files": sorted(_differences(*files)),
        "unchanged_tensors": len(changes) - len(tensors),
        "tensors": tensors,
    }
    checks = list(_layer_gates(tensors, "sqnr_drop", max_sqnr_drop, "drop in SQNR", " dB"))
    checks += _layer_gates(tensors, "scale_change", max_scale_change, "change in a layer's scales", "%")
    if max_size_increase is not None:
        growth = figure(100 * (after.nbytes / before.nbytes - 1))
        message = f"The size changes by {growth:+.2f}%, and the limit is {max_size_increase:g}%."
        checks.append(gated("max_size_increase", growth, max_size_increase, growth <= max_size_increase, message, []))
    return concluded(document, checks)


def _differences(old: object, new: object) -> Document:
    before, after = dict(_flattened(old)), dict(_flattened(new))
    keys = dict.fromkeys([*before, *after])
    return {key: {"old": before.get(key), "new": after.get(key)} for key in keys if before.get(key) != after.get(key)}


def _flattened(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield path, None if value == [] else value
        return
    for key, inner in value.items():
        yield from _flattened(inner, f"{path}.{key}" if path else key)


def _tensor_change(name: str, old: Compared, new: Compared) -> Document | None:
    """A tensor's entry in the document, or None if its record and its bytes are the same in both releases."""
    before, after = old.tensors.get(name), new.tensors.get(name)
    change: Document = {"status": "changed", "old": before, "new": after, "sqnr_drop": None, "scale_change": None}
    if before is None or after is None:
        return change | {"status": "removed" if before else "added"}
    # A GGUF file without a manifest has no errors on record.
    levels = [side["sqnr_db"] if "bits_per_weight" in side else _FLOAT_DB for side in (before, after)]
    is_alike = before == after or (None in levels and before["scheme"] == after["scheme"])
    if is_alike and all(a and b and a.equals(b) for a, b in zip_longest(old.stored(name), new.stored(name))):
        return None
    if "scale_max" in before and "scale_max" in after:
        change["scale_change"] = _scale_change(old.scales(name), new.scales(name))
    return change | {"sqnr_drop": None if None in levels else figure(levels[0] - levels[1])}


def _scale_change(before: np.ndarray, after: np.ndarray) -> float:
    """The RMS change of the magnitudes over their RMS, in percent. Unlike blocks are compared by their medians."""
    first, second = np.abs(before).astype(np.float64), np.abs(after).astype(np.float64)
    if first.shape != second.shape:
        first, second = np.median(first, keepdims=True), np.median(second, keepdims=True)
    return figure(np.nan_to_num(100 * np.linalg.norm(second - first) / max(float(np.linalg.norm(first)), 1e-45)))


def _layer_gates(tensors: Document, key: str, limit: float | None, what: str, unit: str) -> Iterator[Check]:
    if limit is None:
        return
    values = {name: change[key] for name, change in tensors.items() if change[key] is not None}
    largest = max(values.values(), default=0.0)
    over = sorted((name for name in values if values[name] > limit), key=values.__getitem__, reverse=True)
    # A tensor that only one release has cannot be compared, and must not pass for unchanged.
    worst = [f"{name} ({change['status']})" for name, change in tensors.items() if change["status"] != "changed"]
    worst += [f"{name} ({values[name]:.2f}{unit})" for name in over]
    message = f"The largest {what} is {largest:.2f}{unit}, and the limit is {limit:g}{unit}."
    yield gated(f"max_{key}", largest, limit, not worst, message, worst)
