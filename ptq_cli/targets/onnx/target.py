"""What ONNX Runtime can compute with, and how users load a folder of graphs."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError, listing
from ptq_cli.models.code import ModelCode
from ptq_cli.models.usage import encoder_class
from ptq_cli.plan.plan import Layer, Plan, Weight
from ptq_cli.report.card import HubFormat, Use
from ptq_cli.report.formats import Document
from ptq_cli.targets.integers.target import GroupedIntegers
from ptq_cli.targets.steps import with_whole_zero_points

if TYPE_CHECKING:
    from ptq_cli.data.samples import Sample
    from ptq_cli.evaluation.runtime import Runtime

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class Onnx(GroupedIntegers):
    name, title = "onnx", "ONNX"
    hub_format = HubFormat("onnx", loaders=("sentence-transformers",))
    group_sizes, widths = (128, 64, 32, 16), (2, 4, 8)
    what_works = f"{GroupedIntegers.what_works}, or w8a8 or w8a8-static"

    def fitting_groups(self, layer: Weight) -> list[int]:
        return [256] * (layer.scheme.block.columns == 256) + super().fitting_groups(layer)

    def stored_group(self, layer: Weight) -> int | None:
        # ONNX Runtime pads a row's last group.
        return super().stored_group(layer) or min(self.fitting_groups(layer), default=None)

    def objection_to(self, layer: Weight) -> str | None:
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

    def suit(self, plan: Plan) -> Plan:
        return with_whole_zero_points(plan.with_layers(map(_suited, plan.layers)))

    def try_out(self, plan: Plan, code: ModelCode, samples: "list[Sample]") -> None:
        _require_packages()
        from ptq_cli.targets.onnx.export import require_traceable

        require_traceable(plan.source, code, samples)

    def exporter(self) -> Callable[..., Document]:
        _require_packages()
        return super().exporter()

    def weight_files(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("onnx/*.onnx*"))

    def runtime(self, path: Path, threads: int) -> "Runtime":
        _require_packages()
        from ptq_cli.targets.onnx.runtime import OnnxRuntime

        return OnnxRuntime(path, threads)

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        if encoder := encoder_class(place):
            call = f'model = sentence_transformers.{encoder}({name!r}, backend="onnx")'
            yield Use("sentence-transformers", "python", ["import sentence_transformers", call])
        graphs = sorted(place.glob("onnx/*.onnx"))
        lines = [f"{each.stem} = onnxruntime.InferenceSession({f'{name}/onnx/{each.name}'!r})" for each in graphs]
        yield Use("ONNX Runtime", "python", ["import onnxruntime", *lines])


def _require_packages() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f'ONNX needs {listing(missing)}. In ptq\'s folder, run: pip install ".[onnx]"')


def _suited(layer: Layer) -> Layer:
    if (inputs := layer.scheme.activations) and inputs.element.evenly_spaced:
        is_asymmetric = layer.settings.activations.given().get("asymmetric", True) or not layer.is_static
        layer = layer.with_scheme(
            activations=replace(inputs, asymmetric=is_asymmetric, spans_batch=not layer.is_static)
        )
    # Codes are chosen after the scales are rounded, so half of their bits can go.
    return replace(layer, scale_dtype="BF16") if layer.scale_dtype == "F32" else layer


TARGET = Onnx()
