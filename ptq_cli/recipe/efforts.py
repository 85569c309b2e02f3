"""What `effort` stands for."""

from typing import Any, Literal

from ptq_cli.base.errors import InputError

Effort = Literal["fast", "normal", "best"]

_WITH_DATA: dict[Effort, dict[str, Any]] = {
    "fast": {
        "method": "realign",
        "calibration": {"samples": 32, "self_written": 0},
        "rounding": {"end_loss": False, "refinements": 1},
    },
    "normal": {"method": "realign"},
    "best": {"method": "distill"},
}
EFFORT_KEYS = {"calibration": ("samples", "self_written"), "rounding": ("end_loss", "refinements")}
"""All that any effort sets, beside the method."""


def effort_keys(effort: Effort, has_data: bool) -> dict[str, Any]:
    """The recipe keys of an effort. Without data there is one method worth choosing, which is the default."""
    if effort == "best" and not has_data:
        raise InputError("The effort 'best' needs data. Give --calib DATA, or --calib self for a language model.")
    return _WITH_DATA[effort] if has_data else {}
