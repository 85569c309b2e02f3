"""The rounding methods, and the recipe's keys for them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from ptq_cli.base.validation import Section
from ptq_cli.scales.choose import ScaleSettings

MOST_COUPLED_ROWS = 2048
"""A whole output Hessian would outgrow its layer, so only diagonal tiles of at most this size are kept."""


@dataclass(frozen=True)
class RoundingMethod:
    solver: str | None = None
    """A function like `solve.solve`, by name, since importing it imports torch. None rounds to nearest."""
    corrects: bool = False
    """The weights are first refitted to give the original model's output on the quantized model's input."""
    refinements: int = 0


METHODS = {
    "nearest": RoundingMethod(),
    "gptq": RoundingMethod("ptq_cli.rounding.solve:solve"),
    "realign": RoundingMethod("ptq_cli.rounding.solve:solve", corrects=True, refinements=3),
}
if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]
Damping = Annotated[float, Field(ge=0, le=1e6)] | Literal["auto"]


class RoundingKeys(Section):
    """How codes are chosen once there is a scale."""

    kind: MethodName = "nearest"
    damping: Damping = Field("auto", description="Added to the Hessian's diagonal, in units of that diagonal's mean.")
    correction_damping: Damping = Field("auto", description="The same, for realign's fit to the original's output.")
    refinements: int | None = Field(
        None, ge=0, le=100, description="Rounds of descent on codes and scales. The default depends on the method."
    )

    end_loss: bool | None = Field(
        None, description="Weigh tokens and outputs by a backward pass. The default is true for realign, else false."
    )
    row_blocks: int = Field(8, ge=1, le=256, description="Blocks of rows that make up for each other's end loss.")

    @property
    def uses_end_loss(self) -> bool:
        return self.method.solver is not None and (self.method.corrects if self.end_loss is None else self.end_loss)

    @property
    def default_refinements(self) -> int:
        """Solving rows in turn costs more, and leaves less to refine."""
        return min(self.method.refinements, 2) if self.uses_end_loss else self.method.refinements

    @property
    def method(self) -> RoundingMethod:
        return METHODS[self.kind]


@dataclass(frozen=True)
class WeightSettings(ScaleSettings):
    """All that the solver needs to know of a matrix's recipe."""

    rounding: RoundingKeys
