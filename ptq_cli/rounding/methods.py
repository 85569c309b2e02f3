"""The rounding methods, and the recipe's keys for them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ptq_cli.base.validation import Section
from ptq_cli.scales.choose import ScaleSettings

Damping = Annotated[float, Field(ge=0, le=1e6)] | Literal["auto"]


class RoundingKeys(Section):
    """How codes are chosen once there is a scale."""

    kind: Literal["nearest", "gptq", "realign"] = "nearest"
    damping: Damping = Field("auto", description="Added to the Hessian's diagonal, in units of that diagonal's mean.")
    correction_damping: Damping = Field("auto", description="The same, for realign's fit to the original's output.")
    refinements: int | None = Field(
        None, ge=0, le=100, description="Rounds of descent on codes and scales. The default is 3 for realign, else 0."
    )


@dataclass(frozen=True)
class WeightSettings(ScaleSettings):
    """All that the solver needs to know of a matrix's recipe."""

    rounding: RoundingKeys
