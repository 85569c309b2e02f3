"""Post-training quantization for safetensors checkpoints. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from ptq_cli.base.errors import CheckError, InputError, MachineError, PtqError
from ptq_cli.base.version import __version__ as __version__

if TYPE_CHECKING:
    from ptq_cli.pipeline.evaluate import evaluate
    from ptq_cli.pipeline.inspect import inspect
    from ptq_cli.pipeline.quantize import quantize
    from ptq_cli.pipeline.verify import verify
    from ptq_cli.recipe.model import Recipe
    from ptq_cli.recipe.plugins import register_loss, register_strategy
    from ptq_cli.release.load import load

__all__ = [
    "CheckError",
    "InputError",
    "MachineError",
    "PtqError",
    "Recipe",
    "evaluate",
    "inspect",
    "load",
    "quantize",
    "register_loss",
    "register_strategy",
    "verify",
]

# Imported at first use, so that a command pays only for what it needs.
_HOMES = {
    "Recipe": "recipe.model",
    "evaluate": "pipeline.evaluate",
    "inspect": "pipeline.inspect",
    "load": "release.load",
    "quantize": "pipeline.quantize",
    "register_loss": "recipe.plugins",
    "register_strategy": "recipe.plugins",
    "verify": "pipeline.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
