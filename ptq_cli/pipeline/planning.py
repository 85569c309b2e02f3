"""From a recipe to a job: all that is settled before a weight is read, so that bad input shows before the slow part."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import is_gguf
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.mixes import MIXES, gguf_name, is_mix
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.pipeline.job import Job, Request, fit_job
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import check_destination

if TYPE_CHECKING:
    from ptq_cli.pipeline.budgeted import Budgeted

_OWN_TO_A_WORKER: dict[str, set[str] | bool] = {
    "budget": {"sensitivity"},
    "calibration": {"data"},
    "gates": True,
    "gguf_template": True,
}


def plan_job(request: Request, recipe: Recipe, worker: Worker) -> "Job | Budgeted":
    """Makes the plan, checks the destination and reads the data. A budget still has to be asked for its job."""
    source, code, world = request.source, request.code, worker.world
    plan = None if recipe.budget or is_mix(recipe.scheme, recipe.target) else make_plan(source, recipe, code)
    folder = request.output or _default_output(source.name, plan.recipe if plan else recipe)
    if recipe.gguf_template and not is_gguf(folder):
        raise InputError("A template is for a GGUF file. Give an output that ends in .gguf.")
    if world.is_leader:
        check_destination(folder, source, request.force)
    if recipe.gates and world.is_leader:
        from ptq_cli.verification.gates import check_gate_data

        check_gate_data(recipe.gates, source, code, holds_back=recipe.has_data)
    # Before any exchange that only some workers would make.
    world.require_same(lambda: {"the recipe": recipe.budget and recipe.model_dump(exclude=_OWN_TO_A_WORKER)})
    if plan:
        return fit_job(request, plan, folder, worker)

    from ptq_cli.budget.allocate import Allocator
    from ptq_cli.pipeline.budgeted import Budgeted
    from ptq_cli.targets.gguf.mixes import plan_mix

    chooser = plan_mix if is_mix(recipe.scheme, recipe.target) else Allocator.of
    if isinstance(found := chooser(source, recipe, code, request.shard_bytes), Plan):
        return fit_job(request, found, folder, worker)
    return Budgeted.of(fit_job(request, found.draft, folder, worker), found)


def completed(recipe: Recipe, output: str | os.PathLike[str] | None) -> Recipe:
    """The recipe with the target and the gate that its other keys, or the output's name, imply."""
    if recipe.budget and (limit := recipe.budget.max_kl):
        gates = recipe.given().get("gates", {})
        recipe = Recipe(**recipe.given() | {"gates": gates | {"max_kl": min(limit, gates.get("max_kl", limit))}})
    return _with_target(recipe, output)


def _with_target(recipe: Recipe, output: str | os.PathLike[str] | None) -> Recipe:
    """The recipe with GGUF as its target, if the output's name, the scheme or a template asks for that."""
    is_file = output is not None and is_gguf(output)
    if not (is_file or recipe.gguf_template or _is_gguf_name(recipe.scheme)):
        return recipe
    if recipe.target not in (None, "auto", "gguf", *(() if is_file or recipe.scheme in MIXES else ("ptq",))):
        raise InputError(f"{recipe.target} does not load GGUF files or their types. Remove the target.")
    return recipe if recipe.target == "ptq" else Recipe(**recipe.given() | {"target": "gguf"})


def _is_gguf_name(scheme: str | None) -> bool:
    return scheme is not None and (scheme in MIXES or named_scheme(scheme).block_type is not None)


def _default_output(name: str, recipe: Recipe) -> Path:
    label, budget = str(recipe.scheme), recipe.budget
    if budget and recipe.scheme is None:
        label = format_size(budget.fit).replace(" ", "") if budget.fit else f"{budget.bits_per_weight or 0:g}bpw"
        label = f"kl{budget.max_kl:g}" if budget.max_kl else label
    label = gguf_name(label) if _is_gguf_name(recipe.scheme) else label
    return Path(f"{name}-{label}{'.gguf' if recipe.target == 'gguf' else ''}")
