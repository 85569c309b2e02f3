"""`ptq export`: a format's own files, then the model's other files and a card, all out of sight until whole."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress, optional_step
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.release.destination import clear, staged, staged_file
from ptq_cli.release.reader import Release, open_release
from ptq_cli.release.shipment import Shipment
from ptq_cli.report.card import Card, checked_name
from ptq_cli.targets.exports import EXPORTS
from ptq_cli.targets.registry import target_named, target_of
from ptq_cli.targets.target import Target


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
    for option in set(options) - set(EXPORTS[to].options):
        takers = " or ".join(name for name, each in EXPORTS.items() if option in each.options)
        raise InputError(f"--{option.replace('_', '-')} applies only to --to {takers}.")
    target = target_named(to)
    write, is_file = target.exporter(), target.writes_file
    if is_file and include:
        raise InputError(f"--include adds files to a folder, and --to {to} writes one file. Remove it.")
    if target_of(output).writes_file and not is_file:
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
                uses = list(target.uses(place, title, False))
                card.write_exported(place, title, release.manifest, target.hub_format, target.title, nbytes, uses)

    if is_file:
        with staged_file(output, with_card=card is not None) as file, release.checkpoint.unchanged():
            written = write(release, file, progress, **options, **({"name": name} if name else {}))
            write_card(file, written["bytes"])
        return document | written
    with staged(output, release.checkpoint, force=False) as work, release.checkpoint.unchanged():
        written = write_folder(
            release, target, work.new, shipment.without({CARD} if card else set()), progress, options
        )
        write_card(work.new, written["bytes"])
    return document | written | shipment.document()


def write_folder(
    release: Release,
    target: Target,
    folder: Path,
    shipment: Shipment,
    progress: Progress,
    options: Mapping[str, object],
) -> dict[str, Any]:
    """Fills `folder` with the target's own files and the model's others."""
    clear(folder, but=[])
    written = target.exporter()(release, folder, progress, **options)
    shipment.without({path.relative_to(folder).as_posix() for path in folder.rglob("*")}).copy_to(folder)
    return written
