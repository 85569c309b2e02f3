"""`ptq eval`: opening an artifact and its source, and measuring them side by side."""

import os
from functools import partial
from typing import Any

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import (
    choose_device,
    default_activation_bytes,
    default_threads,
)
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.data.load import load_dataset
from ptq_cli.data.samples import Request
from ptq_cli.evaluation.run import Runner
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.targets.registry import target_of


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
    candidate = target_of(path).candidate(
        os.fspath(path), open_source(against), code, os.fspath(gguf_template or "") or None
    )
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
