"""The formats that scales can take. A new kind is a file here, with its name in the tables below."""

from typing import Literal

from ptq_cli.formats.scale_formats.base import Direction, ScaleFormat
from ptq_cli.formats.scale_formats.coded import CodedScales
from ptq_cli.formats.scale_formats.e8m0 import E8m0Scales
from ptq_cli.formats.scale_formats.floats import FloatScales, IntegerScales, PowerOfTwoScales
from ptq_cli.formats.scale_formats.fp8 import Fp8Scales

__all__ = ["CodedScales", "Direction", "E8m0Scales", "FloatScales", "Fp8Scales", "ScaleFormat"]

# By the manifest's `scales`.
StoredName = Literal["float", "e8m0", "fp8", "coded"]
STORED_SCALES = {each.name: each for each in (FloatScales(), E8m0Scales(), Fp8Scales(), CodedScales())}

# By a recipe's `scales.format`.
RecipeName = Literal["float", "power_of_two", "integer", "coded"]
RECIPE_SCALES = {each.recipe_name: each for each in (FloatScales(), PowerOfTwoScales(), IntegerScales(), CodedScales())}
