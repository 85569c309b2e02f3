"""The plan as a value. The rest of the program executes it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from ptq_cli.base.dtypes import LIMITS
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import Slot, WeightLayout, weight_layout
from ptq_cli.formats.schemes import Scheme
from ptq_cli.formats.static import KV_CACHE, input_stem, static_slots
from ptq_cli.models.graph import APART, OUTPUT_AXES, TOKEN_TABLES, ModuleGraph, Role, module_of
from ptq_cli.plan.tables import equal_ties
from ptq_cli.recipe.model import Recipe, Transform
from ptq_cli.recipe.settings import LayerSettings

if TYPE_CHECKING:
    from ptq_cli.plan.rules import Rules

LayoutName = Literal["compressed-tensors", "ptq"]

# Small tensors whose last digits, or whose range, a model depends on.
_NEEDS_FLOAT32 = re.compile(r"running_|e_score_correction|dt_bias|mask|\.attn\.bias$")


class Weight:
    """A quantized weight, as it is planned or as it was found in a release."""

    name: str
    role: Role
    layout: WeightLayout

    @property
    def scheme(self) -> Scheme:
        return self.layout.scheme

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def output_axis(self) -> int:
        return OUTPUT_AXES.get(self.role.kind, 0)

    def slots(self) -> dict[str, Slot]:
        own = {self.name + suffix: slot for suffix, slot in self.layout.slots().items()}
        return own | static_slots(input_stem(self.name), self.scheme.activations, self.layout.scale_dtype)


@dataclass(frozen=True)
class Layer(Weight):
    """A weight to quantize."""

    tensor: StoredTensor
    role: Role
    settings: LayerSettings
    scale_dtype: str
    packed: bool

    @cached_property
    def name(self) -> str:  # type: ignore[override]  # frozen, so nothing assigns it
        return self.tensor.name

    @cached_property
    def layout(self) -> WeightLayout:  # type: ignore[override]
        outputs = self.tensor.shape[self.output_axis]
        shape = outputs, self.tensor.size // outputs
        return weight_layout(self.settings.scheme, shape, self.scale_dtype, self.packed)

    @property
    def largest_weight(self) -> float:
        """The magnitude past which a dequantized weight would overflow."""
        product = "F32" if self.scheme.block_type else self.scale_dtype  # llama.cpp widens its fp16 scales first
        return min(LIMITS[self.tensor.dtype].largest, LIMITS[product].largest)

    @property
    def is_static(self) -> bool:
        """Whether calibration has to find a scale for its input."""
        return self.scheme.activations is not None and self.scheme.activations.needs_calibration

    @property
    def cost_key(self) -> str:
        """What its end loss goes by: its name, or for an expert that of its layer's experts."""
        before, experts, _ = f".{self.name}".partition(".experts.")
        return (before + experts).strip(".")

    @property
    def uses_hessian(self) -> bool:
        """Whether it is rounded with error feedback."""
        return self.settings.rounding.method.solver is not None

    def with_scheme(self, **changes: Any) -> "Layer":
        return replace(self, settings=replace(self.settings, scheme=replace(self.scheme, **changes)))


# Layers that are quantized together because they share a scale; usually just one.
Unit = tuple[Layer, ...]
Place = tuple[str, int, int]
"""A tensor, an axis of it, and the first entry along that axis that is rotated."""


@dataclass(frozen=True)
class Rotation:
    space: Literal["residual", "values"]
    size: int
    places: list[Place]
    norms: dict[str, list[str]] = field(default_factory=dict)
    norm_offset: float = 0.0


