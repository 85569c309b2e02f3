"""ptq_manifest.json. docs/format.md describes it, and docs/schemas/ has its JSON Schema."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
)

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint, Stack
from ptq_cli.formats.elements import ELEMENTS
from ptq_cli.formats.layout import Slot, WeightLayout, weight_layout
from ptq_cli.formats.scale_formats import STORED_SCALES, StoredName
from ptq_cli.formats.schemes import Block, ZeroPoints, named_scheme

FORMAT_VERSION = 1
EndLossName = Literal["kl", "outputs"]
Verdict = Literal["near lossless", "slight loss", "noticeable loss", "poor", "unusable"]
Basis = Literal["held-back samples", "given data", "calibration samples", "weights"]


class Record(BaseModel):
    # Later releases may add keys within a format version.
    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False, defer_build=True)


class GrownRecord(Record):
    """A record that has gained keys since the first release. One that was stored without them is shown without."""

    later_keys: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _as_stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        absent = set(self.later_keys) - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in absent}


class FileRecord(Record):
    sha256: str
    bytes: NonNegativeInt


class SourceRecord(Record):
    name: str
    files: dict[str, FileRecord]

    def changed_files(self, source: Checkpoint) -> list[str]:
        """The names of the weight files, and of any adapter's config, whose SHA-256 is not among those recorded."""
        known = {record.sha256 for record in self.files.values()}
        return [path.name for name, path in source.files.items() if name != CONFIG and sha256(path) not in known]


class SelfWrittenRecord(Record):
    """Samples that the model wrote, which were used beside the given ones."""

    samples: PositiveInt
    tokens: PositiveInt
    samples_sha256: str


class CalibrationRecord(GrownRecord):
    later_keys = ("self_written", "rows", "rows_skipped", "split", "pictures")

    data: str = Field(description="The name of the file, folder or dataset, or self.")
    data_sha256: str | None = Field(description="Of the file, or of a folder's file names and sizes.")
    samples_sha256: str = Field(description="Of the tensors that went into the model.")
    samples: NonNegativeInt
    seq_len: int | None
    seed: int
    tokens_used: NonNegativeInt
    tokens_dropped: NonNegativeInt
    self_written: SelfWrittenRecord | None = None
    rows: NonNegativeInt | None = Field(None, description="Of a table, those that were read.")
    rows_skipped: dict[str, int] | None = Field(None, description="How many of them were of no use, by the reason.")
    split: str | None = Field(None, description="Of a Hugging Face dataset.")
    pictures: PositiveInt | None = Field(None, description="In the samples.")


class ScoreRecord(Record):
    """A task's own measure, from 0 to 1."""

    name: str
    rows: PositiveInt
    original: float
    result: float
    interval: tuple[float, float] = Field(description="Of the result less the original, at 95%.")
    drop: float = Field(description="By how much the result is worse.")


class QualityRecord(GrownRecord):
    """How far the model moved. Without data, all but `weight_sqnr_db` are null."""

    later_keys = (
        "embedding_cosine",
        "neighbour_agreement",
        "unmeasured_layers",
        "unmeasured_sqnr_db",
        "general_kl",
        "scores",
        "runtime",
    )

    verdict: Verdict
    basis: Basis
    weight_sqnr_db: float = Field(description="From the mean of the layers' relative errors, each by its size.")
    data: str | None = None
    samples: PositiveInt | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    original_perplexity: float | None = None
    output_sqnr_db: float | None = Field(None, description="For a model that is no language model.")
    embedding_cosine: float | None = None
    neighbour_agreement: float | None = None
    unmeasured_layers: PositiveInt | None = Field(None, description="Quantized layers that the data never ran through.")
    unmeasured_sqnr_db: float | None = Field(None, description="Of their weights, by which the verdict also goes.")
    general_kl: float | None = Field(None, description="On text of many kinds, which comes with ptq.")
    scores: list[ScoreRecord] | None = None
    runtime: str | None = Field(None, description="What ran the result.")


