"""Turning finished work into journal entries and back, and telling whether two runs have the same inputs."""

import contextlib
import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.base.files import sha256
from ptq_cli.base.version import __version__
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.edits import Rescale
from ptq_cli.checkpoint.shards import ShardWriter
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.release.findings import Findings, WrittenLayer
from ptq_cli.release.journal import Entry, Journal
from ptq_cli.release.manifest import QuantizedRecord, TransformRecord, TuningRecord
from ptq_cli.scales.registry import BUILT_IN, STRATEGIES
from ptq_cli.scales.searches import LOSSES


def identity(plan: Plan, code: ModelCode, files: object, data: object, shard_bytes: int) -> dict[str, str]:
    """Gates are left out, since they change no tensor."""
    recipe = {key: value for key, value in plan.recipe.given().items() if key != "gates"}
    recipe["calibration"] = {key: value for key, value in recipe.get("calibration", {}).items() if key != "data"}
    plugins = [entry.function for name, entry in STRATEGIES.items() if name not in BUILT_IN]
    inputs = {
        "the version of ptq": __version__,
        "the source": files,
        "the recipe": [recipe, plan.budget],
        "the calibration data": data,
        "the shard size": shard_bytes,
        "your Python files": [code.trusts_remote, *_code_hashes([code.factory, *plugins, *LOSSES.values()])],
    }
    return {name: digest(each) for name, each in inputs.items()}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint(source: Checkpoint) -> object:
    """Tells two sources apart in a moment: by their config, their headers and a little of each tensor."""
    sample = hashlib.sha256()
    for name, tensor in source.tensors.items():
        sample.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        if tensor.is_row_major:
            sample.update(tensor.read_flat(tensor.size // 2, min(tensor.size - tensor.size // 2, 256)).tobytes())
    return [source.config, sample.hexdigest()]


def _code_hashes(functions: Iterable[Any]) -> Iterator[str]:
    for function in functions:
        with contextlib.suppress(TypeError, OSError):  # it has no file
            yield sha256(Path(inspect.getfile(inspect.unwrap(function))))


def layers_entry(layers: Iterable[Layer], outcomes: dict[str, WrittenLayer], writer: ShardWriter) -> Entry:
    done = {layer.name: (layer, outcomes[layer.name]) for layer in layers}
    return {
        "layers": {
            name: [each.record.model_dump(mode="json"), each.signal, each.noise] for name, (_, each) in done.items()
        },
        "checksums": {slot: writer.checksums[slot] for layer, _ in done.values() for slot in layer.slots()},
    }


@contextlib.contextmanager
def journaling_block(
    block: str, plan: Plan, findings: Findings, writer: ShardWriter, journal: Journal
) -> Iterator[None]:
    """Makes an entry of all that is added to `findings` meanwhile."""
    finished, transforms = set(findings.finished), len(findings.transforms)
    edits = {name: len(each) for name, each in findings.edits.items()}
    yield
    layers = [layer for layer in plan.layers if layer.name in findings.finished and layer.name not in finished]
    tuning = findings.tuning.get(block)
    entry = layers_entry(layers, findings.finished, writer) | {
        "block": block,
        "tuning": tuning and tuning.model_dump(mode="json"),
        "transforms": [record.model_dump(mode="json") for record in findings.transforms[transforms:]],
        "edits": [
            [name, edit.axis, edit.factors.tolist(), edit.offset]
            for name, each in findings.edits.items()
            for edit in each[edits.get(name, 0) :]
            if isinstance(edit, Rescale)
        ],
    }
    journal.add(entry)


def restore(entries: Iterable[Entry], findings: Findings) -> None:
    for entry in entries:
        for name, (record, signal, noise) in entry["layers"].items():
            findings.finished[name] = WrittenLayer(name, QuantizedRecord.model_validate(record), signal, noise)
        if entry.get("tuning"):
            findings.tuning[entry["block"]] = TuningRecord.model_validate(entry["tuning"])
        findings.transforms += map(TransformRecord.model_validate, entry.get("transforms", ()))
        for name, axis, factors, offset in entry.get("edits", ()):
            findings.edits.setdefault(name, []).append(Rescale(axis, np.array(factors, np.float32), offset))
