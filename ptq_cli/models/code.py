"""Where a model's code may come from, besides transformers itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptq_cli.base.errors import InputError, suggest
from ptq_cli.base.user_code import blaming, run_file

if TYPE_CHECKING:
    from torch import nn

Factory = str | Callable[[], "nn.Module"]


@dataclass(frozen=True)
class ModelCode:
    factory: Callable[[], Any] | None = None
    trusts_remote: bool = False

    @classmethod
    def of(cls, factory: Factory | None, trusts_remote: bool) -> "ModelCode":
        return cls(_find(factory) if isinstance(factory, str) else factory, trusts_remote)

    def call_factory(self) -> "nn.Module":
        from torch import nn

        assert self.factory is not None
        with blaming("The model factory"):
            model = self.factory()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model factory must return a torch.nn.Module, not {type(model).__name__}.")
        return model


def _find(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file:
        raise InputError(f"A model factory is given as FILE.py:NAME, not {reference!r}.")
    callables = {key: value for key, value in vars(run_file(Path(file))).items() if callable(value)}
    if name not in callables:
        raise InputError(f"{file} defines no function or class {name!r}. {suggest(name, callables)}")
    return callables[name]
