"""Hooks that see, and may replace, a layer's input or the keys and values that attention caches."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.base.errors import InputError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
KeysAndValues = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# The name differs between versions of transformers.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value")


def hooked(handles: Iterable[RemovableHandle]) -> ExitStack:
    """A context that removes the hooks of `handles` when it ends."""
    with ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        return stack.pop_all()


def channel_axis(module: nn.Module) -> int:
    """The channel axis of the module's input, counted from the end."""
    return -1 - len(module.kernel_size) if isinstance(module, nn.modules.conv._ConvNd) else -1


def tap_input(module: nn.Module, function: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Replaces the module's first argument by what `function` returns for it."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if args:
            return (function(args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: function(kwargs[first])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def tap_cache(attention: nn.Module, function: KeysAndValues) -> RemovableHandle:
    """Passes keys and values through `function` as they are cached: after RoPE, where no module's hook sees them."""
    parameters = inspect.signature(attention.forward).parameters
    if (name := next((name for name in _CACHE_ARGUMENTS if name in parameters), None)) is None:
        raise InputError(f"{type(attention).__name__} takes no cache that ptq knows, so kv_cache cannot apply to it.")

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return args, kwargs | {name: _Cache(kwargs.get(name), function)}

    return attention.register_forward_pre_hook(hook, with_kwargs=True)


class _Cache:
    """Applies `function` to what goes into a transformers cache, or stands in for a missing one."""

    def __init__(self, cache: Any, function: KeysAndValues) -> None:
        self._cache, self._function = cache, function

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = self._function(keys, values)
        return (keys, values) if self._cache is None else self._cache.update(keys, values, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
