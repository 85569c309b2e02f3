"""Hooks that feed observers. Layers that are given the same tensor share one set of them."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from ptq_cli.base.errors import InputError
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.observers.statistics import Observer, Range
from ptq_cli.replay.taps import channel_axis, tap_cache, tap_input

Kind = TypeVar("Kind")


@dataclass
class ObserverSet:
    """One activation: its range, and the other observers that its layers asked for, by any key."""

    name: str
    range: Range = field(default_factory=Range)
    observers: dict[object, Observer] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)

    def update(self, values: Tensor, samples: int) -> None:
        """`values` has its channels last."""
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
        """Whether it was ever other than zero."""
        return bool(self.range.peaks.max() > 0)

    def get(self, key: object, kind: type[Kind]) -> Kind:
        observer = self.observers[key]
        assert isinstance(observer, kind)
        return observer


def merged(parts: Sequence[ObserverSet]) -> ObserverSet:
    """What the members of a team saw, in the order of their batches."""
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
    def __init__(self, batch_size: Callable[[], int], counts: Callable[[], bool] = lambda: True) -> None:
        self.inputs: dict[str, ObserverSet] = {}
        """By layer, in the order in which they first ran. A layer that never ran is absent."""
        self.caches: dict[str, tuple[ObserverSet, ObserverSet]] = {}
        self._batch_size = batch_size
        self._last: tuple[weakref.ref[Tensor], int, int, ObserverSet] | None = None
        self._last_layers: set[str] = set()
        self._counts = counts
        self.ignored: set[str] = set()

    @contextlib.contextmanager
    def attached(
        self,
        layers: Mapping[str, tuple[nn.Module, ObserverFactories]],
        attentions: Mapping[str, nn.Module] | None = None,
    ) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, (module, factories) in layers.items():
                hooks.enter_context(tap_input(module, partial(self._see_input, name, channel_axis(module), factories)))
            for name, module in (attentions or {}).items():
                hooks.enter_context(tap_cache(module, partial(self._see_cache, name)))
            yield

    def merge_workers(self, world: ProcessGroup) -> None:
        """Takes in what the other members saw."""
        if world.size == 1:
            return
        inputs, caches = zip(*world.all_gather((self.inputs, self.caches)), strict=True)
        self.inputs, shared = {}, {}
        for name in dict.fromkeys(name for each in inputs for name in each):
            parts = [each[name] for each in inputs if name in each]
            if (key := tuple(map(id, parts))) not in shared:
                shared[key] = replace(merged(parts), layers=[])
            self.inputs[name] = shared[key]
            shared[key].layers.append(name)
        for name in dict.fromkeys(name for each in caches for name in each):
            keys, values = zip(*(each[name] for each in caches if name in each), strict=True)
            self.caches[name] = merged(keys), merged(values)

    def _see_input(self, name: str, axis: int, factories: ObserverFactories, inputs: Tensor) -> Tensor:
        if name in self.ignored or not self._counts() or not inputs.numel():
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
        if not self._counts():
            return keys, values
        pair = self.caches.setdefault(
            name, (ObserverSet(f"the key cache of {name}"), ObserverSet(f"the value cache of {name}"))
        )
        for observed, tensor in zip(pair, (keys, values), strict=True):
            observed.update(tensor, 1)
        return keys, values
