"""Finding the module that can absorb a rescaling of some layers' input, by trying it and comparing outputs.

This needs no knowledge of the architecture, and cannot go wrong on one where the input also feeds something else.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ptq_cli.checkpoint.edited import Rescale
from ptq_cli.models.architecture import text_config
from ptq_cli.models.matrices import output_axis
from ptq_cli.models.spill import tensors_in
from ptq_cli.replay.replay import Call
from ptq_cli.replay.taps import hooked, tap_input

_TOLERANCE = 1e-4
_MOST_PRODUCERS = 4
_TRIAL_FACTORS = np.array([0.5, 2, 4], np.float32)


@dataclass(frozen=True)
class Fold:
    """Channel c of the consumers' input is proportional to channel `rows[c]` of the producer's output."""

    producer: nn.Module
    consumers: list[nn.Module]
    rows: np.ndarray
    offset: float = 0.0

    def edits(self, factors: np.ndarray) -> Iterator[tuple[nn.Module, str, Rescale]]:
        """Yields the edits that divide the input by `factors` and keep the output. Equal `rows` need equal factors."""
        divisors = np.ones(outputs_of(self.producer), np.float32)
        divisors[self.rows] = 1 / factors
        yield self.producer, "weight", Rescale(output_axis(self.producer), divisors, self.offset)
        if getattr(self.producer, "bias", None) is not None:
            yield self.producer, "bias", Rescale(0, divisors)
        for consumer in self.consumers:
            yield consumer, "weight", Rescale(1 - output_axis(consumer), factors)


def outputs_of(module: nn.Module) -> int:
    return module.get_parameter("weight").shape[output_axis(module)]


class Prober:
    """Finds folds in a block, by running one of its calls under trial factors and comparing the outputs."""

    def __init__(self, call: Call, model: nn.Module) -> None:
        config = text_config(model.config) if isinstance(model, PreTrainedModel) else None
        heads = getattr(config, "num_attention_heads", None), getattr(config, "num_key_value_heads", None)
        self._heads: tuple[Any, Any] = heads if all(isinstance(count, int) for count in heads) else (1, 1)
        self._call = call
        self._order: list[nn.Module] = []
        weighted = [m for m in call.block.modules() if isinstance(m._parameters.get("weight"), Tensor)]
        with hooked(module.register_forward_hook(lambda done, *_: self._order.append(done)) for module in weighted):
            self._outputs = self._run()

    def find(self, consumers: list[nn.Module]) -> Fold | None:
        """The fold for the input that `consumers` share, or None if no module can absorb its factors."""
        if not consumers or consumers[0] not in self._order:
            return None
        _, expected = self._run_watching(consumers[0])
        for fold in self._candidates(consumers, expected.shape[-1]):
            # Powers of two are exact, so a true fold changes nothing.
            factors = np.random.default_rng(0).choice(_TRIAL_FACTORS, outputs_of(fold.producer))[fold.rows]
            with _edited(fold, factors):
                outputs, found = self._run_watching(consumers[0])
            restored = found * torch.from_numpy(factors).to(found.device)
            if all(_is_close(*pair) for pair in zip([restored, *outputs], [expected, *self._outputs], strict=True)):
                return fold
        return None

    def _candidates(self, consumers: list[nn.Module], width: int) -> Iterator[Fold]:
        channels = np.arange(width)
        maps = [channels]
        queries, values = self._heads
        if values < queries and queries % values == 0 and width % queries == 0:
            size = width // queries  # grouped-query attention repeats each head of values
            maps.append(channels // size // (queries // values) * size + channels % size)
        for producer in self._order[: self._order.index(consumers[0])][::-1][:_MOST_PRODUCERS]:
            rank, outputs = producer.get_parameter("weight").ndim, outputs_of(producer)
            if rank == 1 and outputs == width:
                yield from (Fold(producer, consumers, channels, offset) for offset in (0.0, 1.0))
            elif rank == 2 and not isinstance(producer, nn.Embedding):
                # A fused layer has its values, or its up projection, last.
                fitting = (rows for rows in maps if rows[-1] < outputs)
                yield from (Fold(producer, consumers, rows + outputs - 1 - rows[-1]) for rows in fitting)

    def _run(self) -> list[Tensor]:
        return list(tensors_in(self._call.run_on_copy()))

    def _run_watching(self, consumer: nn.Module) -> tuple[list[Tensor], Tensor]:
        seen: list[Tensor] = []

        def note(inputs: Tensor) -> Tensor:
            seen.append(inputs.clone())
            return inputs

        with tap_input(consumer, note):
            outputs = self._run()
        return outputs, seen[0] if seen else torch.full((1,), torch.nan)


@contextlib.contextmanager
def _edited(fold: Fold, factors: np.ndarray) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, name, edit in fold.edits(factors):
            parameter = module.get_parameter(name)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = edit.apply(parameter.data)
        yield


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return found.shape == expected.shape and torch.equal(found, expected)
    typical = float(expected.nan_to_num(0, 0, 0).abs().median()) if expected.numel() else 0.0
    return torch.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE * typical)
