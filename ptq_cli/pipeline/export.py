"""`ptq export`: a format's own files, then the model's other files and a card, all out of sight until whole."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress, optional_step
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, is_gguf
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.release.destination import clear, staged, staged_file
from ptq_cli.release.reader import open_release
from ptq_cli.release.shipment import Shipment
from ptq_cli.report.card import Card, checked_name
from ptq_cli.report.uses import export_uses
from ptq_cli.targets.registry import EXPORTERS, exporter


def export(
    path: str | os.PathLike[str],
    to: str,
    output: Path,
    progress: Progress,
    *,
    include: Sequence[str] = (),
    name: str | None = None,
    **options: object,
) -> dict[str, Any]:
    """Writes the release at `path` in the format `to`, and returns what `ptq export --json` prints."""
    write, is_file = exporter(to, options), EXPORTERS[to].writes_file
    if is_file and include:
        raise InputError(f"--include adds files to a folder, and --to {to} writes one file. Remove it.")
    if is_gguf(output) and not is_file:
        raise InputError(f"--to {to} writes a folder, and {output} is named like a GGUF file. Use --to gguf.")
    release, name = open_release(path), checked_name(name)
    if ADAPTER_CONFIG in release.manifest.files:
        raise InputError(
            f"{os.fspath(path)} lacks its source's adapter, which was not merged. Quantize the source again."
        )
    card, shipment = Card.for_export(release, name), Shipment.of(release.checkpoint, include)
    document = {"output": str(output), "to": to}

    def write_card(place: Path, nbytes: int) -> None:
        with optional_step("The card", progress):
            if card:
                title = output.name if is_file else output.resolve().name
                card.write_exported(place, title, release.manifest, to, nbytes, list(export_uses(place, title, to)))

    if is_file:
        with staged_file(output, with_card=card is not None) as file, release.checkpoint.unchanged():
            written = write(path, file, progress, **options, **({"name": name} if name else {}))
            write_card(file, written["bytes"])
        return document | written
    with staged(output, release.checkpoint, force=False) as work, release.checkpoint.unchanged():
        clear(folder := work.new, but=[])
        written = write(path, folder, progress, **options)
        taken = {path.relative_to(folder).as_posix() for path in folder.rglob("*")} | ({CARD} if card else set())
        shipment.without(taken).copy_to(folder)
        write_card(folder, written["bytes"])
    return document | written | shipment.document()
