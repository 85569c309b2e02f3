"""Finding a target. The one called NAME is the `TARGET` of NAME/target.py, which is imported at its first use."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from ptq_cli.base.errors import InputError, suggest
from ptq_cli.base.text import folded
from ptq_cli.checkpoint.checkpoint import MANIFEST, is_gguf
from ptq_cli.formats.mixes import FLOATS, MIXES, gguf_name
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.recipe import model
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.manifest import Manifest
from ptq_cli.report.card import Use
from ptq_cli.targets.target import AnyPath, Target


def target_named(name: str | None) -> Target:
    target: Target = importlib.import_module(f"{__package__}.{name or 'auto'}.target").TARGET
    return target


def runtime_named(name: str) -> Target:
    """A target that `verify` can check for, by what a user typed."""

    def is_checked(name: str) -> bool:
        return name in get_args(model.Target) and (target_named(name).loads_folders or target_named(name).writes_file)

    if not is_checked(name := folded(name)):
        known = list(filter(is_checked, get_args(model.Target)))
        raise InputError(f"There is no target {name!r}. {suggest(name, known)}")
    return target_named(name)


def target_of(artifact: AnyPath) -> Target:
    """The target that reads what is at this path, or that would write it."""
    return target_named("gguf" if is_gguf(artifact) else "ptq")


def reader_of(artifact: AnyPath) -> Target:
    """The target that can measure what is at this path, which may also be an exported folder."""
    folder = Path(artifact).expanduser()
    if os.path.isdir(folder) and not (folder / MANIFEST).exists():  # noqa: PTH112 - Path.is_dir raises on a long name
        exporters: list[Any] = [target_named(name) for name in ("mlx", "onnx")]
        # A model's own folder may hold ONNX graphs beside its weights.
        usable = exporters[:1] if any(folder.glob("*.safetensors")) else exporters
        return next((each for each in usable if each.weight_files(folder)), target_of(artifact))
    return target_of(artifact)


def release_uses(release: Path, name: str, manifest: Manifest, trusts_remote: bool) -> Iterator[Use]:
    """How each runtime whose rules a release keeps would load it."""
    is_shared = manifest.layout == "compressed-tensors"
    for target in map(target_named, ("transformers", "vllm", "sglang")) if is_shared else [target_of(release)]:
        yield from target.uses(release, name, trusts_remote)


def with_implied_target(recipe: Recipe, output: AnyPath | None) -> Recipe:
    """The recipe with GGUF as its target, if the output's name, the scheme or a template asks for that."""
    is_file = output is not None and is_gguf(output)
    if not (is_file or recipe.gguf_template or _is_gguf_name(recipe.scheme)):
        return recipe
    if recipe.target not in (
        None,
        "auto",
        "gguf",
        *(() if is_file or recipe.scheme in (*MIXES, *FLOATS) else ("ptq",)),
    ):
        raise InputError(f"{recipe.target} does not load GGUF files or their types. Remove the target.")
    return recipe if recipe.target == "ptq" else Recipe(**recipe.given() | {"target": "gguf"})


def _is_gguf_name(scheme: str | None) -> bool:
    return scheme is not None and (scheme in (*MIXES, *FLOATS) or named_scheme(scheme).block_type is not None)


def default_output(name: str, label: str, recipe: Recipe) -> Path:
    label = gguf_name(label) if _is_gguf_name(recipe.scheme) else label
    return Path(f"{name}-{label}{'.gguf' if recipe.target == 'gguf' else ''}")
