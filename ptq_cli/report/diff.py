"""The document of `ptq diff`: what changed from one release to the next."""

import os
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import KeptRecord, QuantizedRecord
from ptq_cli.release.reader import Release, open_release
from ptq_cli.report.formats import Document
from ptq_cli.verification.result import Check, concluded, gated

_FLOAT_DB = 150.0


def diff(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    max_sqnr_drop: float | None = None,
    max_scale_change: float | None = None,
    max_size_increase: float | None = None,
) -> Document:
    """Compares two releases. The limits are in dB, percent and percent; past one, CheckError has the document."""
    releases = open_release(old), open_release(new)
    for release in releases:
        release.require_intact()
    before, after = (release.manifest for release in releases)
    changes = {name: _tensor_change(name, *releases) for name in dict.fromkeys([*before.stored, *after.stored])}
    tensors = {name: change for name, change in changes.items() if change}
    files = [{name: record.sha256 for name, record in each.files.items()} for each in (before, after)]
    sections = {
        section: _differences(*(each.model_dump(mode="json", include={section})[section] for each in (before, after)))
        for section in ("recipe", "source", "calibration", "summary")
    }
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
        growth = figure(100 * (releases[1].checkpoint.nbytes / releases[0].checkpoint.nbytes - 1))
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


def _tensor_change(name: str, old: Release, new: Release) -> Document | None:
    """A tensor's entry in the document, or None if its record and its bytes are the same in both releases."""
    before, after = _side(name, old), _side(name, new)
    change = {"status": "changed", "old": before, "new": after, "sqnr_drop": None, "scale_change": None}
    if before is None or after is None:
        return change | {"status": "removed" if before else "added"}
    parts = [[release.checkpoint.tensors.get(part) for part in _parts(name, release)] for release in (old, new)]
    if before == after and all(a and b and a.equals(b) for a, b in zip_longest(*parts)):
        return None
    levels = [_FLOAT_DB if side["sqnr_db"] is None else side["sqnr_db"] for side in (before, after)]
    return change | {"sqnr_drop": figure(levels[0] - levels[1]), "scale_change": _scale_change(name, old, new)}


def _side(name: str, release: Release) -> Document | None:
    record = release.manifest.stored.get(name)
    if not isinstance(record, QuantizedRecord):
        return None if record is None else {"scheme": record.dtype, "shape": record.shape, "sqnr_db": None}
    keys = {"shape", "bits_per_weight", "sqnr_db", "scale_min", "scale_median", "scale_max", "fallback"}
    return {"scheme": release.layer(name, record).scheme.label, **record.model_dump(mode="json", include=keys)}


def _parts(name: str, release: Release) -> list[str]:
    record = release.manifest.stored[name]
    return [record.tied_to or name] if isinstance(record, KeptRecord) else list(release.layer(name, record).slots())


def _scale_change(name: str, old: Release, new: Release) -> float | None:
    """The RMS change of the magnitudes over their RMS, in percent. Unlike blocks are compared by their medians."""
    before, after = old.manifest.stored[name], new.manifest.stored[name]
    if not (isinstance(before, QuantizedRecord) and isinstance(after, QuantizedRecord)):
        return None
    first = np.abs(old.scales(name, before).values).astype(np.float64)
    second = np.abs(new.scales(name, after).values).astype(np.float64)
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