class BudgetRecord(GrownRecord):
    later_keys = ("mix", "max_kl")

    bits_per_weight: float | None
    fit: int | None = Field(description="In bytes.")
    basis: Literal["calibration", "weights", "llama.cpp"] = Field(description="What the choice of schemes came from.")
    shares: dict[str, float] = Field(description="Of the quantized weights, by scheme.")
    mix: str | None = Field(None, description="The name of llama.cpp's mix whose size `fit` is.")
    max_kl: float | None = Field(None, description="The limit under which `bits_per_weight` was searched.")


class GgufRecord(Record):
    architecture: str
    sources: dict[str, list[str]] = Field(description="For each tensor of the file, the entries that it holds.")


class Summary(Record):
    bits_per_weight: float = Field(description="Over the quantized tensors, with scales and zero points.")
    bytes: NonNegativeInt = Field(description="Of the weight files.")
    source_bytes: NonNegativeInt
    quantized_tensors: NonNegativeInt
    kept_tensors: NonNegativeInt
    quantized_weights: NonNegativeInt
    kept_weights: NonNegativeInt
    sqnr_db: float | None = Field(None, description="Over all quantized weights together.")


class Storage(GrownRecord):
    """How a quantized tensor is laid out."""

    later_keys = ("inputs_span_batch", "column_runs")

    element: str = Field(pattern=f"^({'|'.join(ELEMENTS)})$")
    narrow: bool = False
    block: tuple[PositiveInt | None, PositiveInt | None] = Field(
        description="The outputs and inputs that share a scale; null is all of them."
    )
    output_axis: Literal[0, 1]
    packed: bool
    scales: StoredName | Literal["gguf"]
    scale_dtype: Literal["F32", "F16", "BF16"]
    scale_bits: int | None = Field(None, ge=2, le=7, description="Of coded scales, without their sign.")
    signed_scales: bool
    zero_points: ZeroPoints
    asymmetric_inputs: bool = False
    inputs_span_batch: bool = Field(False, description="Their dynamic scale is for a whole batch, not each token.")
    column_runs: tuple[NonNegativeInt, ...] | None = Field(
        None, min_length=1, description="If columns are stored in another order: that of their runs of equal length."
    )

    @classmethod
    def of(cls, layout: WeightLayout, output_axis: int, column_runs: tuple[int, ...] | None = None) -> Self:
        scheme = layout.scheme
        return cls(
            element=scheme.element.name,
            narrow=scheme.element.narrow,
            block=(scheme.block.rows, scheme.block.columns),
            output_axis=output_axis,
            packed=layout.packed,
            scales="gguf" if scheme.block_type else scheme.scale_format.name,
            scale_dtype=layout.scale_dtype,
            scale_bits=scheme.scale_format.bits or None,
            signed_scales=scheme.signed_scales,
            zero_points=scheme.zero_points,
            asymmetric_inputs=bool(scheme.activations and scheme.activations.asymmetric),
            inputs_span_batch=bool(scheme.activations and scheme.activations.spans_batch),
            column_runs=column_runs,
        )

    def layout(self, scheme_name: str, shape: tuple[int, int]) -> WeightLayout:
        element, named = ELEMENTS[self.element], named_scheme(scheme_name)
        if named.block_type:
            return weight_layout(named, shape, self.scale_dtype, self.packed)
        if self.scales == "gguf":
            raise InputError(f"The manifest is damaged: {scheme_name} is no GGUF type.")
        inputs = {"asymmetric": self.asymmetric_inputs, "spans_batch": self.inputs_span_batch}
        scheme = replace(
            named,
            activations=named.activations and replace(named.activations, **inputs),  # type: ignore[arg-type]
            element=replace(element, narrow=self.narrow),
            block=Block(*self.block),
            scale_format=STORED_SCALES[self.scales].with_bits(self.scale_bits or 0),
            zero_points=self.zero_points,
            signed_scales=self.signed_scales,
        )
        return WeightLayout(scheme, shape, self.scale_dtype, self.packed)


