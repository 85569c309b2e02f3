"""The limits that a user sets on a release."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import module_of
from ptq_cli.recipe.model import OUTPUT_GATES, GateKeys
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import Manifest, QuantizedRecord
from ptq_cli.verification.result import Check, gated, judged
from ptq_cli.verification.verdict import UNMEASURED_ADVICE


class Extent(NamedTuple):
    size: int
    nbytes: int
    dtype: str


@dataclass(frozen=True)
class Examination:
    """What `verify` is asked to check of an artifact, apart from the gates."""

    path: Path
    source: Checkpoint | None
    code: ModelCode
    template: str | None
    runs: bool
    ways: int
    """Of tensor parallelism."""
    threads: int
    progress: Progress


@dataclass(frozen=True)
class Findings:
    """The checks of a folder or a file, and what the gates need to know of it."""

    checks: list[Check]
    manifest: Manifest | None = None
    sqnr: dict[str, float] = field(default_factory=dict)
    nbytes: int | None = None
    """Of the weight files. None if it is damaged, or of another source."""
    quantized: dict[str, Extent] = field(default_factory=dict)
    kept: dict[str, Extent] = field(default_factory=dict)


def given_gates(gates: GateKeys) -> list[str]:
    names = ("min_sqnr", "max_size", "min_coverage", "no_fallbacks", *OUTPUT_GATES)
    return [name for name in names if (limit := getattr(gates, name)) is not None and limit is not False]


def check_gate_data(gates: GateKeys, source: Checkpoint, code: ModelCode, holds_back: bool = False) -> None:
    """Loads the gates' data, so that an InputError comes before the slow part. They need none if a run `holds_back`."""
    if not (gates.needs_data or gates.data):
        return
    if gates.data is None and not holds_back:
        named = " and ".join(name for name in given_gates(gates) if name in OUTPUT_GATES)
        raise InputError(f"Gates on the outputs need data to measure on: {named}. Give --data, or `data` in gates.")
    from ptq_cli.data.load import scoring_dataset
    from ptq_cli.data.reader import Reader
    from ptq_cli.models.pooling import Embedder
    from ptq_cli.models.streamed import StreamedModel, weights_of

    reader = Reader(StreamedModel(source, code, weights_of(source)).model, source.folder, code.trusts_remote, source)
    if gates.max_kl is not None and reader.is_reranker:
        raise InputError(f"{source.name} gives scores, which have no KL. Gate its ranking with max_score_drop.")
    if gates.max_perplexity_increase is not None and not reader.is_language_model:
        raise InputError(f"{source.name} is no language model, so it has no perplexity. Use max_kl or min_sqnr.")
    if (gates.min_cosine, gates.min_neighbour_agreement) != (None, None) and not Embedder.of(source.folder):
        raise InputError(f"{source.name} has no pooling of sentence-transformers, so no embeddings. Use another gate.")
    if gates.data is not None:
        scoring_dataset(gates.data, gates.samples, gates.seq_len, gates.column, reader)


def weight_gates(gates: GateKeys, found: Findings) -> Iterator[Check]:
    """Yields the gates that need no data."""
    size, layers, floats, manifest, sqnr = found.nbytes or 0, found.quantized, found.kept, found.manifest, found.sqnr
    if (limit := gates.min_sqnr) is not None:
        lowest, below = min(sqnr.values()), {name: value for name, value in sqnr.items() if value < limit}
        message = f"The lowest SQNR is {lowest:.2f} dB, and the limit is {limit:g}."
        count = f" {len(below)} of {len(sqnr)} layers are below it." if below else ""
        yield gated("min_sqnr", lowest, limit, not below, message + count, _by_sqnr(below))
    if (most := gates.max_size) is not None:
        sizes = {name: each.nbytes for name, each in (floats | layers).items()}
        taken = f"The weights take {format_size(size)} ({size:,} bytes)"
        message = f"{taken}, and the limit is {format_size(most)} ({most:,})."
        largest = [f"{name} ({format_size(sizes[name])})" for name in sorted(sizes, key=lambda name: -sizes[name])]
        yield gated("max_size", size, most, size <= most, message, largest)
    if (limit := gates.min_coverage) is not None:
        quantized = sum(each.size for each in layers.values())
        share = quantized / (quantized + sum(tensor.size for tensor in floats.values()))
        message = f"{share:.2%} of the weights are quantized, and the limit is {limit:.2%}."
        largest = [f"{name} ({t.size:,} in {t.dtype})" for name, t in sorted(floats.items(), key=lambda t: -t[1].size)]
        yield gated("min_coverage", figure(share), limit, share >= limit, message, largest)
    if gates.no_fallbacks and manifest:
        records = manifest.stored.items()
        fallbacks = [f"{name} ({r.fallback})" for name, r in records if isinstance(r, QuantizedRecord) and r.fallback]
        message = f"{len(fallbacks)} layers took a fallback, and the limit is 0."
        yield gated("no_fallbacks", len(fallbacks), 0, not fallbacks, message, fallbacks)


