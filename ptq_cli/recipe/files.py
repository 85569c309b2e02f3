"""Recipes in YAML: the user's files, and the methods and presets that ship with ptq."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ptq_cli.errors import InputError, suggest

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
        return _parse(shipped()[key].text, key)
    if key in shipped():
        raise InputError(f"{name!r} is a preset, not a method. Give it as --config {key}.")
    raise InputError(f"There is no method {name!r}. {suggest(key, methods)}")


def read_recipe(source: str | os.PathLike[str], build: Callable[..., Built]) -> Built:
    name = os.fspath(source)
    key = shipped_name(name)
    if key in shipped() and not Path(name).is_file():
        return build(method=key) if shipped()[key].is_method else build(**_parse(shipped()[key].text, key))
    try:
        keys = _parse(Path(name).read_bytes(), name)
    except FileNotFoundError as error:
        raise InputError(f"{name} is neither a file nor a preset. {suggest(key, shipped())}") from error
    except OSError as error:
        raise InputError(f"Cannot read the recipe {name}: {error.strerror}.") from error
    try:
        return build(**keys)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} appears twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        keys = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put quotes around a pattern that starts with *." if "alias" in str(error) else ""
        raise InputError(f"{name}{line} is not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not a YAML recipe: {str(error).splitlines()[0]}.") from error
    if keys is not None and not isinstance(keys, dict):
        raise InputError(f"{name} must hold keys and values, such as 'scheme: w4a16'.")
    return {str(key): value for key, value in (keys or {}).items() if value is not None}
