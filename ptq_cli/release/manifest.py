"""ptq_manifest.json. docs/format.md describes it, and docs/schemas/ has its JSON Schema."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from ptq_cli.formats.elements import ELEMENTS, IntFormat
from ptq_cli.formats.layout import WeightLayout
from ptq_cli.formats.schemes import Block, ScaleStorage, ZeroPoints, named_scheme

FORMAT_VERSION = 1


class Record(BaseModel):
    # Later releases may add keys within a format version.
    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False, defer_build=True)


class FileRecord(Record):
    sha256: str
    bytes: NonNegativeInt


class SourceRecord(Record):
    name: str
    files: dict[str, FileRecord]


class Summary(Record):
    bits_per_weight: float = Field(description="Over the quantized tensors, with scales and zero points.")
    bytes: NonNegativeInt = Field(description="Of the weight files.")
    source_bytes: NonNegativeInt
    quantized_tensors: NonNegativeInt
    kept_tensors: NonNegativeInt
    quantized_weights: NonNegativeInt
    kept_weights: NonNegativeInt
    sqnr_db: float | None = Field(None, description="Over all quantized weights together.")


class Storage(Record):
    """How a quantized tensor is laid out."""

    element: str = Field(pattern=f"^({'|'.join(ELEMENTS)})$")
    narrow: bool = False
    block: tuple[PositiveInt | None, PositiveInt | None] = Field(
        description="The outputs and inputs that share a scale; null is all of them."
    )
    output_axis: Literal[0, 1]
    packed: bool
    scales: ScaleStorage
    scale_dtype: Literal["F32", "F16", "BF16"]
    scale_bits: int | None = Field(None, ge=2, le=7, description="Of coded scales, without their sign.")
    signed_scales: bool
    zero_points: ZeroPoints

    @classmethod
    def of(cls, layout: WeightLayout, output_axis: int) -> Self:
        scheme = layout.scheme
        return cls.model_validate(
            {
                "element": scheme.element.name,
                "narrow": isinstance(scheme.element, IntFormat) and scheme.element.narrow,
                "block": (scheme.block.rows, scheme.block.columns),
                "output_axis": output_axis,
                "packed": layout.packed,
                "scales": scheme.scale_storage,
                "scale_dtype": layout.scale_dtype,
                "scale_bits": scheme.scale_bits if scheme.scale_storage == "coded" else None,
                "signed_scales": scheme.signed_scales,
                "zero_points": scheme.zero_points,
            }
        )

    def layout(self, scheme_name: str, shape: tuple[int, int]) -> WeightLayout:
        element = ELEMENTS[self.element]
        scheme = replace(
            named_scheme(scheme_name),
            element=IntFormat(element.bits, narrow=True) if self.narrow else element,
            block=Block(*self.block),
            scale_storage=self.scales,
            zero_points=self.zero_points,
            signed_scales=self.signed_scales,
            scale_bits=self.scale_bits or 0,
        )
        return WeightLayout(scheme, shape, self.scale_dtype, self.packed)


class TensorRecord(Record):
    shape: list[NonNegativeInt] = Field(description="In the source.")
    dtype: str = Field(description="In the source.")


class BiasGrid(Record):
    bits: int
    scale: float


class KeptRecord(TensorRecord):
    quantized: Literal[False]
    reason: str
    tied_to: str | None = Field(None, description="The tensor that holds its values; it is not stored itself.")
    grid: BiasGrid | None = Field(None, description="For a bias that was rounded, and is still stored as floats.")


class ChannelError(Record):
    channel: NonNegativeInt
    sqnr_db: float


class QuantizedRecord(TensorRecord):
    quantized: Literal[True]
    module: str = Field(description="Its module in the loaded model.")
    scheme: str
    strategy: str
    storage: Storage
    bits_per_weight: float
    scale_min: float = Field(description="Scales are summarized by magnitude.")
    scale_median: float
    scale_max: float
    scale_histogram: list[NonNegativeInt] = Field(
        description="Counts in equal steps of the logarithm, from max(scale_min, scale_median / 16) to scale_max."
    )
    sqnr_db: float = Field(description="10 log10 of weight power over error power, at most 150.")
    clipped: float = Field(description="The share of weights over half a step beyond the grid's ends.")
    worst_channels: list[ChannelError]
    fallback: str | None = None


class Manifest(Record):
    """What ptq did to a checkpoint."""

    format_version: Literal[1]
    ptq_version: str
    layout: Literal["compressed-tensors", "ptq"]
    recipe: dict[str, Any] = Field(description="The resolved recipe, valid as a recipe file.")
    source: SourceRecord
    calibration: dict[str, Any] | None
    summary: Summary
    notes: list[str]
    files: dict[str, FileRecord] = Field(description="Every other file of the folder.")
    tensors: dict[str, Annotated[QuantizedRecord | KeptRecord, Field(discriminator="quantized")]]
