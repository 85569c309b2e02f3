"""Turning finished work into journal entries and back, and telling whether two runs have the same inputs."""

import numpy as np

from ptq_cli.base.files import sha256
from ptq_cli.base.version import __version__
from ptq_cli.checkpoint.edited import Rescale
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Plan
from ptq_cli.release.journal import Entry
from ptq_cli.release.keys import code_hashes, digest, files_of
from ptq_cli.release.manifest import QuantizedRecord, TransformRecord
from ptq_cli.release.records import WrittenLayer
from ptq_cli.release.results import Rescaling, SolvedBlock
from ptq_cli.scales.registry import BUILT_IN, STRATEGIES
from ptq_cli.scales.searches import LOSSES

_JOURNAL_FORMAT = 3


def identity(plan: Plan, code: ModelCode, files: object, data: object, shard_bytes: int) -> dict[str, str]:
    """A digest of each input of a run, keyed by its name in messages. Gates change no tensor, and are left out."""
    recipe = {key: value for key, value in plan.recipe.given().items() if key != "gates"}
    recipe["calibration"] = {key: value for key, value in recipe.get("calibration", {}).items() if key != "data"}
    plugins = [entry.function for name, entry in STRATEGIES.items() if name not in BUILT_IN] + [*LOSSES.values()]
    inputs = {
        "the version of ptq": [__version__, _JOURNAL_FORMAT],
        "the source": files,
        "the recipe": [recipe, plan.budget, plan.layout, {layer.name: layer.scheme.name for layer in plan.layers}],
        "the calibration data": data,
        "the shard size": shard_bytes,
        "your Python files": [code.trusts_remote, code_hashes(plan.source, code), *map(sha256, files_of(plugins))],
    }
    return {name: digest(each) for name, each in inputs.items()}


def entry_of(layers: dict[str, WrittenLayer], checksums: dict[str, int], block: SolvedBlock | None = None) -> Entry:
    """The journal's line for a finished unit or block."""
    records = {name: [each.record.model_dump(mode="json"), each.signal, each.noise] for name, each in layers.items()}
    entry: Entry = {"layers": records, "checksums": checksums}
    if block:
        entry["block"] = block.path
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
    return SolvedBlock(entry["block"], list(entry["layers"]), [], rescalings)
