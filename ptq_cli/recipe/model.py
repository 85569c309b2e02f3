"""The keys of a recipe. Every one is optional."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import parse_size
from ptq_cli.base.text import folded
from ptq_cli.base.validation import Section, explain
from ptq_cli.checkpoint.hub import is_dataset_id
from ptq_cli.formats.mixes import FLOATS, LADDER, MIXES
from ptq_cli.formats.scale_formats import Direction, RecipeName
from ptq_cli.formats.schemes import Granularity, named_scheme, scheme_key
from ptq_cli.recipe.efforts import Effort
from ptq_cli.recipe.files import read_recipe
from ptq_cli.recipe.patterns import checked_pattern
from ptq_cli.rounding.methods import RoundingKeys

Target = Literal["auto", "transformers", "vllm", "sglang", "gguf", "onnx", "mlx", "ptq"]
OUTPUT_GATES = ("max_kl", "max_perplexity_increase", "min_cosine", "min_neighbour_agreement", "max_score_drop")
Pattern = Annotated[
    str,
    AfterValidator(checked_pattern),
    Field(description="A glob, or `re:` and a regex, for the whole name of a module or of its weight."),
]


class ScaleKeys(Section):
    """How scales are chosen and stored. Any other key is an option of the strategy."""

    model_config = ConfigDict(extra="allow")

    strategy: Annotated[str, AfterValidator(folded)] | None = Field(None, description="The name of a scale strategy.")
    signed: bool | None = Field(None, description="False keeps every scale positive.")
    narrow: bool | None = Field(None, description="Leave out the lowest integer code, so that the grid is symmetric.")
    format: RecipeName | None = Field(None, description="The values that a scale can take.")
    scale_bits: int | None = Field(None, ge=2, le=7, description="The width of a coded scale, without its sign.")
    round: Direction | None = Field(None, description="How a range's scale becomes one of those values.")
    minimum: float | None = Field(None, ge=0, le=6e4, description="No scale's magnitude is below this.")
    rescale: float | None = Field(None, gt=0, description="Multiplies each scale's magnitude.")
    shift: float | None = Field(None, description="Is then added to it.")
    domain: Literal["linear", "log"] | None = Field(None, description="With log, both act on its base-2 logarithm.")
    zero_point: Literal["integer", "real"] | None = Field(None, description="For asymmetric schemes.")
    share: str | None = Field(None, description="Layers with the same label share one per-tensor scale.")


class DistillationKeys(Section):
    """Gradient descent on the scales and norms of the whole model, after all layers are rounded."""

    epochs: int = Field(1, ge=1, le=10_000, description="Passes over its samples.")
    learning_rate: float = Field(1.0, gt=0, description="A multiple of the built-in rates.")
    fresh: int = Field(2, ge=1, le=1000, description="Further samples to draw for each one that rounding gets.")


class ActivationKeys(Section):
    """How a scheme that quantizes activations does so. The strategy chooses static scales."""

    strategy: Literal["minmax", "moving_average", "percentile", "mse", "kl"] | None = Field(
        None, description="The default is mse for integers, and minmax for floats."
    )
    asymmetric: bool = Field(False, description="Give integer activations a zero point.")
    percentile: float = Field(99.99, gt=0, le=100)
    momentum: Annotated[float, Field(gt=0, le=1)] | Literal["mean"] = 0.1
    norm: float = Field(2.0, gt=0, le=16)


class CalibrationKeys(Section):
    data: Annotated[str, AfterValidator(lambda data: "self" if folded(data) == "self" else data)] | None = Field(
        None, description="A path, relative to the recipe; a Hugging Face dataset id; or self."
    )
    column: str | None = Field(None, description="The column of a table that holds the text or the messages.")
    samples: PositiveInt | None = Field(None, description="The default follows the model's widest input.")
    seq_len: int | None = Field(
        None, ge=2, description="The default is 1024 or the model's limit, and 512 where few tokens are the default."
    )
    batch_size: PositiveInt | None = None
    seed: int = Field(0, ge=0, lt=1 << 63)
    self_written: float = Field(
        0.5,
        ge=0,
        le=100,
        description="Tokens that a language model writes for each token of your text; 0 is none, "
        "and the default for a model of over 2 B weights.",
    )


class Transform(Section):
    """A change to the weights before rounding, which leaves the model's outputs as they were."""

    kind: Literal["smooth", "equalize", "hadamard"]
    strength: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = Field("auto", description="Not for hadamard.")
    residual: bool | Literal["auto"] = Field("auto", description="Whether hadamard rotates the residual stream.")


