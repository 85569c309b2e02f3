"""Which files of a data set make up one split."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from ptq_cli.base.errors import InputError, listing
from ptq_cli.data.files import format_of
from ptq_cli.data.tables import TABLE_SUFFIXES

SHARD_SUFFIXES = (".parquet", *(each for each in TABLE_SUFFIXES if each != ".parquet"), ".txt")
"""In the order of preference, since the later ones often only describe the data."""

_TRAINING, _SCORING = ("train",), ("test", "val", "dev", "eval")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(_[a-z]+)*(?![a-z])")

Splits = Mapping[str, list[PurePosixPath]]


def shards_among(names: Iterable[str]) -> list[PurePosixPath]:
    paths = [PurePosixPath(name) for name in sorted(names) if "dataset_info" not in name]
    return [path for path in paths if format_of(path) in SHARD_SUFFIXES]


def is_split_name(folder: str) -> bool:
    return _SPLIT.fullmatch(folder) is not None


def splits_by_name(paths: list[PurePosixPath]) -> Splits:
    """By the words in the files' names. Where there are none, all files are in the split ""."""
    splits: dict[str, list[PurePosixPath]] = {}
    for path in paths:
        name = next((match[0] for part in reversed(path.parts) if (match := _SPLIT.search(part.lower()))), "")
        splits.setdefault(name, []).append(path)
    return {name: own for name, own in splits.items() if name} or splits


def choose_split(splits: Splits, wanted: str, is_scoring: bool, data: str) -> tuple[str, list[str], list[str]]:
    """The name and files of the `wanted` split, or else of the usual one; and notes."""
    if wanted and wanted not in splits:
        raise InputError(
            f"{data} has no split {wanted!r}. It has {listing(filter(None, sorted(splits)), 8) or 'none'}."
        )
    usual = _SCORING if is_scoring else _TRAINING
    name = wanted or min(sorted(splits), key=lambda each: _rank(each, usual))
    is_unfair = is_scoring and not wanted and not name.startswith(usual)
    notes = [f"{data} has no test or validation split, so this scores {name or 'all of it'}."] * is_unfair
    suffix = min(map(format_of, splits[name]), key=SHARD_SUFFIXES.index)
    if others := [path for path in splits[name] if format_of(path) != suffix]:
        notes.append(f"Of {data}, the {suffix} files are read, and not {listing(others)}.")
    return name, [str(path) for path in splits[name] if format_of(path) == suffix], notes


def _rank(split: str, usual: tuple[str, ...]) -> tuple[int, bool, bool]:
    """Of train, train_sft and train_gen, the plain one comes first, and then the one for fine-tuning."""
    kind = next((rank for rank, start in enumerate(usual) if split.startswith(start)), len(usual))
    return kind, "_" in split, not split.endswith("_sft")
