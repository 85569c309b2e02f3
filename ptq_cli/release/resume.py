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
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Plan
from ptq_cli.release.journal import Entry
from ptq_cli.release.manifest import QuantizedRecord, TransformRecord, TuningRecord
from ptq_cli.release.records import WrittenLayer
from ptq_cli.release.results import Rescaling, SolvedBlock
from ptq_cli.scales.registry import BUILT_IN, STRATEGIES
from ptq_cli.scales.searches import LOSSES

_JOURNAL_FORMAT = 2


def identity(plan: Plan, code: ModelCode, files: object, data: object, shard_bytes: int) -> dict[str, str]:
    """A digest of each input of a run, keyed by its name in messages. Gates change no tensor, and are left out."""
    recipe = {key: value for key, value in plan.recipe.given().items() if key != "gates"}
    recipe["calibration"] = {key: value for key, value in recipe.get("calibration", {}).items() if key != "data"}
    plugins = [entry.function for name, entry in STRATEGIES.items() if name not in BUILT_IN]
    inputs = {
        "the version of ptq": [__version__, _JOURNAL_FORMAT],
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
    """A JSON value that tells sources apart quickly: the config and a hash of the headers and part of each tensor."""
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


def entry_of(layers: dict[str, WrittenLayer], checksums: dict[str, int], block: SolvedBlock | None = None) -> Entry:
    """The journal's line for a finished unit or block."""
    records = {name: [each.record.model_dump(mode="json"), each.signal, each.noise] for name, each in layers.items()}
    entry: Entry = {"layers": records, "checksums": checksums}
    if block:
        entry |= {"block": block.path, "tuning": block.tuning and block.tuning.model_dump(mode="json")}
        entry["rescalings"] = [
            [each.record.model_dump(mode="json"), [[n, e.axis, e.factors.tolist(), e.offset] for n, e in each.edits]]
            for each in block.rescalings
        ]
    return entry


def layers_in(entry: Entry) -> dict[str, WrittenLayer]:
    return {n: WrittenLayer(QuantizedRecord(**record), *sums) for n, (record, *sums) in entry["layers"].items()}


def block_in(entry: Entry) -> SolvedBlock:
    rescalings = []
    for record, stored in entry["rescalings"]:
        edits = [(name, Rescale(axis, np.array(factors, "f4"), offset)) for name, axis, factors, offset in stored]
        rescalings.append(Rescaling(TransformRecord(**record), edits))
    tuning = entry["tuning"] and TuningRecord(**entry["tuning"])
    return SolvedBlock(entry["block"], list(entry["layers"]), [], rescalings, tuning)