def _bytes(size: object) -> object:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except InputError:
        raise ValueError("it should be a size, such as 500MB or 2GiB") from None


def _percent(number: object) -> object:
    return number.strip().removesuffix("%") if isinstance(number, str) else number


def _share(number: object) -> object:
    return float(number.strip()[:-1]) / 100 if isinstance(number, str) and number.strip().endswith("%") else number


def _scheme_name(name: str) -> str:
    if scheme_key(name) in MIXES:
        raise ValueError(
            f"{name} mixes types over a whole model. Name one type, such as {MIXES[scheme_key(name)].name}"
        )
    return _scheme_or_mix_name(name)


def _scheme_or_mix_name(name: str, others: Sequence[str] = ()) -> str:
    try:
        key, known = scheme_key(name), [*MIXES, *others]
        return key if key in known else named_scheme(name, known).name
    except InputError as error:
        raise ValueError(error) from None


def _joined(names: object) -> object:
    return ",".join(names) if isinstance(names, list) and all(isinstance(each, str) for each in names) else names


def _scheme_names(names: str) -> str:
    return ",".join(dict.fromkeys(_scheme_or_mix_name(name, (*FLOATS, LADDER)) for name in names.split(",")))


class GateKeys(Section):
    """Limits that a release has to keep. They are named as the flags of `ptq verify` are."""

    min_sqnr: float | None = Field(None, description="In dB, for every quantized tensor.")
    max_kl: float | None = Field(None, ge=0)
    max_perplexity_increase: Annotated[float, BeforeValidator(_percent, float | str)] | None = Field(
        None, description="In percent."
    )
    min_cosine: float | None = Field(None, ge=-1, le=1, description="The mean, between the two models' embeddings.")
    min_neighbour_agreement: Annotated[float, Field(ge=0, le=1), BeforeValidator(_share, float | str)] | None = Field(
        None, description="The share of each embedding's nearest neighbours that stay so, such as 0.9 or 90%."
    )
    max_score_drop: Annotated[float, Field(ge=0, le=1), BeforeValidator(_share, float | str)] | None = Field(
        None, description="Of the task's main measure, such as accuracy: 0.01 or 1% is one point."
    )
    max_size: Annotated[PositiveInt, BeforeValidator(_bytes, int | str)] | None = Field(
        None, description="Of the weight files."
    )
    min_coverage: Annotated[float, Field(ge=0, le=1), BeforeValidator(_share, float | str)] | None = Field(
        None, description="The share of all weights that are quantized, such as 0.9 or 90%."
    )
    no_fallbacks: bool = False
    data: str | None = Field(
        None, description="To measure on, in place of held-back samples; a path is relative to the recipe."
    )
    column: str | None = None
    samples: PositiveInt | None = Field(None, description="By default all labelled rows, or 128 of other data.")
    seq_len: int | None = Field(None, ge=2)

    @field_validator("min_sqnr", "max_size", "min_coverage", *OUTPUT_GATES)
    @classmethod
    def _refuse_no_limit(cls, limit: float | None) -> float:
        """An unset variable in a template leaves one, and would turn the gate off in silence."""
        if limit is None:
            raise ValueError("a gate needs a limit")
        return limit

    @property
    def needs_data(self) -> bool:
        return any(getattr(self, name) is not None for name in OUTPUT_GATES)


class BudgetKeys(Section):
    """A size to stay within. ptq then chooses each layer's scheme."""

    bits_per_weight: float | None = Field(
        None, gt=0, le=64, description="Over the quantized tensors, with their scales."
    )
    fit: Annotated[PositiveInt, BeforeValidator(_bytes, int | str)] | None = Field(
        None, description="Of the weight files."
    )
    max_kl: float | None = Field(
        None, gt=0, description="In place of a size: the smallest model with at most this KL on held-back samples."
    )
    schemes: list[Annotated[str, AfterValidator(_scheme_name)]] = Field(
        [f"w{bits}a16" for bits in range(2, 9)],
        min_length=1,
        description="The weight-only schemes to choose from. For GGUF the default is all of its types.",
    )
    sensitivity: str | None = Field(None, description="The file of measurements; a path is relative to the recipe.")

    @field_validator("schemes")
    @classmethod
    def _refuse_activations(cls, names: list[str]) -> list[str]:
        if any(named_scheme(name).activations for name in names):
            raise ValueError("a budget weighs only schemes that leave activations in float")
        return names


