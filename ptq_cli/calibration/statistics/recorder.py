"""Hooks that feed observers. Layers that are given the same tensor share one set of them."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import TypeVar

from torch import Tensor, nn

from ptq_cli.base.errors import InputError
from ptq_cli.calibration.statistics.observers import Observer, Range
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.replay.taps import channel_axis, hooked, tap_cache, tap_input

Kind = TypeVar("Kind")


@dataclass(eq=False)
class ObserverSet:
    """One activation: its range, and the other observers that its layers asked for, by any key."""

    name: str
    range: Range = field(default_factory=Range)
    observers: dict[object, Observer] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)

    def update(self, values: Tensor, samples: int) -> None:
        """Shows every observer a batch of `samples` samples, channels last. Raises InputError on NaN or Inf."""
        if not values.numel():
            return
        rows = values.numel() // values.shape[-1]
        values = values.float().reshape(samples if rows % samples == 0 else 1, -1, values.shape[-1])
        self.range.update(values)
        if not self.range.peaks.max().isfinite():
            raise InputError(
                f"The input of {self.name} holds NaN or Inf on the calibration data. "
                "The layer before it, or the data, is broken."
            )
        for observer in self.observers.values():
            observer.update(values)

    @property
    def is_live(self) -> bool:
        """Whether the activation was ever other than zero."""
        return bool(self.range.peaks.max() > 0)

    def get(self, key: object, kind: type[Kind]) -> Kind:
        observer = self.observers[key]
        assert isinstance(observer, kind)
        return observer


def merged(parts: Sequence[ObserverSet]) -> ObserverSet:
    """Merges the workers' observers of one activation. `parts` are in the order of their batches."""
    if len(parts) == 1:
        return parts[0]
    whole = copy.deepcopy(parts[0])
    whole.observers = {key: each for key, each in whole.observers.items() if all(key in p.observers for p in parts)}
    for part in parts[1:]:
        whole.range.merge(part.range)
        for key, observer in whole.observers.items():
            observer.merge(part.observers[key])
    return whole


ObserverFactories = Mapping[object, Callable[[], Observer]]


class InputRecorder:
    def __init__(self, batch_size: Callable[[], int], is_counted: Callable[[], bool] = lambda: True) -> None:
        self.inputs: dict[str, ObserverSet] = {}
        """The observers of each layer's input, in the order of first use. A layer that never ran is absent."""
        self.caches: dict[str, tuple[ObserverSet, ObserverSet]] = {}
        self._batch_size = batch_size
        self._last: tuple[weakref.ref[Tensor], int, int, ObserverSet] | None = None
        self._last_layers: set[str] = set()
        self._is_counted = is_counted
        self.ignored: set[str] = set()

    def attached(
        self,
        layers: Mapping[str, tuple[nn.Module, ObserverFactories]],
        attentions: Mapping[str, nn.Module] | None = None,
    ) -> ExitStack:
        """A context in which the inputs of `layers`, and the KV caches of `attentions`, are observed."""
        inputs = (tap_input(m, partial(self._see_input, n, channel_axis(m), make)) for n, (m, make) in layers.items())
        caches = (tap_cache(module, partial(self._see_cache, name)) for name, module in (attentions or {}).items())
        return hooked(chain(inputs, caches))

    def merge_workers(self, world: ProcessGroup) -> None:
        """Merges every worker's observers into `inputs` and `caches`. All workers must call it."""
        if world.size == 1:
            return
        inputs, caches = zip(*world.all_gather((self.inputs, self.caches)), strict=True)
        self.inputs, shared = {}, {}
        for name in dict.fromkeys(name for each in inputs for name in each):
            parts = [each[name] for each in inputs if name in each]
            if (key := tuple(parts)) not in shared:
                shared[key] = replace(merged(parts), layers=[])
            self.inputs[name] = shared[key]
            shared[key].layers.append(name)
        for name in dict.fromkeys(name for each in caches for name in each):
            keys, values = zip(*(each[name] for each in caches if name in each), strict=True)
            self.caches[name] = merged(keys), merged(values)

    def _see_input(self, name: str, axis: int, factories: ObserverFactories, inputs: Tensor) -> Tensor:
        if name in self.ignored or not self._is_counted() or not inputs.numel():
            return inputs
        shared = None
        if self._last and self._last[0]() is inputs and self._last[1:3] == (inputs._version, axis):
            shared = None if name in self._last_layers else self._last[3]
        if name not in self.inputs:
            # A set that lacks an observer would have it start late, so only one that has them all is joined.
            joins = shared is not None and factories.keys() <= shared.observers.keys()
            fresh = ObserverSet(name, observers={key: make() for key, make in factories.items()})
            self.inputs[name] = shared if shared is not None and joins else fresh
            self.inputs[name].layers.append(name)
        if (observed := self.inputs[name]) is not shared:
            observed.update(inputs.movedim(axis, -1), self._batch_size())
            self._last, self._last_layers = (weakref.ref(inputs), inputs._version, axis, observed), set()
        self._last_layers.add(name)
        return inputs

    def _see_cache(self, name: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_counted():
            return keys, values
        unseen = ObserverSet(f"the key cache of {name}"), ObserverSet(f"the value cache of {name}")
        for observed, tensor in zip(self.caches.setdefault(name, unseen), (keys, values), strict=True):
            observed.update(tensor, 1)
        return keys, values
