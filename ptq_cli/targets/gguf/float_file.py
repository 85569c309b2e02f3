"""A model as it is, in a GGUF file: what llama.cpp's converter would write."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from ptq_cli.adapters.open import open_source
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.file_names import projector_beside
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.rules import Rules
from ptq_cli.plan.survey import survey
from ptq_cli.recipe.model import Recipe
from ptq_cli.targets.gguf.layout import GgufLayout
from ptq_cli.targets.gguf.planning import gguf_layout
from ptq_cli.targets.gguf.writer import write_gguf, write_projector


@dataclass(frozen=True)
class FloatFile:
    layout: GgufLayout
    tensors: Mapping[str, StoredTensor]
    dtype: str | None
    """That of the matrices. None leaves each as it is."""

    @classmethod
    def of(cls, source: Checkpoint, recipe: Recipe, code: ModelCode) -> "FloatFile":
        plan = survey(source, Recipe(), code, Rules())
        return cls(
            gguf_layout(plan, recipe.gguf_template), plan.source.tensors, recipe.scheme and recipe.scheme.upper()
        )

    @property
    def notes(self) -> list[str]:
        return self.layout.notes

    @property
    def nbytes(self) -> int:
        return self.layout.file_bytes(self._types)

    def write(self, path: Path, shard_bytes: int | None, progress: Progress) -> None:
        if projector := self.layout.projector:
            dtypes = {name: each.dtype for name, each in self.tensors.items()}
            write_projector(projector_beside(path), projector, self.tensors, dtypes, False, progress)
        write_gguf(path, self.layout, self.tensors, self._types, self.dtype or "F16", progress, (), shard_bytes)

    @property
    def _types(self) -> dict[str, Type]:
        types = self.layout.types({}, {name: self.dtype or each.dtype for name, each in self.tensors.items()})
        return {name: Type[self.dtype or "F32"] if kind == Type.Q8_0 else kind for name, kind in types.items()}


def write_float(source: str | Path, path: Path) -> None:
    FloatFile.of(open_source(source), Recipe(), ModelCode()).write(path, None, Progress())
