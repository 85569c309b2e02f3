"""What a release's figures mean in plain words, and what to try if they are poor. docs/quality.md has the bands."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, get_args

from ptq_cli.formats.mixes import file_name, next_size_up
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.manifest import Basis, Manifest, QualityRecord, QuantizedRecord, Verdict

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

# Where each verdict after the first begins.
_KL_BANDS = (0.01, 0.05, 0.2, 0.7)
_DROP_BANDS = (0.005, 0.02, 0.06, 0.15)
_WEIGHT_BANDS_DB = (35.0, 28.0, 21.0, 15.0)
_OUTPUT_BANDS_DB = (30.0, 20.0, 14.0, 7.0)
_FIGURES: tuple[str, ...] = ("kl", "kl_standard_error", "top1_agreement", "perplexity", "original_perplexity")
_FIGURES += ("embedding_cosine", "neighbour_agreement", "general_kl", "scores", "runtime")
UNMEASURED_ADVICE = (
    "Try keeping those layers in float, by --ignore or without --quantize-vision, or data that reaches them."
)
_GATE_ADVICE = {
    "max_size": "Try --fit with that size, or --keep-dtype bf16 for a float32 model.",
    "min_coverage": "Try ignoring fewer layers, --quantize-head, or a GGUF file, which takes the embeddings too.",
    "no_fallbacks": "Try more or other calibration data. `ptq inspect` gives each fallback's cause.",
    "min_sqnr": "Try more bits or smaller groups, or a rule that gives the worst layers more bits.",
}


def judge(manifest: Manifest, figures: dict[str, Any] | None = None, basis: Basis = "weights") -> QualityRecord:
    """The verdict by the `figures` of `ptq eval`, and by the weights' error for whatever those do not cover."""
    layers = {name: each for name, each in manifest.stored.items() if isinstance(each, QuantizedRecord)}
    weights = _mean_sqnr(list(layers.values()))
    if figures is None or figures.get("kl", figures.get("sqnr_db")) is None:
        return QualityRecord(verdict=_by_decibels(weights, _WEIGHT_BANDS_DB), basis="weights", weight_sqnr_db=weights)
    verdict, outputs = _measured_verdict(figures), figures.get("sqnr_db")
    found = {key: figures.get(key) for key in _FIGURES}
    if unmeasured := [layers[name] for name in figures["unmeasured"]]:
        found |= {"unmeasured_layers": len(unmeasured), "unmeasured_sqnr_db": (theirs := _mean_sqnr(unmeasured))}
        verdict, basis = max(verdict, _by_decibels(theirs, _WEIGHT_BANDS_DB), key=VERDICTS.index), "weights"
    return QualityRecord(
        verdict=verdict,
        basis=basis,
        weight_sqnr_db=weights,
        data=figures["data"]["data"],
        samples=figures["data"]["samples"],
        output_sqnr_db=outputs,
        **found,
    )


def verdict_of(figures: dict[str, Any]) -> Verdict | None:
    """That of `ptq eval`'s figures, or None if the data missed some quantized layers."""
    is_unknown = figures["unmeasured"] or figures.get("kl", figures.get("sqnr_db")) is None
    return None if is_unknown else _measured_verdict(figures)


def _measured_verdict(figures: dict[str, Any]) -> Verdict:
    """The worst of those by the user's data, by general text and by the task's measure."""
    found = [verdict_by_kl(figures[key]) for key in ("kl", "general_kl") if key in figures]
    if "embedding_cosine" in figures:  # unit vectors are 2 - 2 cos apart, squared
        found.append(_by_decibels(float(sqnr_db(1, max(2 - 2 * figures["embedding_cosine"], 0))), _OUTPUT_BANDS_DB))
    elif not found:
        found.append(_by_decibels(figures["sqnr_db"], _OUTPUT_BANDS_DB))
    found += [VERDICTS[bisect_right(_DROP_BANDS, each["drop"])] for each in figures.get("scores", [])[:1]]
    return max(found, key=VERDICTS.index)


def _mean_sqnr(layers: list[QuantizedRecord]) -> float:
    # The overall SQNR follows the layers with the largest weights, which need not be those that matter.
    noise = sum(math.prod(each.shape) * 10 ** (-each.sqnr_db / 10) for each in layers)
    return figure(sqnr_db(sum(math.prod(each.shape) for each in layers), noise))


def verdict_by_kl(kl: float) -> Verdict:
    return VERDICTS[bisect_right(_KL_BANDS, kl)]


def _by_decibels(decibels: float, bands: tuple[float, ...]) -> Verdict:
    return VERDICTS[sum(decibels < start for start in bands)]


def advice(manifest: Manifest | None, gate: str | None = None) -> str:
    """What to try for a failed `gate`, or without one for a model that loses too much."""
    if gate is None and manifest and manifest.quality and manifest.quality.unmeasured_layers:
        return UNMEASURED_ADVICE
    if gate in _GATE_ADVICE or manifest is None:
        return _GATE_ADVICE.get(gate or "", "Try more bits, or calibration data.")
    *others, last = _remedies(manifest)
    return f"Try {', '.join(others)}, or {last}."


def _remedies(manifest: Manifest) -> Iterator[str]:
    layers = [each for each in manifest.stored.values() if isinstance(each, QuantizedRecord)]
    if manifest.calibration is None:
        yield "--calib with some of your data"
    elif all(each.rounding is None or each.rounding.kind != "realign" for each in layers):
        yield "--method realign"
    elif manifest.distillation is None:
        yield "more --samples and --effort best"
    if manifest.recipe.get("scheme") in ("w8a8", "w8a8-static") and not manifest.transforms:
        yield "--method smoothquant"
    if larger := _next_size_up(manifest):
        yield f"the next size up, {larger}"
    else:
        yield "more bits" if manifest.summary.bits_per_weight < 8 else "a weight-only scheme with smaller groups"
    yield "--max-kl with no scheme, which finds the smallest model that is good enough"


def _next_size_up(manifest: Manifest) -> str | None:
    name = str(manifest.budget.mix if manifest.budget else manifest.recipe.get("scheme"))
    if bits := re.fullmatch("w([2-7])a16", name):
        return f"w{int(bits[1]) + 1}a16"
    return next_size_up(file_name(name))
