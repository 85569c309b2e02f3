"""Running a release and its source, side by side, one block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, tee
from pathlib import Path
from typing import Any

import torch
from transformers.utils.generic import ModelOutput

from ptq_cli.base.devices import (
    device_failures,
    torch_threads,
)
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.data.captions import with_captions
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import TOKEN_KEYS, Batch, Dataset, Request, sha256_of
from ptq_cli.evaluation.candidates import Candidate, Exported
from ptq_cli.evaluation.layers import LayerErrors
from ptq_cli.evaluation.logits import POSITIONS_AT_ONCE, DeferredLogits, with_tail_of
from ptq_cli.evaluation.outcome import Outcome
from ptq_cli.evaluation.reach import Reach
from ptq_cli.evaluation.routing import RoutingChanges
from ptq_cli.evaluation.runtime import SIMULATION, Runtime, Scorer
from ptq_cli.evaluation.tables import tables_of
from ptq_cli.models.code import ModelCode
from ptq_cli.models.outputs import main_output
from ptq_cli.models.streamed import StreamedModel, weights_of
from ptq_cli.replay.replay import Replay
from ptq_cli.replay.taps import hooked

_GENERAL_WINDOW, _FEWEST_DISTINCT = 256, 100


class _NotGeneralError(Exception):
    """The model does not read such text, as one for proteins does not."""


@dataclass(frozen=True)
class Runner:
    code: ModelCode
    device: str
    threads: int
    activation_bytes: int
    progress: Progress
    references: dict[str, Scorer] | None = None
    """Where several artifacts of one model are measured, the scorers that already have the original's logits."""

    def compare(
        self, candidate: Candidate | Exported, read: Callable[[Reader], Dataset], per_layer: bool = False
    ) -> dict[str, Any]:
        """`ptq eval`'s document, on the samples that `read` gives."""
        source = candidate.source
        original = StreamedModel(source, self.code, weights_of(source))
        dataset = read(reader := Reader(original.model, source.folder, self.code.trusts_remote, source))
        notes, runtime = list(dataset.notes), candidate.runtime
        if runtime and (why := "gives no layers' outputs" if per_layer else runtime.cannot_run(dataset, reader)):
            if isinstance(candidate, Exported):
                raise InputError(f"{runtime.title} {why}. Measure the release that this was exported from.")
            notes, runtime = [*notes, f"{runtime.title} {why}, so {SIMULATION} of the weights ran."], None
        with torch_threads(self.threads), device_failures():
            dataset = replace(dataset, samples=with_captions(dataset.samples, reader, self.device, self.progress))
            outcome = Outcome(reader)
            if runtime:
                figures = self._in_runtime(runtime, original, dataset, outcome)
            else:
                assert isinstance(candidate, Candidate)
                figures = self._simulated(candidate, original, dataset, outcome, per_layer)
        figures |= {"runtime": runtime.title if runtime else SIMULATION}
        return {"unmeasured": [], "data": dataset.describe(), **figures, "notes": notes + outcome.notes}

    def with_general_text(self, candidate: Candidate | Exported, figures: dict[str, Any]) -> dict[str, Any]:
        """A causal language model's `figures`, with its KL on text of many kinds that no calibration has seen."""
        if figures["kind"] == "language model":
            with contextlib.suppress(_NotGeneralError):
                return figures | {"general_kl": self.compare(candidate, _general_text)["kl"]}
        return figures

    def _in_runtime(self, runtime: Runtime, original: StreamedModel, data: Dataset, outcome: Outcome) -> dict[str, Any]:
        data = scorer.windows(data) if (scorer := runtime.scorer()) else data
        key = runtime.title + sha256_of(data.samples)
        if self.references and (earlier := self.references.get(key)) and (figures := earlier.figures_of(runtime)):
            return figures
        if scorer and self.references is not None:
            self.references[key] = scorer
        original.stand_ins = tables_of(original, self.device, _likely_ids(data))
        original.prepare_exact(self.device)
        deferred = DeferredLogits(original) if outcome.predicts_inputs(data) else None
        with hooked(deferred.hooks() if deferred else ()):
            replay = Replay([original], data.batches(), self.activation_bytes)
            for batch, (output,) in replay.outputs(self.progress, f"Evaluating in {runtime.title}"):
                if deferred and scorer:
                    scorer.add(batch, deferred.pieces(batch, output))
                elif deferred:
                    rows = main_output(runtime.run(batch)).flatten(0, 1).to(self.device)
                    pieces, twins = tee(deferred.pieces(batch, output))
                    outcome.add_text(batch, pieces, map(with_tail_of, twins, rows.split(POSITIONS_AT_ONCE)))
                else:
                    theirs = runtime.run(batch)
                    outcome.add(batch, [output, ModelOutput({key: x.to(self.device) for key, x in theirs.items()})])
        outcome.transcribe(data, lambda batches: ((each, runtime.run(each)) for each in batches))
        return scorer.figures() if scorer else outcome.figures()

    def _simulated(
        self, candidate: Candidate, original: StreamedModel, data: Dataset, outcome: Outcome, per_layer: bool
    ) -> dict[str, Any]:
        quantized = StreamedModel(candidate.checkpoint, self.code, candidate.weights)
        if quantized.model is original.model:
            raise InputError("The model factory must build a new module each time that it is called.")
        self._prepare(original, quantized, candidate, data)

        def alone(batches: list[Batch]) -> Iterator[tuple[Batch, Any]]:
            replay = Replay([quantized], batches, self.activation_bytes)
            return ((batch, outputs[0]) for batch, outputs in replay.outputs(Progress(), "Transcribing"))

        watchers: list[RoutingChanges | LayerErrors] = [RoutingChanges(original, quantized)]
        with hooked(candidate.finish(quantized)):
            if per_layer:
                watchers.append(LayerErrors(original, quantized, candidate.layers, candidate.manifest))
            reach = Reach(quantized, candidate.layers)
            deferred = [DeferredLogits(each) for each in (original, quantized) if outcome.predicts_inputs(data)]
            replay = Replay([original, quantized], data.batches(), self.activation_bytes)
            with hooked(chain(*(each.hooks() for each in (*watchers, *deferred)))):
                for batch, outputs in replay.outputs(self.progress, "Evaluating"):
                    if deferred:
                        outcome.add_text(batch, *map(DeferredLogits.pieces, deferred, [batch] * 2, outputs))
                    else:
                        outcome.add(batch, outputs)
            outcome.transcribe(data, alone)
        figures = outcome.figures() | {key: value for each in watchers for key, value in each.figures().items()}
        unmeasured, notes = reach.findings()
        outcome.notes += notes
        return figures | {"unmeasured": unmeasured}

    def _prepare(self, original: StreamedModel, quantized: StreamedModel, candidate: Candidate, data: Dataset) -> None:
        likely = _likely_ids(data)
        original.stand_ins, own = (tables_of(each, self.device, likely) for each in (original, quantized))
        shared = {name: each for name, each in original.stand_ins.items() if candidate.is_unchanged(name)}
        quantized.stand_ins = own | shared
        for stream in (original, quantized):
            stream.prepare_exact(self.device)


def _likely_ids(data: Dataset) -> torch.Tensor:
    ids = [each.flatten() for sample in data.samples for key, each in sample.inputs.items() if key in TOKEN_KEYS]
    return torch.as_tensor(torch.cat([torch.zeros(1, dtype=torch.long), *ids]).unique())


def _general_text(reader: Reader) -> Dataset:
    if not (reader.is_causal and reader.has_tokenizer):
        raise _NotGeneralError
    path, length = Path(__file__).with_name("general_text.txt"), min(reader.seq_len(None), _GENERAL_WINDOW)
    tokens = reader.tokenizer(path.read_text("utf-8"), verbose=False).input_ids
    if len(set(tokens)) < _FEWEST_DISTINCT or max(tokens) >= reader.text_config.vocab_size:
        raise _NotGeneralError
    return load_dataset(Request(str(path), 4, length, None), reader)
