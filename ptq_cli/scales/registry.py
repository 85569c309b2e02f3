"""Scale strategies by name. A strategy's keyword-only parameters are its keys in a recipe."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ValidationError, create_model

from ptq_cli.base.errors import InputError, suggest
from ptq_cli.base.validation import Section, explain
from ptq_cli.formats.schemes import Scheme
from ptq_cli.scales import searches, statistics
from ptq_cli.scales.adaptive import adaptive
from ptq_cli.scales.blocks import Blocks, Choice
from ptq_cli.scales.grid import Shaping
from ptq_cli.scales.hqq import hqq
from ptq_cli.scales.kl import kl
from ptq_cli.scales.mse import mse

Options = dict[str, Any]
# What a strategy needs, and the test of whether a scheme, its shaping and the options provide it.
Needs = dict[str, Callable[[Scheme, Shaping, Options], bool]]

_SIGNED = "signed scales, which symmetric weight-only integers below 8 bits have unless the target rules them out"
_BIPOLAR: Needs = {f"bipolar: false, or {_SIGNED}": lambda scheme, _, keys: scheme.signed_scales or not keys["bipolar"]}
_ACROSS_CHANNELS: Needs = {"a scale per tensor or tile": lambda scheme, *_: scheme.block.rows != 1}
_INTEGERS: Needs = {"evenly spaced codes, as integers have": lambda scheme, *_: scheme.element.evenly_spaced}
_HQQ: Needs = {
    "an asymmetric scheme for optimize: zero_point": lambda scheme, _, keys: (
        keys["optimize"] != "zero_point" or scheme.zero_points != "none"
    )
}
_CODED: Needs = {
    "scales: {format: coded}": lambda _, shaping, __: shaping.format == "coded",
    "lowest and highest in place of rescale and shift": lambda _, shaping, __: not shaping.is_affine,
    "no minimum scale": lambda _, shaping, __: not shaping.minimum,
}
_RANGE_ENDS = (("low", "high"), ("lowest", "highest"))


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Choice]
    needs: Needs = field(default_factory=dict)
    sees_whole_tensor: bool = False
    """Whether it is given all blocks at once, and not a few rows at a time."""
    defaults_with_data: Options = field(default_factory=dict)


STRATEGIES = {
    entry.function.__name__: entry
    for entry in (
        Entry(statistics.minmax),
        # Squared error times a column's mean square input is that column's share of the output's squared error.
        Entry(mse, defaults_with_data={"norm": 2.0}),
        Entry(statistics.absmax),
        Entry(statistics.signed_absmax, {_SIGNED: lambda scheme, *_: scheme.signed_scales}),
        Entry(statistics.negative_min),
        Entry(statistics.percentile),
        Entry(statistics.percentile_interval),
        Entry(statistics.negative_percentile),
        Entry(statistics.mean_abs),
        Entry(statistics.channel_max_mean, _ACROSS_CHANNELS),
        Entry(statistics.channel_max_l2, _ACROSS_CHANNELS),
        Entry(statistics.sigma),
        Entry(statistics.l1_norm),
        Entry(statistics.l2_norm),
        Entry(searches.grid, _BIPOLAR),
        Entry(searches.fibonacci, _BIPOLAR),
        Entry(kl, _INTEGERS, sees_whole_tensor=True),
        Entry(hqq, _HQQ),
        Entry(adaptive, _CODED, sees_whole_tensor=True),
    )
}
BUILT_IN = frozenset(STRATEGIES)


@dataclass(frozen=True)
class Strategy:
    """A strategy with every one of its options."""

    name: str
    options: Options

    def __call__(self, blocks: Blocks) -> Choice:
        return STRATEGIES[self.name].function(blocks, **self.options)

    @property
    def sees_whole_tensor(self) -> bool:
        return STRATEGIES[self.name].sees_whole_tensor

    def unmet_need(self, scheme: Scheme, shaping: Shaping) -> str | None:
        needs = STRATEGIES[self.name].needs
        return next((need for need, is_met in needs.items() if not is_met(scheme, shaping, self.options)), None)


def bind_strategy(name: str, given: Options, other_keys: Sequence[str], has_data: bool) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"There is no scale strategy {name!r}. {suggest(name, STRATEGIES)}")
    model = _options_model(STRATEGIES[name].function)
    try:
        options = model(**(STRATEGIES[name].defaults_with_data if has_data else {}) | given).model_dump()
    except ValidationError as error:
        raise InputError(f"For the strategy {name!r}: {explain(error, model, ['scales'], other_keys)}") from None
    for low, high in _RANGE_ENDS if name in BUILT_IN else ():
        if (options.get(low) or 0) > options.get(high, math.inf):
            raise InputError(f"For the strategy {name!r}: {low} is above {high}, which leaves an empty range.")
    return Strategy(name, options)


def option_names(function: Callable[..., Any]) -> set[str]:
    return set(_options_model(function).model_fields)


def _options_model(function: Callable[..., Any]) -> type[Section]:
    parameters = inspect.signature(function).parameters
    keywords = {name: parameter for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    annotations = {key: value for key, value in function.__annotations__.items() if key in keywords}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    hints = get_type_hints(SimpleNamespace(__annotations__=annotations), scope, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in keywords.items()
    }
    return create_model("Options", __base__=Section, **fields)


def describe_strategy(name: str) -> tuple[str, dict[str, str]]:
    """The first line of a strategy's docstring, and its options' defaults as YAML."""
    fields = _options_model(STRATEGIES[name].function).model_fields
    defaults = {
        key: "# required" if field.is_required() else json.dumps(field.default) for key, field in fields.items()
    }
    return (inspect.getdoc(STRATEGIES[name].function) or "").partition("\n")[0], defaults
