"""Strategies and losses that users register. They are always given torch tensors."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ptq_cli.base.arrays import Array, like, to_numpy, to_torch
from ptq_cli.base.errors import InputError
from ptq_cli.base.text import folded
from ptq_cli.base.user_code import blaming
from ptq_cli.recipe.model import ScaleKeys
from ptq_cli.scales.blocks import Blocks, Choice
from ptq_cli.scales.registry import BUILT_IN, STRATEGIES, Entry, option_names
from ptq_cli.scales.searches import LOSSES

Function = TypeVar("Function", bound=Callable[..., Any])


def register_strategy(name: str) -> Callable[[Function], Function]:
    """A decorator that makes `function(values, *, options...)` available as `scales: {strategy: name}`.

    `values` is a float32 tensor with one row for each block that gets a scale. The function returns one
    clipping threshold per row, or a pair (low, high). Its keyword-only parameters become keys of the recipe.
    It may be called with any rows, and on several threads at once.
    """

    def register(function: Function) -> Function:
        if folded(name) in BUILT_IN:
            raise InputError(f"{name!r} is one of ptq's own strategies. Choose another name.")
        if taken := sorted(option_names(function) & ScaleKeys.model_fields.keys()):
            raise InputError(f"The strategy {name!r} cannot call an option {taken[0]!r}: that is a key of `scales`.")

        @functools.wraps(function)
        def strategy(blocks: Blocks, **options: Any) -> Choice:
            with blaming(f"The strategy {name!r}"):
                answer = function(to_torch(blocks.values).clone(), **options)
                if not isinstance(answer, tuple):
                    return _one_per_block(answer, blocks.values)
                low, high = (_one_per_block(end, blocks.values) for end in answer)
                return low.clip(None, 0), high.clip(0)

        STRATEGIES[folded(name)] = Entry(strategy)
        return function

    return register


def register_loss(name: str) -> Callable[[Function], Function]:
    """A decorator that makes `function(original, quantized)` available to searches as `loss: name`.

    Both are float32 tensors with one row for each block. The function returns one loss per row.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def loss(original: Array, quantized: Array) -> Array:
            with blaming(f"The loss {name!r}"):
                return _one_per_block(function(to_torch(original).clone(), to_torch(quantized)), original)

        LOSSES[name] = loss
        return function

    return register


def _one_per_block(answer: Any, values: Array) -> Array:
    if tuple(getattr(answer, "shape", ())) not in ((len(values),), (len(values), 1)):
        found = list(answer.shape) if hasattr(answer, "shape") else type(answer).__name__
        raise ValueError(f"it must return one number for each of {len(values)} rows, not {found}")
    return like(to_numpy(to_torch(answer).float()).reshape(-1, 1), values)