class TensorRecord(Record):
    shape: list[NonNegativeInt] = Field(description="In the source.")
    dtype: str = Field(description="In the source, or for an FP8 weight what it was dequantized to.")
    dequantized_from: str | None = Field(None, description="For a quantized source: an FP8 dtype, MXFP4 or INT4.")
    transformed: bool = Field(False, description="A transform changed it, and errors are against the changed tensor.")


class BiasGrid(Record):
    bits: int
    scale: float


class KeptRecord(TensorRecord):
    quantized: Literal[False]
    narrowed_to: Literal["F16", "BF16"] | None = Field(None, description="What it is stored as, if not its dtype.")
    reason: str
    tied_to: str | None = Field(None, description="The tensor that holds its values; it is not stored itself.")
    absorbed: bool = Field(False, description="It is not stored: an FP8 source's scale, or as `reason` says.")
    grid: BiasGrid | None = Field(None, description="For a bias that was rounded, and is still stored as floats.")

    @property
    def slot(self) -> Slot:
        """As it is stored."""
        return Slot(self.narrowed_to or self.dtype, tuple(self.shape))


class ChannelError(Record):
    channel: NonNegativeInt
    sqnr_db: float


class SwampedRows(Record):
    """Rows of ordinary size that are lost under a scale which they share with far larger weights."""

    count: PositiveInt
    lowest_sqnr_db: float = Field(description="With nearest rounding.")


class InputRecord(GrownRecord):
    """What calibration saw at a layer's input."""

    later_keys = ("borrowed",)

    minimum: float
    maximum: float
    median_peak: float = Field(description="The median of the channels' largest magnitudes.")
    positions: NonNegativeInt = Field(description="Tokens, or pixels, seen.")
    borrowed: PositiveInt | None = Field(None, description="For an expert, further tokens that were routed to others.")
    outlier_count: NonNegativeInt = Field(description="Channels whose peak is 4 times the median or more.")
    outlier_channels: list[NonNegativeInt] = Field(description="The largest few, largest first.")
    strategy: str | None = None
    scale: float | None = Field(None, description="The static scale, or NVFP4's outer divisor.")


class CacheRecord(Record):
    module: str
    scale_dtype: Literal["F32", "F16", "BF16"]
    k_scale: float
    v_scale: float


class TransformRecord(Record):
    kind: str
    strength: float | None = None
    producer: str | None = Field(None, description="The weight that divides the layers' input by per-channel factors.")
    space: Literal["residual", "values"] | None = Field(None, description="What a rotation acts on.")
    layers: list[str] = Field(description="The weights whose columns are multiplied by the factors, or those rotated.")


class RoundingRecord(GrownRecord):
    later_keys = ("shrunk_rows", "end_loss", "correction_step", "loss")

    kind: str = Field("nearest", description="As it was done, after any fallback.")
    damping: float | None = None
    correction_damping: float | None = Field(None, description="Null where the weights were not corrected.")
    residual: bool = Field(False, description="The correction aimed at the residual stream.")
    shrunk_rows: NonNegativeInt = Field(0, description="Rows whose correction was too large for them, and was shrunk.")
    end_loss: EndLossName | None = Field(None, description="What weighed its tokens and outputs; null if none did.")
    correction_step: float | None = Field(None, description="The factor that held-back samples gave the correction.")
    loss: float | None = Field(None, description="What its rounding adds to the end loss, as its Hessians predict.")


class TuningRecord(Record):
    """A block's relative squared error on held-back samples. Its best state was kept."""

    before: float
    after: float
    best_step: NonNegativeInt = Field(description="0 if no step improved on the start.")
    diverged: bool