class LayerKeys(Section):
    method: str | None = Field(None, description="A method from `ptq methods`; other keys override it.")
    scheme: Annotated[str, AfterValidator(_scheme_name)] | None = Field(
        None, description="A scheme from `ptq methods`."
    )
    granularity: Granularity | None = Field(None, description="Which weights share a scale.")
    group_size: PositiveInt | None = Field(None, description="Adjacent inputs that share a scale.")
    tile_size: tuple[PositiveInt, PositiveInt] | None = Field(None, description="Outputs and inputs of a tile.")
    asymmetric: bool | None = Field(None, description="Store a zero point beside each scale.")
    bias_bits: int | None = Field(None, ge=2, le=32, description="Round each layer's bias to this many bits.")
    scales: ScaleKeys | None = None
    activations: ActivationKeys | None = None
    rounding: RoundingKeys | None = None


class Rule(LayerKeys):
    """Other settings for the layers that match. The last matching rule wins."""

    match: Pattern


class RecipeKeys(LayerKeys):
    """What ptq quantizes, and how."""

    model_config = ConfigDict(title="Recipe")

    scheme: Annotated[str, BeforeValidator(_joined, str | list[str]), AfterValidator(_scheme_names)] | None = Field(
        None, description="A scheme or a GGUF mix from `ptq methods`, a list of them, or ladder."
    )
    effort: Effort | None = Field(None, description="Picks a method and sample counts; other keys override it.")
    target: Target | None = Field(None, description="The runtime that has to load the result.")
    tensor_parallel: PositiveInt | None = Field(None, description="The GPUs that a serving runtime will split it over.")
    budget: BudgetKeys | None = None
    calibration: CalibrationKeys | None = None
    transforms: list[Transform] = Field([], description="Steps before rounding, in order.")
    distillation: DistillationKeys | None = None
    kv_cache: Literal["fp8"] | None = Field(None, description="Store scales for a quantized attention cache.")
    quantize_vision: bool = Field(False, description="Take a language model's vision and audio towers too.")
    quantize_head: bool = Field(False, description="Take a language model's untied head too. GGUF always does.")
    keep_dtype: Literal["bf16", "fp16"] | None = Field(None, description="For float32 tensors that stay in float.")
    gguf_template: str | None = Field(
        None, description="llama.cpp's float GGUF of the same model; a path is relative to the recipe."
    )
    importance_matrix: str | None = Field(
        None, description="llama.cpp's, in place of calibration data; a path is relative to the recipe."
    )
    ignore: list[Pattern] = Field([], description="Layers to keep in float.")
    rules: list[Rule] = Field([], description="Other settings for some layers.")
    gates: GateKeys | None = None


def _migrated(keys: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe in today's keys. Those of ptq 0.1.0 may ask for tuning, whose place realign has taken."""
    if keys.pop("tuning", None) is not None and isinstance(rounding := keys.get("rounding") or {}, dict):
        keys["rounding"] = rounding | {"kind": "realign"}
    return keys | {"method": "realign"} if folded(str(keys.get("method"))) == "tune" else keys


class Recipe(RecipeKeys):
    """What ptq quantizes, and how. It takes the keys of a YAML recipe as keyword arguments."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**_migrated(keys))
        except ValidationError as error:
            raise explain(error, RecipeKeys) from None

    @property
    def has_data(self) -> bool:
        return self.calibration is not None and self.calibration.data is not None

    @property
    def has_importance(self) -> bool:
        return self.has_data or self.importance_matrix is not None

    @property
    def lists_schemes(self) -> bool:
        return self.scheme is not None and ("," in self.scheme or self.scheme == LADDER)

    @property
    def searches_size(self) -> bool:
        return bool(self.budget and self.budget.max_kl and not (self.budget.bits_per_weight or self.budget.fit))

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Self:
        """Read a YAML file, or the preset or method of that name."""
        keys = read_recipe(source, cls).given()
        for section in (keys.get("calibration", {}), keys.get("gates", {})):
            if (data := section.get("data")) and data != "self":
                path = Path(source).parent / os.path.expanduser(data)  # noqa: PTH111 - Path's raises on an unknown user
                if os.path.exists(path) or not is_dataset_id(data):  # noqa: PTH110 - Path.exists raises on a long name
                    section["data"] = str(path)
        if file := keys.get("budget", {}).get("sensitivity"):
            keys["budget"]["sensitivity"] = str(Path(source).parent / os.path.expanduser(file))  # noqa: PTH111
        for key in ("gguf_template", "importance_matrix"):
            if file := keys.get(key):
                keys[key] = str(Path(source).parent / os.path.expanduser(file))  # noqa: PTH111
        return cls(**keys)
