"""What `ptq eval` measures: a release or a GGUF file, as weights for its source's architecture."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.hooks import RemovableHandle

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.evaluation.runtime import Runtime
from ptq_cli.models.streamed import StreamedModel, Weights
from ptq_cli.release.manifest import KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import Release, as_planned
from ptq_cli.release.simulate import attach_quantizers


@dataclass(frozen=True)
class Candidate:
    source: Checkpoint
    """The original, with the tensors that the candidate's stand for."""
    checkpoint: Checkpoint
    """Its config builds the candidate's model."""
    weights: Weights
    manifest: Manifest | None
    layers: dict[str, str]
    """The module of each quantized weight."""
    finish: Callable[[StreamedModel], list[RemovableHandle]]
    """Does to the prepared model what its weights alone do not, and returns any hooks."""
    is_unchanged: Callable[[str], bool] = lambda _: False
    """Whether a tensor is known to be the source's, bit for bit."""
    runtime: Runtime | None = None
    """What runs it in place of these weights, where it can."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exported:
    """An artifact that only its runtime can read."""

    source: Checkpoint
    runtime: Runtime
    manifest: None = None
    notes: tuple[str, ...] = ()


def candidate_of(release: Release, source: Checkpoint) -> Candidate:
    """Raises InputError if the release was not made from a model like `source`."""
    source, records = as_planned(source, release.manifest), release.manifest.stored
    if differing := release.differences_from(source):
        raise InputError(f"{source.name} is not the source of this release: they differ in {listing(differing)}.")
    shapes = {name: record.shape for name, record in records.items()}
    weights = Weights(shapes, lambda name: to_torch(release.weight(name, "F32")), source.stacks)
    layers = {name: record.module for name, record in records.items() if isinstance(record, QuantizedRecord)}

    def finish(stream: StreamedModel) -> list[RemovableHandle]:
        return attach_quantizers(stream.model, release, stream.aliases)

    def is_unchanged(name: str) -> bool:
        record = records[name]
        return isinstance(record, KeptRecord) and release.kept(name, record).equals(source.tensors[name])

    return Candidate(source, release.checkpoint, weights, release.manifest, layers, finish, is_unchanged)
