"""Pydantic models for what users write, and pydantic's errors as sentences."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from ptq_cli.base.errors import InputError, suggest
from ptq_cli.base.text import folded

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.I)


class Section(BaseModel):
    # Schemas are built at first use, since most commands use few of them.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _take_any_spelling(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        names, keys = {folded(name): name for name in cls.model_fields}, {}
        for key, value in given.items():
            is_free = cls.model_config.get("extra") == "allow"
            name = key if key in cls.model_fields else names.get(folded(str(key)), folded(str(key)) if is_free else key)
            if name in keys:
                raise ValueError(f"{name!r} is given twice")
            keys[name] = _coerced(value, cls.model_fields[name].annotation) if name in cls.model_fields else value
        return keys

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads `yes` and `on` as true, which pydantic would take for 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and re.search(r"\b(int|float)\b", str(annotation)):
            raise ValueError("it should be a number")
        return value

    def given(self) -> dict[str, Any]:
        """The keys that were set, as plain data."""
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=True)


def _coerced(value: object, annotation: object) -> object:
    """A string as what the field's type calls for: one of its choices, a number or a list of one."""
    if not isinstance(value, str):
        return value
    if get_origin(annotation) is list:
        return [value]
    kinds = list(_alternatives(annotation))
    if choice := next((kind for kind in kinds if isinstance(kind, str) and folded(kind) == folded(value)), None):
        return choice
    if int in kinds and str not in kinds and _NUMBER.fullmatch(value.strip()) and re.search("e", value, re.I):
        return float(value)
    return value.strip() if str not in kinds else value


def _alternatives(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif inner := get_args(annotation):
        for argument in inner:
            yield from _alternatives(argument)
    else:
        yield annotation


def explain(
    error: ValidationError, model: type[BaseModel], within: Sequence[str] = (), beside: Sequence[str] = ()
) -> InputError:
    """The error as a sentence. `within` is the model's path in a larger document, and `beside` the other keys there."""
    problems = error.errors()
    # A misspelt key also shows up as a missing one, and the spelling is the cause.
    problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
    explained = _sentence(problem, model, within, beside)
    explained.location = problem["loc"]
    return explained


def _sentence(
    problem: ErrorDetails, model: type[BaseModel], within: Sequence[str], beside: Sequence[str]
) -> InputError:
    # Pydantic adds the name of each alternative that it tried, such as "constrained-float", to the path.
    location = [part for part in problem["loc"] if not re.match(r"constrained-|(literal|function-\w+)\[", str(part))]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*within, *location))[1:]
    if problem["type"] == "extra_forbidden":
        known = [*_keys_at(model, location[:-1]), *beside]
        advice = suggest(str(location[-1]), known) if known else "Remove it."
        return InputError(f"There is no key {key!r}. {advice}")
    if problem["type"] == "missing":
        return InputError(f"The key {key!r} is missing.")
    if isinstance(cause := problem.get("ctx", {}).get("error"), ValueError) and isinstance(cause.args[0], InputError):
        return cause.args[0]
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return InputError(f"{key} cannot be {problem['input']!r}. {suggest(str(problem['input']), choices)}")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "model_type":
        reason = "it should be a mapping of keys to values"
    if not key:
        return InputError(f"The key {reason}.")
    return InputError(f"{key} cannot be {problem['input']!r:.60}: {reason}.")


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            kinds = _alternatives(model.model_fields[part].annotation)
            model = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), model)
    return list(model.model_fields)
