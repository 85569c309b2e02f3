"""What mlx-lm loads quantized."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint, read_json_object
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Plan, Weight
from ptq_cli.report.card import HubFormat, Use
from ptq_cli.targets.integers.target import GroupedIntegers
from ptq_cli.targets.mlx.config import SPLIT_BY_MLX, model_objections
from ptq_cli.targets.steps import kept_if_minor

if TYPE_CHECKING:
    from ptq_cli.evaluation.runtime import Runtime


class Mlx(GroupedIntegers):
    name, title = "mlx", "MLX"
    hub_format = HubFormat("mlx", library="mlx")
    group_sizes, widths = (128, 64, 32), (2, 3, 4, 5, 6, 8)

    def objection_to(self, layer: Weight) -> str | None:
        if layer.scheme.activations:
            return "it does not quantize activations"
        if layer.role.kind not in ("linear", "token head") or not layer.name.endswith(".weight"):
            return "mlx-lm loads only plain linear layers quantized"
        return None

    def layer_objections(self, layers: Sequence[Weight]) -> Iterator[str]:
        stacks: dict[object, list[Scheme]] = {}
        for place, layer in ((place, each) for each in layers if (place := expert_place(each.name))):
            stacks.setdefault((place.layer, place.leaf), []).append(layer.scheme)
        if any(len(set(each)) > 1 for each in stacks.values()) or len(set(map(len, stacks.values()))) > 1:
            yield "the experts of a layer share one scheme, so none can be ignored or differ"
        yield from super().layer_objections(layers)

    def require(self, checkpoint: Checkpoint, layers: Sequence[Weight], has_cache: bool) -> None:
        if problem := next(model_objections(checkpoint, layers), None):
            raise InputError(
                f"MLX cannot hold {checkpoint.name}: {problem}. Choose another runtime, such as llama.cpp."
            )
        super().require(checkpoint, layers, has_cache)

    def narrow(self, plan: Plan) -> Plan:
        # It splits this matrix of latent attention as it loads, and would round the halves afresh.
        plan = plan.keeping(
            {name: "mlx-lm would round it again" for name in plan.by_name if name.endswith(SPLIT_BY_MLX)}
        )
        convolutions = [layer for layer in plan.layers if "convolution" in layer.role.kind]
        return kept_if_minor(plan, convolutions, "mlx-lm loads convolutions only in float")

    def weight_files(self, folder: Path) -> list[Path]:
        is_ours = (folder / CONFIG).is_file() and "quantization" in read_json_object(folder / CONFIG)
        return sorted(folder.glob("*.safetensors")) if is_ours else []

    def runtime(self, path: Path, threads: int) -> "Runtime":
        from ptq_cli.evaluation.runtime import require_package

        require_package("mlx_lm", "mlx-lm", "pip install mlx-lm")
        from ptq_cli.targets.mlx.runtime import MlxLm

        return MlxLm(path, threads)

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        yield Use("mlx-lm", "sh", [f"mlx_lm.generate --model {shlex.quote(name)} --prompt Hello"])


TARGET = Mlx()
