"""Where SGLang differs from vLLM."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ptq_cli.base.errors import listing
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.parallel import parts_of
from ptq_cli.plan.plan import Weight
from ptq_cli.targets.compressed.names import SGLANG
from ptq_cli.targets.serving.target import USUAL_BITS, Server

_MARLIN_TILE = 64


class Sglang(Server):
    name, title = "sglang", "SGLang"
    serve_command = "python -m sglang.launch_server --model-path"
    servers = (SGLANG,)

    def objection_to(self, layer: Weight) -> str | None:
        scheme = layer.scheme
        if layer.role.kind == "token head":
            return "it builds the head in float"
        if scheme.name in ("w4afp8", "mxfp4xfp8"):
            return f"ptq knows only vLLM's rules for {scheme.name}"
        if scheme.is_weight_only_integer and scheme.element.bits not in USUAL_BITS:
            return "weight-only integers must have 4 or 8 bits"
        if scheme.is_weight_only_integer and scheme.element.bits == 8 and scheme.zero_points != "none":
            return "its kernel takes zero points only with 4 bits"
        return super().objection_to(layer)

    def layer_objections(self, layers: Sequence[Weight]) -> Iterator[str]:
        yield from super().layer_objections(layers)
        yield from _marlin_objections(1, layers, {})

    def split_objections(self, ways: int, layers: Sequence[Weight], config: dict[str, Any]) -> Iterator[str]:
        yield from super().split_objections(ways, layers, config)
        yield from _marlin_objections(ways, layers, config) if ways > 1 else ()


def _marlin_objections(ways: int, layers: Sequence[Weight], config: dict[str, Any]) -> Iterator[str]:
    """SGLang has one kernel for dense weight-only integers. It pads the rows to whole tiles, but not the columns."""
    dense = {each.name: each for each in layers if each.scheme.is_weight_only_integer and not is_expert(each.name)}
    for names in fused_sets(dense):
        rows = sum(dense[name].shape[0] // parts_of(dense[name], ways, config)[0] for name in names)
        columns = dense[names[-1]].shape[1] // parts_of(dense[names[-1]], ways, config)[1]
        is_odd = [math.ceil(size / _MARLIN_TILE) % 2 for size in (rows, columns)]
        if columns % _MARLIN_TILE or all(is_odd):
            yield (
                f"SGLang's kernel for weight-only integers needs columns in multiples of 64, and rows or columns in "
                f"multiples of 128, but gets {rows} x {columns} ({listing(names)}); fp8-dynamic does not use it"
            )


TARGET = Sglang()
