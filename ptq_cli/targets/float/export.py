"""Turning a release back into a float checkpoint."""

from pathlib import Path
from typing import Any

from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import CONFIG
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES, ShardWriter, write_json
from ptq_cli.release.config import plain_config
from ptq_cli.release.manifest import KeptRecord
from ptq_cli.release.reader import Release


def export(release: Release, output: Path, progress: Progress) -> dict[str, Any]:
    """Writes the source's tensor names, shapes and dtypes, with the quantized values."""
    checkpoint, records, slots = release.checkpoint, release.manifest.stored, release.slots
    if release.quantizes_activations:
        progress.warn("A float checkpoint holds the weights only: its activations will not be quantized.")
    for name, record in records.items():
        if isinstance(record, KeptRecord):
            release.kept(name, record)
    release.require_intact()
    writer = ShardWriter(output, ({name: slot} for name, slot in slots.items()), DEFAULT_SHARD_BYTES)
    progress.start("Exporting", sum(slot.size for slot in slots.values()))
    for name in slots:
        if isinstance(kept := records.get(name), KeptRecord) and not kept.narrowed_to:
            writer.copy(release.kept(name, kept), name)
        else:
            writer.write(name, release.weight(name))
        progress.advance(slots[name].size)
    if config := plain_config(checkpoint.config):
        write_json(output / CONFIG, config)
    return {"bytes": sum(file.stat().st_size for file in writer.files)}
