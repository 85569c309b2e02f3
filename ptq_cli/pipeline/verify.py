"""`ptq verify`: the checks that an artifact's target makes, and then the user's gates."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import default_threads
from ptq_cli.base.errors import CheckError, InputError
from ptq_cli.base.progress import Progress
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.recipe.model import GateKeys, Recipe
from ptq_cli.targets.registry import reader_of, runtime_named
from ptq_cli.verification.gates import Examination, Findings, check_gate_data, given_gates, output_gates, weight_gates
from ptq_cli.verification.result import concluded, judged, skipped
from ptq_cli.verification.verdict import advice


def verify(
    path: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    target: str | None = None,
    run: bool = False,
    tensor_parallel: int | None = None,
    gates: Mapping[str, Any] | None = None,
    gguf_template: str | os.PathLike[str] | None = None,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    activation_memory: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Check a release, a GGUF file or another tool's compressed-tensors folder. Returns `ptq verify --json`'s document.

    With `run`, the model is loaded and used as its users would. `gates` has the keys of a recipe's `gates`.
    If anything fails, it raises CheckError, whose `document` is the same.
    """
    progress, threads = progress or Progress(), default_threads() if threads is None else threads
    limits = Recipe(gates=dict(gates or {}), tensor_parallel=tensor_parallel).gates or GateKeys()
    runtime, reader = None if target is None else runtime_named(target), reader_of(path)
    if limits.needs_data and against is None:
        raise InputError("Gates on the outputs, such as --max-kl, compare with the source. Give --against SOURCE.")
    code, template = ModelCode.of(model_factory, trust_remote_code), os.fspath(gguf_template or "") or None
    place = reader.locate(path, runtime, tensor_parallel, template)
    source = None if against is None else open_source(against)
    if source and limits.needs_data:
        check_gate_data(limits, source, code)
    found = reader.findings(
        Examination(place, source, code, template, run, tensor_parallel or 1, threads, progress), runtime
    )
    if found.nbytes is not None and found.manifest is None:
        lacks_sqnr = limits.min_sqnr is not None and not found.sqnr
        if (
            limits.no_fallbacks
            or lacks_sqnr
            or (limits.min_coverage is not None and not found.quantized)
            or (limits.needs_data and not reader.measures_any)
        ):
            raise InputError(f"{place} has no ptq manifest. It takes {reader.gates_of_any}.")

    def measure() -> dict[str, Any]:
        from ptq_cli.pipeline.evaluate import evaluate

        assert against is not None and limits.data is not None
        return evaluate(
            place,
            against,
            limits.data,
            **limits.model_dump(include={"samples", "seq_len", "column"}),
            gguf_template=template,
            model_factory=code.factory,
            trust_remote_code=trust_remote_code,
            device=device,
            threads=threads,
            activation_memory=activation_memory,
            progress=progress,
        )

    return gated_document(os.fspath(path), found, limits, measure)


def gated_document(
    path: str, found: Findings, limits: GateKeys, measure: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """`verify`'s document, or a CheckError with it. `measure` gives `ptq eval`'s figures, if a gate needs them."""
    is_whole, notes = found.nbytes is not None, []
    checks = [*found.checks, *(weight_gates(limits, found) if is_whole else map(skipped, given_gates(limits)))]
    if is_whole and limits.needs_data:
        try:
            checks += output_gates(limits, figures := measure(), found.sqnr)
            notes = figures["notes"]
        except CheckError as error:
            checks.append(judged("outputs", [str(error)], ""))
    for check in (each for each in checks if each["status"] == "failed" and "limit" in each):
        check["message"] += f" {advice(found.manifest, check['name'])}"
    summary = found.manifest.summary.model_dump(mode="json") if found.manifest else None
    return concluded({"path": path, "summary": summary, "notes": notes}, checks)
