"""Recipes in YAML: the user's files, and the methods and presets that ship with ptq."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ptq_cli.base import limits
from ptq_cli.base.errors import InputError, suggest
from ptq_cli.base.sizes import format_size
from ptq_cli.base.text import decoded
from ptq_cli.recipe.yaml_text import parse_yaml

Built = TypeVar("Built")


@dataclass(frozen=True)
class Shipped:
    """A file in configs/. One that names a method is a preset; the others are the methods."""

    text: str

    @property
    def description(self) -> str:
        return self.text.partition("\n")[0].removeprefix("# ")

    @property
    def is_method(self) -> bool:
        return "\nmethod:" not in self.text


@cache
def shipped() -> dict[str, Shipped]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: Shipped(path.read_text("utf-8")) for path in sorted(folder.glob("*.yaml"))}


def shipped_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def method_keys(name: str) -> dict[str, Any]:
    methods = [known for known, file in shipped().items() if file.is_method]
    key = shipped_name(name)
    if key in methods:
        return parse_yaml(shipped()[key].text, key).keys
    if key in shipped():
        raise InputError(f"{name!r} is a preset, not a method. Give it as --config {key}.")
    raise InputError(f"There is no method {name!r}. {suggest(key, methods)}")


def read_recipe(source: str | os.PathLike[str], build: Callable[..., Built]) -> Built:
    name = os.fspath(source)
    key = shipped_name(name)
    if key in shipped() and not Path(name).is_file():
        return build(method=key) if shipped()[key].is_method else build(**parse_yaml(shipped()[key].text, key).keys)
    try:
        with Path(name).open("rb") as file:
            raw = file.read(limits.RECIPE_BYTES + 1)
    except FileNotFoundError as error:
        raise InputError(f"{name} is neither a file nor a preset. {suggest(key, shipped())}") from error
    except OSError as error:
        raise InputError(f"Cannot read the recipe {name}: {error.strerror}.") from error
    if len(raw) > limits.RECIPE_BYTES:
        raise InputError(f"{name} is larger than {format_size(limits.RECIPE_BYTES)}, the limit for a recipe.")
    if not (text := decoded(raw, name)).strip():
        raise InputError(f"{name} is empty. For the defaults, give no recipe.")
    parsed = parse_yaml(text, name)
    try:
        return build(**parsed.keys)
    except InputError as error:
        line = parsed.line_of(error.location)
        raise InputError(f"{name}{f', line {line}' if line else ''}: {error}") from None