class DistillationRecord(Record):
    """The whole model's loss on held-back samples. Its best state was kept."""

    loss: EndLossName
    before: float | None = Field(description="Null if it is not finite.")
    after: float | None
    steps: NonNegativeInt
    best_step: NonNegativeInt = Field(description="0 if no step improved on the start.")
    stopped: str | None = Field(description="Why it ended early.")
    norms: dict[str, float] = Field(description="The norms that were tuned, with the largest relative change in each.")


class QuantizedRecord(TensorRecord):
    quantized: Literal[True]
    module: str = Field(description="Its module in the loaded model.")
    scheme: str = Field(pattern=r"^[a-z0-9-]{1,32}$")
    strategy: str
    rounding: RoundingRecord | None = Field(
        None, description="Null for nearest rounding after calibration, or without it."
    )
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
    swamped_rows: SwampedRows | None = None
    inputs: InputRecord | None = None
    fallback: str | None = None


Entry = Annotated[QuantizedRecord | KeptRecord, Field(discriminator="quantized")]


class StackRecord(TensorRecord):
    """A tensor of experts. It has the keys of a quantized tensor too, with the SQNR of its worst part."""

    quantized: Literal[True]
    transposed: bool = Field(description="The source has it as [experts, inputs, outputs].")
    parts: dict[str, Entry] = Field(min_length=1, description="The matrices that are stored in its place, in order.")


def _kind_of(record: object) -> str:
    keys = record if isinstance(record, dict) else getattr(record, "__dict__", {})
    return "stack" if "parts" in keys else "quantized" if keys.get("quantized") else "kept"


SourceEntry = Annotated[
    Annotated[QuantizedRecord, Tag("quantized")]
    | Annotated[KeptRecord, Tag("kept")]
    | Annotated[StackRecord, Tag("stack")],
    Discriminator(_kind_of),
]


class Manifest(GrownRecord):
    """What ptq did to a checkpoint."""

    later_keys = ("distillation", "gguf", "quality", "output_ranges", "importance_matrix")

    format_version: Literal[1]
    ptq_version: str
    layout: Literal["compressed-tensors", "ptq", "gguf"]
    gguf: GgufRecord | None = None
    recipe: dict[str, Any] = Field(description="The resolved recipe, valid as a recipe file.")
    budget: BudgetRecord | None = Field(None, description="What the recipe's rules were chosen for.")
    source: SourceRecord
    calibration: CalibrationRecord | None
    importance_matrix: FileRecord | None = Field(None, description="llama.cpp's, if it took the place of data.")
    transforms: list[TransformRecord] = []
    tuning: dict[str, TuningRecord] = Field(
        {}, description="By the block's module, in releases of ptq 0.1.0's method tune."
    )
    distillation: DistillationRecord | None = None
    kv_cache: dict[str, CacheRecord] = Field({}, description="By the attention module's name in the source.")
    output_ranges: dict[str, tuple[float, float]] = Field(
        {}, description="By module, of the convolutions that have static inputs, and of batch norms beside them."
    )
    expert_tokens: dict[str, list[NonNegativeInt]] = Field(
        {}, description="By each layer's experts in the source, the calibration tokens that each of them saw."
    )
    summary: Summary
    quality: QualityRecord | None = None
    notes: list[str]
    files: dict[str, FileRecord] = Field(description="Every other file of the folder, or the one GGUF file.")
    tensors: dict[str, SourceEntry]

    @cached_property
    def stored(self) -> dict[str, QuantizedRecord | KeptRecord]:
        """`tensors` as the release has them: with each stack as its parts, and without absorbed scales."""
        records: dict[str, QuantizedRecord | KeptRecord] = {}
        for name, record in self.tensors.items():
            if isinstance(record, StackRecord):
                records |= record.parts
            elif record.quantized or not record.absorbed:
                records[name] = record
        return records

    @property
    def stacks(self) -> dict[str, Stack]:
        return {
            name: Stack(tuple(record.shape), tuple(record.parts), record.transposed)
            for name, record in self.tensors.items()
            if isinstance(record, StackRecord)
        }
