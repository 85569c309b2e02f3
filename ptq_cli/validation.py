"""Pydantic models for what users write, and pydantic's errors as sentences."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ptq_cli.errors import InputError, suggest


class Section(BaseModel):
    # Schemas are built at first use, since most commands use few of them.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads `yes` and `on` as true, which pydantic would take for 1."""
        if isinstance(value, bool) and re.search(
            r"\b(int|float)\b", str(cls.model_fields[info.field_name or ""].annotation)
        ):
            raise ValueError("it should be a number")
        return value

    def given(self) -> dict[str, Any]:
        """The keys that were set, as plain data."""
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=True)


def explain(
    error: ValidationError, model: type[BaseModel], within: Sequence[str] = (), beside: Sequence[str] = ()
) -> InputError:
    """`within` is the path of the model's keys in a larger document, and `beside` the other keys there."""
    problems = error.errors()
    # A misspelt key also shows up as a missing one, and the spelling is the cause.
    problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
    location = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*within, *location))[1:]
    if problem["type"] == "extra_forbidden":
        known = [*_keys_at(model, location[:-1]), *beside]
        advice = suggest(str(location[-1]), known) if known else "Remove it."
        return InputError(f"There is no key {key!r}. {advice}")
    if problem["type"] == "missing":
        return InputError(f"The key {key!r} is missing.")
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return InputError(f"{key} cannot be {problem['input']!r}. {suggest(str(problem['input']), choices)}")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "model_type":
        reason = "it should be a mapping of keys to values"
    return InputError(f"{key} cannot be {problem['input']!r:.60}: {reason}.")


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if inner := get_args(annotation):
        for argument in inner:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
