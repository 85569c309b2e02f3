"""The calibration pass, from a plan to findings."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ptq_cli.arrays import to_numpy, to_torch
from ptq_cli.calibrate.findings import Findings
from ptq_cli.calibrate.observers import SecondMoment
from ptq_cli.calibrate.ranges import observers_for, static_scales
from ptq_cli.calibrate.smooth import Smoother
from ptq_cli.calibrate.watch import Seen, Watcher, Wishes
from ptq_cli.data.generate import SELF, check_generation, generated_dataset
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request
from ptq_cli.errors import InputError, listing
from ptq_cli.formats.static import KV_CACHE, input_stem, store_static
from ptq_cli.models.architecture import whole_model
from ptq_cli.models.code import ModelCode
from ptq_cli.models.replay import Replay, torch_threads
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.progress import Progress
from ptq_cli.recipe.model import ActivationKeys, CalibrationKeys
from ptq_cli.release.figures import figure, outliers
from ptq_cli.release.manifest import CacheRecord, InputRecord

# A column that calibration found silent may not be silent in use.
_IMPORTANCE_FLOOR = 0.01
_MOST_OUTLIERS = 8


class Calibrator:
    """Making one reads the data and builds the model, so that bad input shows before the slow part."""

    def __init__(self, plan: Plan, code: ModelCode, device: str) -> None:
        self._plan, self._code, self._device = plan, code, device
        self._keys = keys = plan.recipe.calibration or CalibrationKeys()
        self._stream = StreamedModel(plan.source, code, weights_of(plan.source))
        self._reader = Reader(self._stream.model, plan.source.folder, code.trusts_remote)
        self._request = Request(keys.data or "", keys.samples, keys.seq_len, keys.seed, keys.column)
        # Probing for folds compares outputs more finely than bf16 can.
        self._dtype = torch.float32 if plan.recipe.transforms else compute_dtype(plan.source, device)
        if plan.attentions and not self._reader.is_causal:
            raise InputError("kv_cache needs a causal language model. Remove it from the recipe.")
        if missing := [layer.name for layer in plan.layers if layer.is_static and self._module(layer) is None]:
            raise InputError(_unseen(missing, "are no modules of their own in the model, so no hook sees their input"))
        self.dataset: Dataset | None = None
        if self._request.data == SELF:
            check_generation(self._request, self._reader, device, self._dtype)
        else:
            self.dataset = load_dataset(self._request, self._reader)

    def describe(self, dataset: Dataset | None) -> dict[str, Any]:
        return {**(dataset.describe() if dataset else {"data": SELF}), "seed": self._keys.seed}

    def run(self, threads: int, activation_bytes: int, progress: Progress) -> Findings:
        plan, stream = self._plan, self._stream
        with torch_threads(threads):
            dataset = self.dataset or self._generate(progress)
            findings = Findings(self.describe(dataset), notes=list(dataset.notes))
            if stream.is_whole:
                progress.warn("transformers reshapes this model's tensors on loading, so it is held in memory whole.")
            stream.prepare(self._device, self._dtype, [layer.role.module for layer in plan.layers])
            replay = Replay([stream], dataset.batches(self._keys.batch_size), activation_bytes)
            watcher = Watcher(lambda: replay.batch.size)
            layers = {layer.name: (module, _wishes(layer)) for layer in plan.layers if (module := self._module(layer))}
            attentions = {name: module for name, path in plan.attentions.items() if (module := stream.module(path))}

            def smooth(block: nn.Module) -> None:
                with watcher.paused():
                    for step in plan.recipe.transforms:
                        Smoother(plan, stream, replay, None if step.strength == "auto" else step.strength, findings)(
                            block
                        )

            with watcher.watching(layers, attentions):
                replay.run(progress, "Calibrating", on_block=smooth)
        if plan.recipe.transforms and not findings.transforms:
            findings.notes.append(
                "Smoothing changed nothing: no input gained from it and had a module to fold it into."
            )
        with np.errstate(all="ignore"):
            self._conclude(watcher, findings)
        return findings

    def _module(self, layer: Layer) -> nn.Module | None:
        return self._stream.module(layer.role.module)

    def _generate(self, progress: Progress) -> Dataset:
        source = self._plan.source
        state = {name: to_torch(tensor.read()) for name, tensor in source.tensors.items()}
        model = whole_model(source, self._code, state, self._dtype).to(self._device)
        del state
        return generated_dataset(model, self._request, self._reader, progress)

    def _conclude(self, watcher: Watcher, findings: Findings) -> None:
        plan = self._plan
        live = {name: seen for name, seen in watcher.inputs.items() if seen.range.peaks.max() > 0}
        if unseen := [layer.name for layer in plan.layers if layer.is_static and layer.name not in live]:
            raise InputError(
                _unseen(
                    unseen, "saw no input, or only zeros: this data does not reach them, or the model never calls them"
                )
            )
        for layer in plan.layers:
            if (seen := live.get(layer.name)) is None:
                findings.fallbacks[layer.name] = "searched without importance: calibration gave it no input"
                continue
            findings.inputs[layer.name] = record = _input_record(seen)
            if (importance := _importance(seen, layer)) is not None:
                findings.importance[layer.name] = importance
            if layer.is_static and (scheme := layer.scheme.activations):
                scales = static_scales(seen, scheme, layer.treatment.activations, layer.scale_dtype)
                findings.scale_tensors |= store_static(input_stem(layer.name), scales, layer.scale_dtype)
                findings.inputs[layer.name] = record.model_copy(
                    update={"strategy": layer.treatment.activations.strategy, "scale": scales.values.item()}
                )
        if unseen := [name for name in plan.attentions if name not in watcher.caches]:
            raise InputError(
                f"{listing(unseen)} cached no keys and values, so kv_cache cannot be calibrated. Remove it."
            )
        for name, path in plan.attentions.items():
            dtype = plan.cache_dtype
            k, v = (
                static_scales(seen, KV_CACHE, ActivationKeys(strategy="minmax"), dtype) for seen in watcher.caches[name]
            )
            findings.scale_tensors |= store_static(f"{name}.k", k, dtype) | store_static(f"{name}.v", v, dtype)
            record_keys = {"module": path, "scale_dtype": dtype, "k_scale": k.values.item(), "v_scale": v.values.item()}
            findings.kv_cache[name] = CacheRecord.model_validate(record_keys)


def _unseen(names: list[str], cause: str) -> str:
    return f"{listing(names)} {cause}. A static scale needs one; use --ignore, other data or a dynamic scheme."


def _wishes(layer: Layer) -> Wishes:
    return {SecondMoment: SecondMoment, **(observers_for(layer.treatment.activations) if layer.is_static else {})}


def _importance(seen: Seen, layer: Layer) -> np.ndarray | None:
    """Each column's mean square input. A grouped convolution has none, since its rows read different channels."""
    squares = to_numpy(seen.get(SecondMoment, SecondMoment).mean)
    if len(squares) != layer.tensor.shape[1 - layer.output_axis] or not 0 < squares.mean() < np.inf:
        return None
    floor = _IMPORTANCE_FLOOR * np.median(squares[squares > 0])
    return np.repeat((squares + floor) / squares.mean(), layer.shape[1] // len(squares)).astype(np.float32)


def _input_record(seen: Seen) -> InputRecord:
    peaks = to_numpy(seen.range.peaks)
    channels = sorted(outliers(peaks), key=lambda channel: -peaks[channel])
    return InputRecord(
        minimum=figure(float(seen.range.low.min())),
        maximum=figure(float(seen.range.high.max())),
        median_peak=figure(np.median(peaks)),
        positions=seen.get(SecondMoment, SecondMoment).count,
        outlier_count=len(channels),
        outlier_channels=channels[:_MOST_OUTLIERS],
    )
