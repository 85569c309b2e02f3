"""A model as it is, in a GGUF file: what llama.cpp's converter would write."""

from pathlib import Path

from ptq_cli.adapters.open import open_source
from ptq_cli.base.progress import Progress
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.rules import Rules
from ptq_cli.plan.survey import survey
from ptq_cli.recipe.model import Recipe
from ptq_cli.targets.gguf.planning import gguf_layout
from ptq_cli.targets.gguf.writer import write_gguf


def write_float(source: str | Path, path: Path) -> None:
    plan = survey(open_source(source), Recipe(), ModelCode(), Rules())
    layout, tensors = gguf_layout(plan, None), plan.source.tensors
    types = layout.types({}, {name: tensor.dtype for name, tensor in tensors.items()})
    floats = {name: kind.F32 if kind == kind.Q8_0 else kind for name, kind in types.items()}
    write_gguf(path, layout, tensors, floats, "F16", Progress())
