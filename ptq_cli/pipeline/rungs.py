"""From a list of schemes to a recipe for each size, all of which are planned before any work is done."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.files import sha256
from ptq_cli.formats.mixes import FLOATS, LADDER, NEED_DATA, usual_ladder
from ptq_cli.pipeline.job import Request
from ptq_cli.pipeline.planning import completed
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.merge import with_flags
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.keys import digest, model_key
from ptq_cli.targets.registry import default_output, target_named

# A usual size is left out unless it is at most this much of the next one.
_WORTH_A_FILE = 0.98


@dataclass(frozen=True)
class Rung:
    scheme: str
    label: str
    """The scheme as file names spell it."""
    name: str
    """Of its file or folder."""
    recipe: Recipe
    nbytes: int | None
    """The most that it will take, if it is one file."""
    is_measured: bool
    """Whether a budget chooses its types."""

    @property
    def recipe_sha256(self) -> str:
        return digest(_without_paths(self.recipe))

    def request(self, whole: Request, place: Path) -> Request:
        delivery = replace(whole.delivery, force=False)
        if self.nbytes:  # the ladder's card is the only one
            delivery = replace(delivery, card=False, base_model=None)
        return replace(whole, output=place, delivery=delivery)


def rungs_of(request: Request, recipe: Recipe) -> tuple[list[Rung], list[str]]:
    """The sizes that the recipe lists, in the order to make them, and notes. Raises InputError for a bad one."""
    if recipe.budget:
        raise InputError("A budget chooses the schemes. Remove it, or the list of schemes.")
    named, notes = str(recipe.scheme).split(","), list[str]()
    usual = _usual_rungs(request, recipe, notes) if LADDER in named else {}
    rungs = usual | {name: _rung(request, recipe, name) for name in named if name not in (LADDER, *usual)}
    # A teacher pass that measures serves all sizes, and one for a size with feedback serves the larger ones without.
    distinct = {each.name: each for each in rungs.values()}.values()
    return sorted(distinct, key=lambda each: (not each.is_measured, each.nbytes or 0)), notes


def inputs_key(request: Request, recipe: Recipe) -> str:
    """A digest of what all sizes of a ladder have to share, for their figures to compare."""
    keys = _without_paths(recipe)
    judged = {
        key: each for key, each in keys.get("gates", {}).items() if key in ("data", "column", "samples", "seq_len")
    }
    return digest(
        [model_key(request.source, request.code), keys.get("calibration"), keys.get("importance_matrix"), judged]
    )


def _usual_rungs(request: Request, recipe: Recipe, notes: list[str]) -> dict[str, Rung]:
    tensors = request.source.tensors.values()
    names = usual_ladder(sum(each.size for each in tensors), any(each.dtype == "F16" for each in tensors))
    if needy := [name for name in names if name in NEED_DATA and not recipe.has_importance]:
        notes.append(
            f"The ladder goes without {listing(name.upper().replace('-', '_') for name in needy)}, for lack of --calib."
        )
    kept: list[Rung] = []
    for rung in (_rung(request, recipe, name) for name in reversed(names) if name not in needy):
        if not kept or (rung.nbytes or 0) <= _WORTH_A_FILE * (kept[-1].nbytes or 0):
            kept.append(rung)
    return {each.scheme: each for each in reversed(kept)}


def _rung(request: Request, whole: Recipe, scheme: str) -> Rung:
    source, code, is_measured = request.source, request.code, False
    if scheme in FLOATS:
        recipe = completed(Recipe(scheme=scheme, target=whole.target, gguf_template=whole.gguf_template), None)
        nbytes: int | None = target_named(recipe.target).floats(source, recipe, code).nbytes
    else:
        recipe = completed(with_flags(whole, Recipe(scheme=scheme)), None)
        found = target_named(recipe.target).plan(source, recipe, code, request.delivery.shard_bytes)
        nbytes = found.target.file_bytes(found) if isinstance(found, Plan) else found.budget.fit
        is_measured = not isinstance(found, Plan)
    request.delivery.check(recipe, is_file=bool(nbytes))
    name = default_output(source.name, scheme, recipe).name
    return Rung(scheme, name.removeprefix(f"{source.name}-").removesuffix(".gguf"), name, recipe, nbytes, is_measured)


def _without_paths(recipe: Recipe) -> dict[str, Any]:
    """The recipe's keys, with each file's hash in place of its path."""
    keys = recipe.given()
    places = [(keys.get(name, {}), "data") for name in ("calibration", "gates")]
    for section, key in (*places, (keys, "importance_matrix"), (keys, "gguf_template")):
        if section.get(key):
            path = Path(section[key]).expanduser()
            section[key] = sha256(path) if path.is_file() else path.name
    return keys
