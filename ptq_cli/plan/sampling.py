"""The calibration keys whose defaults follow from the model's size, and from nothing else."""

from typing import Any

from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.efforts import DEFAULT_COUNTS
from ptq_cli.recipe.model import CalibrationKeys, Recipe

# Writing text holds the whole model. By default, one does so only if that fits a machine with 16 GB.
_MOST_WEIGHTS_FOR_WRITING = 2_000_000_000
# More tokens than this gain nothing, however few that makes.
_MOST_PER_COLUMN = 32
_ROUTED_KEYS = ("num_experts_per_tok", "moe_topk", "moe_k")


def default_tokens(plan: Plan, config: Any) -> int:
    """A Hessian needs positions in proportion to its columns, and an expert gets only a share of them."""
    per_column, (fewest, most), _ = DEFAULT_COUNTS[plan.recipe.effort or "normal"]
    share, keys = routed_share(plan, config), plan.recipe.calibration or CalibrationKeys()
    widest = max(each.shape[1] / (share if expert_place(each.name) else 1) for each in plan.layers)
    mixed_in = keys.self_written * (keys.data != "self")
    return min(max(round(per_column * widest / (1 + mixed_in)), min(fewest, round(_MOST_PER_COLUMN * widest))), most)


def routed_share(plan: Plan, config: Any) -> float:
    """Of a layer's experts, the share that a token passes."""
    experts = 1 + max((place.number for each in plan.layers if (place := expert_place(each.name))), default=0)
    chosen = next((count for key in _ROUTED_KEYS if isinstance(count := getattr(config, key, None), int)), 2)
    return min(chosen / experts, 1)


def with_calibration_defaults(recipe: Recipe, source: Checkpoint) -> tuple[Recipe, list[str]]:
    """The resolved `recipe` with those defaults, and a note on any that leaves something out."""
    keys, weights = recipe.given().get("calibration", {}), sum(each.size for each in source.tensors.values())
    if keys.get("data") in (None, "self") or "self_written" in keys or weights <= _MOST_WEIGHTS_FOR_WRITING:
        return recipe, []
    note = (
        f"No self-written text is mixed in, since writing holds all {weights / 1e9:.1f} B weights in memory. "
        "--self-written 0.5 asks for it."
    )
    return Recipe(**recipe.given() | {"calibration": keys | {"self_written": 0}}), [note]
