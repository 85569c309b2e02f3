"""Several sizes of one model in one folder, under one card. Each is a run of its own, but they share what they can."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import CheckError, InputError, listing
from ptq_cli.base.files import replace_file, sha256
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.checkpoint.file_names import first_file, projector_beside
from ptq_cli.distributed.worker import Worker
from ptq_cli.pipeline.job import Request, Shared
from ptq_cli.pipeline.rungs import Rung, inputs_key, rungs_of
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import Staging, check_absent, clear, is_vacant, locked
from ptq_cli.release.ladder import PLOT, Ladder, Size, move_into, outdone, remove
from ptq_cli.report import formats
from ptq_cli.report import ladder as report
from ptq_cli.report.card import Card
from ptq_cli.targets.registry import target_of
from ptq_cli.verification.result import Check, concluded, judged

Document = dict[str, Any]
Quantize = Callable[[Request, Recipe], Document]


def write_ladder(request: Request, given: str, recipe: Recipe, worker: Worker, quantize: Quantize) -> Document:
    """Adds the recipe's sizes to the output folder. All workers call it, and only the leader gets the document.

    Raises CheckError at the end if a size has failed its gates.
    """
    source, delivery, world, progress = request.source, request.delivery, worker.world, worker.progress
    folder = request.output or Path(f"{source.name}-ladder")
    if target_of(folder).writes_file:
        raise InputError(f"Several schemes go into a folder, and {folder} is named like a file. Give a folder's name.")
    rungs, notes = rungs_of(request, recipe)
    inputs, before = inputs_key(request, recipe), world.broadcast(Ladder.read(folder) if world.is_leader else None)
    base_model, card = delivery.base_model or (before.base_model if before else None), None
    if delivery.card or base_model or (before and before.card_sha256):
        card = Card.of(source, given, base_model, delivery.name or source.name, progress)
    shelf = _Shelf(folder, before or Ladder(inputs_sha256=inputs), inputs, source.name)
    due = world.broadcast(shelf.due(rungs, card is not None, delivery.force) if world.is_leader else [])
    checks: list[Check] = []
    planned: dict[str, Document] = {}
    shared = Shared()
    with locked(folder) if world.is_leader and not delivery.dry_run else contextlib.nullcontext():
        work = Staging.towards(folder).folder
        for number, rung in enumerate((each for each in rungs if each.scheme in due), start=1):
            progress.tell(f"Size {number} of {len(due)}: {rung.name}")
            request = replace(request, shared=replace(shared, is_last=number == len(due)))
            place = work / rung.scheme / rung.name
            if world.is_leader and not delivery.dry_run:
                place.parent.mkdir(exist_ok=True)
                for finished in (each for each in place.parent.iterdir() if not each.name.startswith(".")):
                    remove(finished)
            try:
                document = quantize(rung.request(request, place), rung.recipe)
            except CheckError as error:
                checks += _named(rung, (error.document or {}).get("checks") or [judged("result", [str(error)], "")])
                continue
            notes += document.get("notes", ())
            checks += _named(rung, document.get("verification", {}).get("checks", []))
            if delivery.dry_run:
                planned[rung.scheme] = {"name": rung.name, "bytes": document["summary"]["bytes"]}
                planned[rung.scheme]["estimated_seconds"] = document.get("estimated_seconds")
            elif world.is_leader:
                shelf.add(rung, place, document)
                shelf.write_card(card, request.code.trusts_remote)
        if not world.is_leader:
            return {}
        if not delivery.dry_run:
            shelf.write_card(card, request.code.trusts_remote)
            if all(each["status"] != "failed" for each in checks):  # or a run with other gates reuses the work
                clear(work, but=[work / "lock"])
    sizes = shelf.sizes
    notes += [f"{worse} loses more than the smaller {best}." for worse, best in outdone(list(sizes.values())).items()]
    shown = {name: each.model_dump(mode="json", exclude={"recipe_sha256"}) for name, each in sizes.items()} | planned
    document = {"output": str(folder), "dry_run": delivery.dry_run, "sizes": shown, "notes": list(dict.fromkeys(notes))}
    verification: Document = {"path": str(folder), "summary": None, "notes": []}
    try:
        return document | ({"verification": concluded(verification, checks)} if checks else {})
    except CheckError as error:
        failed = listing(dict.fromkeys(each["size"] for each in checks if each["status"] == "failed"))
        message = f"{error} {folder} has all that passed, and nothing new of {failed}."
        raise CheckError(message, error.document | {"sizes": shown}) from None


def _named(rung: Rung, checks: list[Check]) -> list[Check]:
    return [each | {"name": f"{rung.label} {each['name']}", "size": rung.label} for each in checks]


@dataclass
class _Shelf:
    """The output folder. The record is written first, so that the same command can mend whatever a crash leaves."""

    folder: Path
    ladder: Ladder
    inputs: str
    title: str

    @property
    def sizes(self) -> dict[str, Size]:
        return self.ladder.whole_sizes(self.folder) if self.ladder.inputs_sha256 == self.inputs else {}

    def due(self, rungs: list[Rung], has_card: bool, force: bool) -> list[str]:
        """The schemes that have to be made. Raises InputError if that would replace what it must not."""
        folder, ladder, kept = self.folder, self.ladder, {} if force else self.sizes
        if Ladder.read(folder) is None and not is_vacant(folder):
            raise InputError(f"{folder} is not empty and holds no ladder of ptq's, so ptq leaves it. Choose another.")
        if ladder.inputs_sha256 != self.inputs and not force:
            raise InputError(
                f"{folder} holds sizes of another model, or from other data. Choose another, or use --force."
            )
        if other := [x.name for x in rungs if x.scheme in kept and kept[x.scheme].recipe_sha256 != x.recipe_sha256]:
            raise InputError(
                f"{listing(other)} came from another recipe or other gates. List only new sizes, or use --force."
            )
        if has_card and ladder.has_edited_card(folder) and not force:
            raise InputError(f"{folder / CARD} is not as ptq wrote it, and would be overwritten. Move it away first.")
        for name in {each.name for each in rungs} - ladder.entries:
            check_absent(first_file(folder / name))
        return [each.scheme for each in rungs if each.scheme not in kept]

    def add(self, rung: Rung, place: Path, document: Document) -> None:
        """Moves a finished size from its `place` into the folder."""
        folder, ladder = self.folder, self.ladder
        folder.mkdir(exist_ok=True)
        is_anew = ladder.inputs_sha256 != self.inputs
        for name in (
            ladder.entries if is_anew else ladder.sizes[rung.scheme].entries if rung.scheme in ladder.sizes else ()
        ):
            remove(folder / name)
        projector, sizes = (None, {}) if is_anew else (ladder.projector, ladder.sizes)
        paths = sorted(each for each in place.parent.iterdir() if not each.name.startswith("."))
        if (own := projector_beside(place)) in paths:
            common = folder / (projector := projector or f"mmproj-{self.title}.gguf")
            if not common.exists() or sha256(common) == sha256(own):
                own.replace(common)
                paths.remove(own)
        size = Size(
            name=first_file(place).name,
            entries=[each.name for each in paths],
            bytes=document["summary"]["bytes"],
            recipe_sha256=rung.recipe_sha256,
            quality=document.get("quality"),
            calibration=formats.data_line(data).removeprefix("Data: ")
            if (data := document.get("calibration"))
            else None,
        )
        for path in (each for each in paths if each.name not in ladder.entries):
            check_absent(folder / path.name)
        self.ladder = ladder.saved(
            folder, inputs_sha256=self.inputs, projector=projector, sizes=sizes | {rung.scheme: size}
        )
        for path in paths:
            move_into(folder, path)
        shutil.rmtree(place.parent)

    def write_card(self, card: Card | None, trusts_remote: bool) -> None:
        if card is None or not (sizes := list(self.sizes.values())):
            return
        folder, projector = self.folder, self.ladder.projector
        usual = self.sizes.get("q4-k-m") or sizes[(len(sizes) - 1) // 2]
        target = target_of(folder / usual.name)
        uses = list(target.uses_in_ladder(folder, usual.name, projector, trusts_remote))
        beside = os.path.getsize(folder / projector) if projector and (folder / projector).exists() else 0  # noqa: PTH202
        facts = {"Calibration": next((each.calibration for each in sizes if each.calibration), None)}
        text = card.of_ladder(self.title, target.hub_format, facts, list(report.sections(sizes, beside)), uses)
        hashes = [hashlib.sha256(text).hexdigest()]
        self.ladder.saved(folder, card_sha256=hashes + self.ladder.card_sha256[:1])
        replace_file(folder / CARD, text)
        self.ladder = self.ladder.saved(folder, card_sha256=hashes, base_model=card.base_model)
        if plot := report.plot(sizes, self.title):
            replace_file(folder / PLOT, plot.encode())
        else:
            (folder / PLOT).unlink(missing_ok=True)
