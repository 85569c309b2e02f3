"""From a recipe to a job: all that is settled before a weight is read, so that bad input shows before the slow part."""

import os
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.file_names import is_importance_matrix
from ptq_cli.distributed.worker import Worker
from ptq_cli.pipeline.job import Job, Request, fit_job
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import check_destination
from ptq_cli.targets.registry import default_output, target_named, target_of, with_implied_target
from ptq_cli.verification.gates import check_gate_data

if TYPE_CHECKING:
    from ptq_cli.pipeline.budgeted import Budgeted

_OWN_TO_A_WORKER: dict[str, set[str] | bool] = {
    "budget": {"sensitivity"},
    "calibration": {"data"},
    "gates": True,
    "gguf_template": True,
}
_NEAR_LOSSLESS_BITS = 8
_NO_FEEDBACK = "Error feedback has little to gain at 8 bits, so it is skipped. --method realign asks for it."


def plan_job(request: Request, recipe: Recipe, worker: Worker) -> "Job | Budgeted":
    """Makes the plan, checks the destination and reads the data. A budget still has to be asked for its job."""
    source, code, world, target = request.source, request.code, worker.world, target_named(recipe.target)
    plan = None if target.leaves_open(recipe) else make_plan(source, recipe, code, target)
    if plan and _gains_too_little_from_feedback(plan, recipe):
        plan = make_plan(source, Recipe(**recipe.given() | {"method": "mse"}), code, target).noting(_NO_FEEDBACK)
    named = plan.recipe if plan else recipe
    folder = request.output or default_output(source.name, _label(named), named)
    if recipe.gguf_template and not target_of(folder).writes_file:
        raise InputError("A template is for a GGUF file. Give an output that ends in .gguf.")
    if world.is_leader:
        check_destination(folder, source, request.delivery.force)
    if recipe.gates and world.is_leader:
        check_gate_data(recipe.gates, source, code, holds_back=recipe.has_data)
    # Before any exchange that only some workers would make.
    world.require_same(lambda: {"the recipe": recipe.budget and recipe.model_dump(exclude=_OWN_TO_A_WORKER)})
    if isinstance(found := plan or target.plan(source, recipe, code, request.delivery.shard_bytes), Plan):
        return fit_job(request, found, folder, worker)
    from ptq_cli.pipeline.budgeted import Budgeted  # its solver is slow to load

    return Budgeted.of(fit_job(request, found.draft, folder, worker), found)


def completed(recipe: Recipe, output: str | os.PathLike[str] | None) -> Recipe:
    """The recipe with the target and the gate that its other keys, or the output's name, imply."""
    if recipe.budget and (limit := recipe.budget.max_kl):
        gates = recipe.given().get("gates", {})
        recipe = Recipe(**recipe.given() | {"gates": gates | {"max_kl": min(limit, gates.get("max_kl", limit))}})
    recipe = with_implied_target(recipe, output)
    if recipe.importance_matrix and not target_named(recipe.target).writes_file:
        raise InputError("An importance matrix is for a GGUF file. Give a scheme such as Q4_K_M, or --calib with text.")
    return recipe


def with_matrix_apart(recipe: Recipe) -> Recipe:
    """The recipe with calibration data that is llama.cpp's importance matrix moved to the key for one."""
    keys = recipe.given()
    if is_importance_matrix(data := keys.get("calibration", {}).get("data") or ""):
        del keys["calibration"]
        recipe = Recipe(**keys | {"importance_matrix": data})
    if recipe.importance_matrix and (recipe.has_data or recipe.transforms):
        raise InputError("An importance matrix goes with neither calibration data nor transforms. Remove one of them.")
    return recipe


def _gains_too_little_from_feedback(plan: Plan, given: Recipe) -> bool:
    """Whether it is a GGUF file of so many bits that nearest rounding will do, and the user has asked for no more."""
    asked = {"method", "effort", "rounding", "distillation", "rules"} & given.given().keys()
    is_fine = all(each.layout.bits >= _NEAR_LOSSLESS_BITS * each.tensor.size for each in plan.layers)
    return plan.target.writes_file and given.has_data and not asked and is_fine


def _label(recipe: Recipe) -> str:
    """The scheme or the budget, for the default output's name."""
    if not (budget := recipe.budget) or recipe.scheme:
        return str(recipe.scheme)
    if budget.max_kl:
        return f"kl{budget.max_kl:g}"
    return format_size(budget.fit).replace(" ", "") if budget.fit else f"{budget.bits_per_weight or 0:g}bpw"
