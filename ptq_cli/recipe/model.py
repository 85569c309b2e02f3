"""The keys of a recipe. Every one is optional."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, PositiveInt, ValidationError

from ptq_cli.formats.schemes import Granularity, named_scheme
from ptq_cli.formats.storable import Direction, ScaleFormat
from ptq_cli.recipe.files import read_recipe
from ptq_cli.recipe.patterns import checked_pattern
from ptq_cli.validation import Section, explain

Target = Literal["auto", "transformers", "vllm", "sglang", "ptq"]
Pattern = Annotated[
    str,
    AfterValidator(checked_pattern),
    Field(description="A glob, or `re:` and a regex, for the whole name of a module or of its weight."),
]


class ScaleKeys(Section):
    """How scales are chosen and stored. Any other key is an option of the strategy."""

    model_config = ConfigDict(extra="allow")

    strategy: str | None = Field(None, description="The name of a scale strategy.")
    signed: bool | None = Field(None, description="False keeps every scale positive.")
    narrow: bool | None = Field(None, description="Leave out the lowest integer code, so that the grid is symmetric.")
    format: ScaleFormat | None = Field(None, description="The values that a scale can take.")
    scale_bits: int | None = Field(None, ge=2, le=7, description="The width of a coded scale, without its sign.")
    round: Direction | None = Field(None, description="How a range's scale becomes one of those values.")
    minimum: float | None = Field(None, ge=0, le=6e4, description="No scale's magnitude is below this.")
    rescale: float | None = Field(None, gt=0, description="Multiplies each scale's magnitude.")
    shift: float | None = Field(None, description="Is then added to it.")
    domain: Literal["linear", "log"] | None = Field(None, description="With log, both act on its base-2 logarithm.")
    zero_point: Literal["integer", "real"] | None = Field(None, description="For asymmetric schemes.")
    share: str | None = Field(None, description="Layers with the same label share one per-tensor scale.")


class RoundingKeys(Section):
    """How codes are chosen once there is a scale."""

    kind: Literal["nearest"] = "nearest"


class LayerKeys(Section):
    method: str | None = Field(None, description="A method from `ptq methods`; other keys override it.")
    scheme: Annotated[str, AfterValidator(lambda name: named_scheme(name).name)] | None = Field(
        None, description="A scheme from `ptq methods`."
    )
    granularity: Granularity | None = Field(None, description="Which weights share a scale.")
    group_size: PositiveInt | None = Field(None, description="Adjacent inputs that share a scale.")
    tile_size: tuple[PositiveInt, PositiveInt] | None = Field(None, description="Outputs and inputs of a tile.")
    asymmetric: bool | None = Field(None, description="Store a zero point beside each scale.")
    bias_bits: int | None = Field(None, ge=2, le=32, description="Round each layer's bias to this many bits.")
    scales: ScaleKeys | None = None
    rounding: RoundingKeys | None = None


class Rule(LayerKeys):
    """Other settings for the layers that match. The last matching rule wins."""

    match: Pattern


class RecipeKeys(LayerKeys):
    """What ptq quantizes, and how."""

    model_config = ConfigDict(title="Recipe")

    target: Target | None = Field(None, description="The runtime that has to load the result.")
    ignore: list[Pattern] = Field([], description="Layers to keep in float.")
    rules: list[Rule] = Field([], description="Other settings for some layers.")


class Recipe(RecipeKeys):
    """What ptq quantizes, and how. It takes the keys of a YAML recipe as keyword arguments."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(error, RecipeKeys) from None

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Self:
        """Read a YAML file, or the preset or method of that name."""
        return read_recipe(source, cls)
