"""Scale strategies by name. A strategy's keyword-only parameters are its keys in a recipe."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from pydantic import ValidationError, create_model

from ptq_cli.errors import InputError, suggest
from ptq_cli.scales.blocks import Blocks, Choice
from ptq_cli.scales.minmax import minmax
from ptq_cli.scales.mse import mse
from ptq_cli.validation import Section, explain

Function = TypeVar("Function", bound=Callable[..., Any])

STRATEGIES: dict[str, Callable[..., Choice]] = {"minmax": minmax, "mse": mse}


@dataclass(frozen=True)
class Strategy:
    """A strategy with every one of its options."""

    name: str
    options: dict[str, Any]

    def __call__(self, blocks: Blocks) -> Choice:
        return STRATEGIES[self.name](blocks, **self.options)


def bind_strategy(name: str, options: dict[str, Any], other_keys: Sequence[str] = ()) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"There is no scale strategy {name!r}. {suggest(name, STRATEGIES)}")
    model = _options_model(STRATEGIES[name])
    try:
        return Strategy(name, model(**options).model_dump())
    except ValidationError as error:
        raise InputError(f"For the strategy {name!r}: {explain(error, model, ['scales'], other_keys)}") from None


def _options_model(function: Callable[..., Any]) -> type[Section]:
    hints = get_type_hints(inspect.unwrap(function), include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    return create_model("Options", __base__=Section, **fields)


def describe_strategy(name: str) -> tuple[str, dict[str, str]]:
    """The first line of its docstring, and its options' defaults as YAML."""
    fields = _options_model(STRATEGIES[name]).model_fields
    defaults = {
        key: "# required" if field.is_required() else json.dumps(field.default) for key, field in fields.items()
    }
    return (inspect.getdoc(STRATEGIES[name]) or "").partition("\n")[0], defaults
