"""Asking transformers itself whether it would load a release whole."""

from collections.abc import Container

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.verification.result import Check, judged, skipped


def loader_check(checkpoint: Checkpoint, copied: Container[str], code: ModelCode, notes: list[str]) -> Check:
    """`copied` are the tensors that came from the source as they were, whose class had no place for them either."""
    config = checkpoint.config or {}
    if "model_type" not in config:
        return skipped("loader", "config.json names no model for transformers to build.")
    from ptq_cli.models.architecture import UnknownModelError
    from ptq_cli.models.dry_load import can_dry_load, dry_load

    if not can_dry_load(checkpoint.tensors):
        return skipped("loader", "Trying packed experts without reading them needs compressed-tensors 0.19 or later.")
    try:
        report = dry_load(checkpoint, checkpoint.tensors, code)
    except InputError as error:
        if isinstance(error, UnknownModelError) and "auto_map" in config:
            return skipped("loader", "The model's code ships with it, and runs only with --trust-remote-code.")
        return judged("loader", [f"transformers cannot load it: {error}."], "")
    if dropped := [name for name in report.unexpected if name in copied]:
        notes.append(f"{report.loader} does not load {len(dropped)} tensors of the source, such as {dropped[0]}.")
    faults = (f"{fault}." for fault in report.faults(unused=copied))
    return judged("loader", faults, f"{report.loader} loads it with no tensor missing, unexpected or misshapen.")
