"""The calibration keys whose defaults follow from the model's size, and from nothing else."""

from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.recipe.model import Recipe

# Writing text holds the whole model. By default, one does so only if that fits a machine with 16 GB.
_MOST_WEIGHTS_FOR_WRITING = 2_000_000_000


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
