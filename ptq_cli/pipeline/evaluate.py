"""`ptq eval`: opening an artifact and its source, and measuring them side by side."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import (
    choose_device,
    default_activation_bytes,
    default_threads,
)
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress, optional_step
from ptq_cli.data.load import scoring_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset
from ptq_cli.evaluation.run import Runner
from ptq_cli.evaluation.runtime import Runtime
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.pipeline.candidates import open_candidate
from ptq_cli.verification.verdict import verdict_of


def evaluate(
    path: str | os.PathLike[str],
    against: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    samples: int | None = None,
    seq_len: int | None = None,
    column: str | None = None,
    per_layer: bool = False,
    target: str | None = None,
    speed: bool = False,
    gguf_template: str | os.PathLike[str] | None = None,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    activation_memory: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Measure how far the outputs of the release or GGUF file at `path` lie from those of its source, `against`.

    Returns the document that `ptq eval --json` prints. The artifact runs in its own runtime where that is installed, or
    in that of `target`; "ptq" simulates it in float32. With `speed`, that runtime also times both models.
    """
    progress = progress or Progress()
    threads = default_threads() if threads is None else threads
    if min(1 if samples is None else samples, threads) < 1 or (seq_len is not None and seq_len < 2):
        raise InputError("There must be at least 1 sample and 1 thread, and a sequence needs 2 tokens.")
    device = choose_device(device, progress.warn)
    code = ModelCode.of(model_factory, trust_remote_code)
    template, place = os.fspath(gguf_template or "") or None, Path(path).expanduser() if os.fspath(path) else None
    if place is None:
        raise InputError("The path of the model to measure is empty.")
    candidate = open_candidate(place, open_source(against), code, template, target, threads)
    source, manifest, notes = candidate.source, candidate.manifest, list(candidate.notes)
    if manifest and manifest.source.changed_files(source):
        notes.append(f"The files of {source.name} are not the ones that were quantized.")
    budget = default_activation_bytes(device) if activation_memory is None else activation_memory
    runner, read = Runner(code, device, threads, budget, progress), []

    def dataset_for(reader: Reader) -> Dataset:
        read.append((reader, dataset := scoring_dataset(os.fspath(data), samples, seq_len, column, reader)))
        return dataset

    figures = runner.compare(candidate, dataset_for, per_layer)
    figures = runner.with_general_text(candidate, figures)
    if manifest and manifest.calibration and figures["data"]["data_sha256"] == manifest.calibration.data_sha256:
        notes.append("This is the calibration data, so these figures flatter the model. Score it on other data.")
    if speed and candidate.runtime:
        with optional_step("Measuring the speed", progress):
            figures["speed"] = _speeds(candidate.runtime, *read[0], progress)
    return figures | {"verdict": verdict_of(figures), "notes": notes + figures["notes"]}


def _speeds(runtime: Runtime, reader: Reader, dataset: Dataset, progress: Progress) -> dict[str, dict[str, float]]:
    progress.start(f"Timing both models in {runtime.title}", 2)
    with tempfile.TemporaryDirectory() as folder:
        paths = {"original": runtime.original(reader, Path(folder)), "result": runtime.path}
        return {name: runtime.speed(path, dataset.batches(1), Path(folder)) for name, path in paths.items()}
