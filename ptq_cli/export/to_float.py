"""Turning a release back into a float checkpoint."""

import os
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import copy_files
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import CONFIG, is_gguf
from ptq_cli.checkpoint.companions import companion_files
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES, ShardWriter, write_json
from ptq_cli.release.destination import clear, staged
from ptq_cli.release.manifest import KeptRecord
from ptq_cli.release.reader import open_release


def export_float(path: str | os.PathLike[str], output: Path, progress: Progress) -> dict[str, Any]:
    """Writes the source's tensor names, shapes and dtypes, with the quantized values."""
    if is_gguf(output):
        raise InputError(f"A float checkpoint is a folder, and {output} is named like a GGUF file. Use --to gguf.")
    release = open_release(path)
    checkpoint, records, slots = release.checkpoint, release.manifest.stored, release.slots
    companions = companion_files(checkpoint)
    for warning in release.warnings:
        progress.warn(warning)
    if release.quantizes_activations:
        progress.warn("A float checkpoint holds the weights only: its activations will not be quantized.")
    for name, record in records.items():
        if isinstance(record, KeptRecord):
            release.kept(name, record)
    with staged(output, checkpoint, force=False) as work, checkpoint.unchanged():
        clear(folder := work.new, but=[])
        release.require_intact()
        writer = ShardWriter(folder, ({name: slot} for name, slot in slots.items()), DEFAULT_SHARD_BYTES)
        progress.start("Exporting", sum(slot.size for slot in slots.values()))
        for name in slots:
            if isinstance(kept := records.get(name), KeptRecord) and not kept.narrowed_to:
                writer.copy(release.kept(name, kept), name)
            else:
                writer.write(name, release.weight(name))
            progress.advance(slots[name].size)
        copy_files(companions, checkpoint.folder, folder)
        if config := {key: value for key, value in (checkpoint.config or {}).items() if key != "quantization_config"}:
            write_json(folder / CONFIG, config)
        return {"bytes": sum(file.stat().st_size for file in writer.files)}