def output_gates(gates: GateKeys, figures: dict[str, Any], sqnr: dict[str, float]) -> Iterator[Check]:
    """The checks of KL, perplexity and embeddings, from the `figures` of `ptq eval`.

    None of them passes unless the data ran through all that is quantized.
    """
    unmeasured = figures["unmeasured"]
    for check in _limits_on_outputs(gates, figures, sqnr):
        if unmeasured and check["status"] == "passed":
            message = (
                f"{check['message']} But the data never ran through {len(unmeasured)} of the quantized layers, such "
                f"as {module_of(unmeasured[0])}, so it proves nothing of them. {UNMEASURED_ADVICE}"
            )
            check = judged(check["name"], [message], "") | {"details": unmeasured[:10]}
        yield check


def _limits_on_outputs(gates: GateKeys, figures: dict[str, Any], sqnr: dict[str, float]) -> Iterator[Check]:
    if (limit := gates.max_kl) is not None:
        if (kl := figures.get("kl")) is None:
            raise InputError("The model's outputs are not logits, so it has no KL. Use max_score_drop or min_cosine.")
        message = f"KL is {kl:.4g}, and the limit is {limit:g}. It ran in {figures['runtime']}."
        yield gated("max_kl", kl, limit, kl <= limit, message, _by_sqnr(sqnr))
    if (limit := gates.max_score_drop) is not None:
        if not figures.get("scores"):
            cause = next((each for each in figures["notes"] if "task's own" in each), "Give --data with labels.")
            raise InputError(f"max_score_drop has no measure of the task to go by. {cause}")
        main = figures["scores"][0]
        message = f"{main['name']} goes from {main['original']:.2%} to {main['result']:.2%}"
        message = f"The {message}, and may lose {100 * limit:g} points. It ran in {figures['runtime']}."
        yield gated("max_score_drop", main["drop"], limit, main["drop"] <= limit, message, _by_sqnr(sqnr))
    if (limit := gates.max_perplexity_increase) is not None:
        before, after = figures.get("original_perplexity"), figures.get("perplexity")
        if before is None or after is None:
            raise InputError("This data gives the model nothing to predict, so it has no perplexity. Use max_kl.")
        rise = figure(100 * (after / before - 1))
        message = f"Perplexity goes from {before:.5g} to {after:.5g}, by {rise:+.2f}%, and the limit is {limit:g}%."
        yield gated("max_perplexity_increase", rise, limit, rise <= limit, message, _by_sqnr(sqnr))
    for gate, key, what in (
        ("min_cosine", "embedding_cosine", "The embeddings' mean cosine"),
        ("min_neighbour_agreement", "neighbour_agreement", "The share of neighbours that stay"),
    ):
        if (limit := getattr(gates, gate)) is not None:
            if (found := figures.get(key)) is None:
                raise InputError(f"{gate} needs a sentence-transformers model, and at least 4 samples.")
            message = f"{what} is {found:.5f}, and the limit is {limit:g}."
            yield gated(gate, found, limit, found >= limit, message, _by_sqnr(sqnr))


def _by_sqnr(sqnr: dict[str, float]) -> list[str]:
    return [f"{name} ({sqnr[name]:.1f} dB)" for name in sorted(sqnr, key=sqnr.__getitem__)]