@dataclass(frozen=True)
class Plan:
    """Planning is a series of steps, each from one plan to the next."""

    source: Checkpoint
    recipe: Recipe
    target: "Rules"
    graph: ModuleGraph
    layout: LayoutName = "ptq"
    units: list[Unit] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    """The reason for each tensor that stays in its dtype."""
    rounded_biases: dict[str, int] = field(default_factory=dict)
    """The bits for each kept bias that is put on a grid."""
    attentions: dict[str, str] = field(default_factory=dict)
    """The modules whose cache gets scales, from their names in the source to those in the loaded model."""
    rotations: list[Rotation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    budget: dict[str, Any] | None = None
    """What the recipe's rules were chosen for, as the manifest has it."""
    dequantizes: bool = False
    """Whether the config asks transformers to unpack the model as it loads."""

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        """The plan with these layers, each a unit of its own until planning ends."""
        return replace(self, units=[(layer,) for layer in layers])

    def keeping(self, reasons: dict[str, str]) -> Self:
        """The plan with those layers in float."""
        layers = (layer for layer in self.layers if layer.name not in reasons)
        return replace(self, kept=self.kept | reasons).with_layers(layers)

    @property
    def is_draft(self) -> bool:
        return isinstance(self, Draft)

    @property
    def layers(self) -> list[Layer]:
        return [layer for unit in self.units for layer in unit]

    @property
    def tables(self) -> list[Layer]:
        """The layers with a row for each token, which calibration solves before any block."""
        return [each for each in self.layers if each.role.kind in TOKEN_TABLES]

    @property
    def block_layers(self) -> list[Layer]:
        return [each for each in self.layers if each.role.kind not in APART]

    @property
    def calibrated_layers(self) -> list[Layer]:
        return [each for each in self.layers if each.role.kind != "uncalibrated"]

    @cached_property
    def by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @property
    def rescalings(self) -> list[Transform]:
        """The recipe's transforms that need data."""
        return [step for step in self.recipe.transforms if step.kind != "hadamard"]

    @property
    def needs_original(self) -> bool:
        """Whether calibration also runs the original model, for the quantized one to aim at."""
        return any(each.settings.rounding.method.corrects for each in self.layers)

    @property
    def end_loss_layers(self) -> list[Layer]:
        """The layers that the recipe rounds for the end loss."""
        return [each for each in self.block_layers if each.settings.rounding.uses_end_loss]

    @property
    def costed_layers(self) -> list[Layer]:
        """Those whose costs the teacher pass has to learn."""
        return [*self.end_loss_layers, *self.tables]

    @property
    def is_sequential(self) -> bool:
        """Whether layers are rounded during calibration, each on what the quantized ones before it give."""
        return any(each.uses_hessian for each in self.layers)

    @property
    def cache_dtype(self) -> str:
        return self.units[0][0].scale_dtype

    def narrowed_dtype(self, name: str) -> Literal["F16", "BF16"] | None:
        """What the recipe's `keep_dtype` makes of a kept tensor, or None if it stays as it is."""
        is_exempt = self.graph.roles[name].kind == "other" or name in self.rounded_biases or _NEEDS_FLOAT32.search(name)
        if self.recipe.keep_dtype is None or self.source.tensors[name].dtype != "F32" or is_exempt:
            return None
        return "F16" if self.recipe.keep_dtype == "fp16" else "BF16"

    def kept_slot(self, name: str) -> Slot:
        tensor = self.source.tensors[name]
        return Slot(dtype, tensor.shape) if (dtype := self.narrowed_dtype(name)) else tensor

    def equal_ties(self) -> dict[str, str]:
        """Each tied tensor that equals its original, with the original's name. It reads both."""
        return equal_ties(self.source, self.graph)

    def slots(self, dropped: dict[str, str]) -> list[dict[str, Slot]]:
        """The output's tensors, in groups that stay in one file."""
        stems = (f"{name}.{kind}" for name in self.attentions for kind in "kv")
        return [static_slots(stem, KV_CACHE, self.cache_dtype) for stem in stems] + [
            self.by_name[name].slots() if name in self.by_name else {name: self.kept_slot(name)}
            for name in self.source.tensors
            if name not in dropped
        ]


class Draft(Plan):
    """A plan whose schemes a budget has yet to choose, by their sensitivities if there is data."""


def module_names(name: str, role: Role) -> list[str]:
    """What the checkpoint and the loaded model call a tensor's module."""
    return list(dict.fromkeys((module_of(name), role.module)))
