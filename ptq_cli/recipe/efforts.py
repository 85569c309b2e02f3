"""What `effort` stands for."""

from typing import Any, Literal, NamedTuple

from ptq_cli.base.errors import InputError

Effort = Literal["fast", "normal", "best"]

_WITH_DATA: dict[Effort, dict[str, Any]] = {
    "fast": {
        "method": "realign",
        "calibration": {"self_written": 0},
        "rounding": {"end_loss": False, "refinements": 1},
    },
    "normal": {"method": "realign"},
    "best": {"method": "distill"},
}


class Counts(NamedTuple):
    """How much data is drawn where the recipe has no `samples`."""

    tokens_per_column: int
    """Of the model's widest input. Self-written tokens count."""
    tokens: tuple[int, int]
    """The fewest and the most that are drawn."""
    other_samples: int
    """Of data that is no text."""


DEFAULT_COUNTS: dict[Effort, Counts] = {
    "fast": Counts(4, (12_288, 32_768), 32),
    "normal": Counts(7, (12_288, 131_072), 128),
    "best": Counts(28, (49_152, 262_144), 128),
}
EFFORT_KEYS = {"calibration": ("samples", "self_written"), "rounding": ("end_loss", "refinements")}
"""All that any effort decides, beside the method."""


def effort_keys(effort: Effort, has_data: bool) -> dict[str, Any]:
    """The recipe keys of an effort. Without data there is one method worth choosing, which is the default."""
    if effort == "best" and not has_data:
        raise InputError("The effort 'best' needs data. Give --calib DATA, or --calib self for a language model.")
    return _WITH_DATA[effort] if has_data else {}
