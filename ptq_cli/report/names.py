"""Picking tensors by what a user typed."""

from ptq_cli.base.errors import InputError, listing, suggest
from ptq_cli.models.graph import module_of
from ptq_cli.recipe.patterns import checked_pattern, matches, nearest_names


def find(wanted: str, names: list[str]) -> str:
    for name in (wanted, f"{wanted}.weight"):
        if name in names:
            return name
    ending = [name for name in names if name.endswith((f".{wanted}", f".{wanted}.weight"))]
    if len(ending) == 1:
        return ending[0]
    if ending:
        raise InputError(f"{wanted!r} could be {listing(ending)}. Give more of the name.")
    raise InputError(f"There is no tensor {wanted!r}. {suggest(wanted, names)}")


def filtered(pattern: str, names: list[str]) -> list[str]:
    try:
        checked_pattern(pattern)
    except ValueError as error:
        raise InputError(f"The filter cannot be {pattern!r}: {error}.") from None
    if found := [name for name in names if pattern in name or matches(pattern, (name, module_of(name)))]:
        return found
    raise InputError(f"The filter {pattern!r} matches nothing. {nearest_names(pattern, list(map(module_of, names)))}")
