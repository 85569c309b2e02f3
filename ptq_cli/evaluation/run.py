"""`ptq eval`: a release and its source, side by side, one block at a time."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import (
    choose_device,
    default_activation_bytes,
    default_threads,
    device_failures,
    torch_threads,
)
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request
from ptq_cli.evaluation.candidates import Candidate, open_candidate
from ptq_cli.evaluation.embeddings import EmbeddingChanges
from ptq_cli.evaluation.layers import LayerErrors
from ptq_cli.evaluation.metrics import Comparison
from ptq_cli.evaluation.routing import RoutingChanges
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.streamed import StreamedModel, weights_of
from ptq_cli.replay.replay import Replay
from ptq_cli.replay.taps import hooked


def evaluate(
    path: str | os.PathLike[str],
    against: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    samples: int = 128,
    seq_len: int | None = None,
    column: str | None = None,
    per_layer: bool = False,
    gguf_template: str | os.PathLike[str] | None = None,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    activation_memory: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Measure how far the outputs of the release or GGUF file at `path` lie from those of its source, `against`.

    Returns the document that `ptq eval --json` prints. Both models run in float32.
    """
    progress = progress or Progress()
    threads = default_threads() if threads is None else threads
    if min(samples, threads) < 1 or (seq_len is not None and seq_len < 2):
        raise InputError("There must be at least 1 sample and 1 thread, and a sequence needs 2 tokens.")
    device = choose_device(device, progress.warn)
    code = ModelCode.of(model_factory, trust_remote_code)
    candidate = open_candidate(path, open_source(against), code, os.fspath(gguf_template or "") or None)
    source, manifest, notes = candidate.source, candidate.manifest, []
    if manifest and manifest.source.changed_files(source):
        notes.append(f"The files of {source.name} are not the ones that were quantized.")
    request = Request(os.fspath(data), samples, seq_len, None, column)
    budget = default_activation_bytes(device) if activation_memory is None else activation_memory
    runner = Runner(code, device, threads, budget, progress)
    figures = runner.compare(candidate, partial(load_dataset, request), per_layer)
    if manifest and manifest.calibration and figures["data"]["data_sha256"] == manifest.calibration.data_sha256:
        notes.append("This is the calibration data, so these figures flatter the model. Score it on other data.")
    return figures | {"notes": notes + figures["notes"]}


@dataclass(frozen=True)
class Runner:
    code: ModelCode
    device: str
    threads: int
    activation_bytes: int
    progress: Progress

    def compare(
        self, candidate: Candidate, read: Callable[[Reader], Dataset], per_layer: bool = False
    ) -> dict[str, Any]:
        """`ptq eval`'s document, on the samples that `read` gives."""
        source = candidate.source
        original = StreamedModel(source, self.code, weights_of(source))
        quantized = StreamedModel(candidate.checkpoint, self.code, candidate.weights)
        if quantized.model is original.model:
            raise InputError("The model factory must build a new module each time that it is called.")
        dataset = read(reader := Reader(original.model, source.folder, self.code.trusts_remote))
        comparison, embeddings = Comparison(reader), EmbeddingChanges(reader)
        with torch_threads(self.threads), device_failures():
            for stream in (original, quantized):
                stream.prepare(self.device, torch.float32)
            quantizers = candidate.finish(quantized)
            layers = LayerErrors(original, quantized, candidate.layers, candidate.manifest)
            routing = RoutingChanges(original, quantized)
            replay = Replay([original, quantized], dataset.batches(), self.activation_bytes)
            with hooked(quantizers), hooked(routing.hooks()), hooked(layers.hooks() if per_layer else ()):
                for batch, outputs in replay.outputs(self.progress, "Evaluating"):
                    comparison.add(batch, outputs)
                    embeddings.add(outputs)
        figures = (
            comparison.figures() | embeddings.figures() | routing.figures() | (layers.figures() if per_layer else {})
        )
        return {**figures, "data": dataset.describe(), "notes": dataset.notes + embeddings.notes}
