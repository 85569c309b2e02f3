"""What an ONNX or MLX model can hold. A release for one is in ptq's layout, until `ptq export` writes it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Layer, Weight
from ptq_cli.targets.mlx.config import model_objections

EXPORT_TARGETS = ("onnx", "mlx")
GROUP_SIZES = {"onnx": (128, 64, 32, 16), "mlx": (128, 64, 32)}
"""Largest first. A multiple of one is stored with its scales repeated."""
WIDTHS = {"onnx": (2, 4, 8), "mlx": (2, 3, 4, 5, 6, 8)}
"""The bits of a code. A narrower one is stored in the next."""


def stored_group(target: str, layer: Weight) -> int | None:
    """The group size in which `target` holds a layer's scales, or None if it has none that does."""
    own, width = layer.scheme.block.columns, layer.shape[1]
    sizes = (256, *GROUP_SIZES[target]) if target == "onnx" and own == 256 else GROUP_SIZES[target]
    fitting = [size for size in sizes if own is None or own >= width or own % size == 0]
    # ONNX Runtime pads a row's last group.
    return next((size for size in fitting if width % size == 0), fitting[-1] if fitting and target == "onnx" else None)


def for_export(target: str, layers: list[Layer], notes: list[str]) -> list[Layer]:
    """The layers with the scales, the zero points and the rounding of their inputs, that the target computes with."""
    if target != "onnx":
        return layers
    if any(each.scheme.zero_points == "real" for each in layers):
        notes.append("Zero points are whole numbers, for onnx.")

    def suited(layer: Layer) -> Layer:
        if (inputs := layer.scheme.activations) and inputs.element.evenly_spaced:
            is_asymmetric = layer.settings.activations.given().get("asymmetric", True) or not layer.is_static
            inputs = replace(inputs, asymmetric=is_asymmetric, spans_batch=not layer.is_static)
        zero_points = "integer" if layer.scheme.zero_points == "real" else layer.scheme.zero_points
        # Codes are chosen after the scales are rounded, so half of their bits can go.
        layer = replace(layer, scale_dtype="BF16") if layer.scale_dtype == "F32" else layer
        return layer.with_scheme(activations=inputs, zero_points=zero_points)

    return list(map(suited, layers))


def require_exportable(target: str, checkpoint: Checkpoint, layers: Sequence[Weight], has_cache: bool) -> None:
    """Raises InputError with the first thing that `target` cannot hold."""
    if target == "mlx" and (problem := next(model_objections(checkpoint, layers), None)):
        raise InputError(f"MLX cannot hold {checkpoint.name}: {problem}. Choose another runtime, such as llama.cpp.")
    if problem := next(_objections(target, checkpoint, layers, has_cache), None):
        advice = "weight-only integers, such as w4a16" + ", or w8a8 or w8a8-static" * (target == "onnx")
        raise InputError(f"{target.upper()} cannot hold this: {problem}. With --target {target} it takes {advice}.")


def _objections(target: str, checkpoint: Checkpoint, layers: Sequence[Weight], has_cache: bool) -> Iterator[str]:
    if has_cache:
        yield "it has no scales for a cache"
    stacks: dict[object, list[Scheme]] = {}
    for place, layer in ((place, each) for each in layers if (place := expert_place(each.name))):
        stacks.setdefault((place.layer, place.leaf), []).append(layer.scheme)
    if target == "mlx" and (
        any(len(set(each)) > 1 for each in stacks.values()) or len(set(map(len, stacks.values()))) > 1
    ):
        yield "the experts of a layer share one scheme, so none can be ignored or differ"
    yield from (f"{problem} ({layer.name})" for layer in layers if (problem := layer_objection(target, layer)))


def layer_objection(target: str, layer: Weight) -> str | None:
    """Half a sentence on why `target` cannot hold a layer, or None."""
    if not layer.scheme.element.evenly_spaced or layer.scheme.block_type:
        return f"it has no {layer.scheme.label}"
    problem = (_not_in_onnx if target == "onnx" else _not_in_mlx)(layer)
    if not problem and not stored_group(target, layer):
        return f"its groups have {GROUP_SIZES[target][-1]} weights, or a multiple that divides a row"
    return problem


def _not_in_onnx(layer: Weight) -> str | None:
    scheme, inputs = layer.scheme, layer.scheme.activations
    if ".experts." in layer.name:
        return "ptq does not trace mixtures of experts"
    if scheme.zero_points == "real":
        return "its zero points are whole numbers"
    if inputs and (scheme.zero_points != "none" or scheme.block.columns):
        return "8-bit activations need symmetric weights with a scale per tensor or channel"
    if inputs and layer.role.kind == "transposed convolution":
        return "it has no transposed convolution of integers"
    is_per_token = inputs and not (inputs.needs_calibration or inputs.spans_batch)
    if inputs and is_per_token and (inputs.asymmetric or "linear" not in layer.role.kind):
        return "only a linear layer's input can have a scale for each position, and no zero point beside it"
    return None


def _not_in_mlx(layer: Weight) -> str | None:
    if layer.scheme.activations:
        return "it does not quantize activations"
    if layer.role.kind not in ("linear", "token head") or not layer.name.endswith(".weight"):
        return "mlx-lm loads only plain linear layers quantized"
    return None
