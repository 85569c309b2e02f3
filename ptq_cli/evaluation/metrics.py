"""Comparing two models' outputs batch by batch, keeping a few numbers for each prediction."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptq_cli.base.errors import CheckError, InputError
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch
from ptq_cli.models.outputs import main_output
from ptq_cli.release.figures import figure, sqnr_db

_LOGITS_AT_ONCE = 1 << 21


@dataclass
class Distance:
    """Sums of squares of original tensors (`signal`), of their errors (`noise`) and of the quantized (`other`)."""

    signal: float = 0.0
    noise: float = 0.0
    other: float = 0.0

    def add(self, original: Tensor, quantized: Tensor) -> None:
        if original.shape == quantized.shape:
            self.signal += _energy(original)
            self.noise += _energy(original - quantized)
            self.other += _energy(quantized)

    @property
    def sqnr_db(self) -> float | None:
        return figure(sqnr_db(self.signal, self.noise)) if self.signal and math.isfinite(self.noise) else None

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * self.other)
        return figure((self.signal + self.other - self.noise) / 2 / norms if norms else float(self.noise == 0))


def _energy(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) ** 2


@dataclass
class Comparison:
    reader: Reader
    distance: Distance = field(default_factory=Distance)
    samples: list[np.ndarray] = field(default_factory=list)
    """For each sample, one column per prediction, with the rows that `_score` gives."""
    has_labels: bool = True

    def add_text(self, batch: Batch, original: Iterable[Tensor], quantized: Iterable[Tensor]) -> None:
        """Takes a causal language model's logits for all positions of the batch, in pieces."""
        tokens, scores, start = batch.inputs["input_ids"], [], 0
        following = tokens.roll(-1, dims=1).flatten()
        for p, q in zip(original, quantized, strict=True):
            _require_comparable(p, q)
            if len(targets := following[start : (start := start + len(p))]) < len(p):
                raise InputError("The model gives logits for more positions than the data has tokens.")
            scores.append(_scores(p, q, targets))
        kept = slice(None) if batch.predicts_text is None else batch.predicts_text[0, :-1].numpy()
        self.samples += [each[:, :-1][:, kept] for each in np.hsplit(np.hstack(scores), len(tokens))]

    def add(self, batch: Batch, outputs: list[Any]) -> None:
        original, quantized = map(main_output, outputs)
        _require_comparable(original, quantized)
        labels = batch.labels
        if not self.reader.is_language_model:
            self.distance.add(original, quantized)
        names_classes = labels is not None and not labels.is_floating_point() and labels.shape == original.shape[:-1]
        if (hasattr(outputs[0], "logits") or names_classes) and original.ndim in (2, 3) and original.shape[-1] > 1:
            self.has_labels &= names_classes
            targets = labels if names_classes and labels is not None else torch.zeros(original.shape[:-1])
            self.samples += map(_scores, original, quantized, targets)

    def figures(self) -> dict[str, Any]:
        closeness = {"sqnr_db": self.distance.sqnr_db, "cosine": self.distance.cosine}
        if not self.samples:
            return {"kind": "outputs", **closeness}
        kl, agrees, original_loss, loss, original_hits, hits = np.hstack(self.samples)
        shared = {
            "predictions": len(kl),
            "kl": figure(kl.mean()),
            "kl_standard_error": self._standard_error(kl.mean()),
            "kl_p99": figure(np.percentile(kl, 99)),
            "top1_agreement": figure(agrees.mean()),
        }
        if self.reader.is_language_model:
            ends = {"perplexity": loss, "original_perplexity": original_loss} if self.has_labels else {}
            perplexities = {key: figure(math.exp(min(np.nanmean(losses), 700))) for key, losses in ends.items()}
            return {"kind": "language model", **shared, **perplexities}
        labelled = self.has_labels and not np.isnan(hits).all()
        ends = {"accuracy": hits, "original_accuracy": original_hits} if labelled else {}
        return {"kind": "classifier", **shared, **{key: figure(np.nanmean(x)) for key, x in ends.items()}, **closeness}

    def _standard_error(self, mean: float) -> float | None:
        """The standard error of the mean KL. Tokens of one sample are alike, so samples are the independent draws."""
        count = len(self.samples)
        if count < 2:
            return None
        residuals = np.array([(sample[0] - mean).sum() for sample in self.samples])
        return figure(math.sqrt((residuals**2).sum() * count / (count - 1)) / sum(s.shape[1] for s in self.samples))


def _require_comparable(original: Tensor, quantized: Tensor) -> None:
    if original.isnan().any() or original.shape != quantized.shape:
        raise InputError("The source's outputs are NaN on this data, or differ in shape from the release's.")
    if quantized.isnan().any() or (quantized.isinf() & original.isfinite()).any():
        raise CheckError("The quantized model's outputs hold NaN or Inf. Do not ship it.")


def _scores(original: Tensor, quantized: Tensor, targets: Tensor) -> np.ndarray:
    step, targets = max(1, _LOGITS_AT_ONCE // original.shape[-1]), targets.to(original.device).long().reshape(-1)
    pieces = *(each.reshape(-1, each.shape[-1]).split(step) for each in (original, quantized)), targets.split(step)
    return np.hstack([_score(*piece) for piece in zip(*pieces, strict=True)])


def _score(original: Tensor, quantized: Tensor, targets: Tensor) -> np.ndarray:
    """Per prediction: KL, top-1 agreement, both losses and both hits. The last four are NaN with no valid target."""
    p, q = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    kl = (p.exp() * (p - q)).nansum(-1)  # a class that both rule out gives 0 * NaN
    choices = p.argmax(-1), q.argmax(-1)
    is_valid = (targets >= 0) & (targets < p.shape[-1])
    losses = [-each.gather(1, (targets * is_valid)[:, None])[:, 0] for each in (p, q)]
    labelled = torch.stack([*losses, *(choice == targets for choice in choices)]).where(is_valid, torch.nan)
    return torch.cat([torch.stack([kl, choices[0] == choices[1]]), labelled]).double().cpu().numpy()
