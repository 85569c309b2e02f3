"""A GGUF file beside the checkpoint that it was made from: each one's tensors in the other's terms."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.base.errors import InputError, require_fit
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import OUTPUT_AXES
from ptq_cli.plan.survey import survey
from ptq_cli.recipe.model import Recipe
from ptq_cli.targets.gguf.families import model_of
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, FileTensor, Part
from ptq_cli.targets.gguf.placement import place_tensors
from ptq_cli.targets.gguf.planning import GgufRules, gguf_layout
from ptq_cli.targets.gguf.reader import GgufFile


class GgufPair:
    def __init__(self, file: GgufFile, source: Checkpoint, code: ModelCode, template: str | None) -> None:
        """Raises InputError unless the file has the source's tensors. A family that ptq lacks needs a `template`."""
        self._file = file
        plan = survey(source, Recipe(), code, GgufRules())
        self.source, self.graph, self._ties = plan.source, plan.graph, plan.equal_ties()
        if template:
            placed = gguf_layout(plan, template).tensors
        else:
            placed = place_tensors(model_of(self.source), self.source.tensors, self._ties)
        self.tensors = {each.name: self._trimmed(each) for each in placed if not each.name.startswith("rope_")}
        if HEAD in file.tensors and EMBEDDINGS in self.tensors:  # a tied head may be stored again, in another type
            self.tensors.setdefault(HEAD, replace(self.tensors[EMBEDDINGS], name=HEAD))
        found = {name: each.shape for name, each in file.tensors.items() if not name.startswith("rope_")}
        problems = {
            "lacks": [name for name in self.tensors if name not in found],
            "also has": [name for name in found if name not in self.tensors],
            "has other shapes for": [n for n, each in self.tensors.items() if found.get(n, each.shape) != each.shape],
        }
        require_fit(str(file.path), source.name, problems)
        self._places: dict[str, list[tuple[FileTensor, Part, slice]]] = {}
        for tensor in self.tensors.values():
            for part, rows in self.runs(tensor) if not (tensor.name == HEAD and self.is_untied) else ():
                self._places.setdefault(part.source, []).append((tensor, part, rows))

    @property
    def is_untied(self) -> bool:
        """Whether the file has a head of its own, where the source uses its embeddings."""
        sources = [
            [part.source for part in self.tensors[name].parts] for name in (EMBEDDINGS, HEAD) if name in self.tensors
        ]
        return len(sources) == 2 and sources[0] == sources[1] != []

    @property
    def quantized(self) -> list[str]:
        """The source's tensors that the file holds quantized."""
        return [name for name, places in self._places.items() if self._file.tensors[places[0][0].name].is_quantized]

    def runs(self, tensor: FileTensor) -> Iterator[tuple[Part, slice]]:
        """Each part of a tensor, with the rows of the file that hold it."""
        start, rows = 0, math.prod(tensor.shape[:-1] or tensor.shape)
        for part in tensor.parts:
            height = rows if tensor.arrange else self.source.tensors[part.source].shape[self._axis(part.source)]
            yield part, slice(start, start := start + (height if part.rows is None else len(part.rows)))

    def found(self, tensor: FileTensor, rows: slice) -> np.ndarray:
        """The file's values in those rows, less any offset, as [rows, columns]."""
        stored = self._file.tensors[tensor.name]
        values = stored.values().reshape(-1, 1)[rows] if len(tensor.shape) == 1 else stored.values(rows)
        return tensor.in_source(values)

    def original(self, tensor: FileTensor, part: Part) -> np.ndarray:
        return tensor.picked(part, widen(self.source.tensors[part.source].read()), self._axis(part.source))

    def weight(self, name: str) -> np.ndarray:
        """A source tensor with the file's values. Whatever the file does not hold stays as it is in the source."""
        name = self._ties.get(name, name)
        if (tensor := self.source.tensors[name]).dtype not in WEIGHT_DTYPES or name not in self._places:
            return tensor.read()
        return self._filled(name, self._places[name])

    def head(self) -> np.ndarray:
        ((part, rows),) = self.runs(self.tensors[HEAD])
        return self._filled(part.source, [(self.tensors[HEAD], part, rows)])

    def changed_constants(self) -> list[str]:
        """The tensors that ptq knows only as a template's, and that the file has otherwise."""
        constants = {name: each.constant[1] for name, each in self.tensors.items() if each.constant and not each.parts}
        known = {name: each for name, each in constants.items() if isinstance(each, StoredTensor)}
        return [name for name, each in known.items() if not each.equals(self._file.tensors[name].data)]

    def require_readable(self) -> None:
        if changed := self.changed_constants():
            raise InputError(
                f"{changed[0]} differs from the template's, and ptq cannot tell where it is in the source."
            )

    def _filled(self, name: str, places: list[tuple[FileTensor, Part, slice]]) -> np.ndarray:
        values, axis = widen(self.source.tensors[name].read()).copy(), self._axis(name)
        for tensor, part, rows in places:
            if tensor.arrange or part.columns or values.ndim != 2:
                values.flat[tensor.picked(part, np.arange(values.size).reshape(values.shape), axis)] = self.found(
                    tensor, rows
                )
            else:
                np.moveaxis(values, axis, 0)[slice(None) if part.rows is None else part.rows] = self.found(tensor, rows)
        return values

    def _axis(self, name: str) -> int:
        return OUTPUT_AXES.get(self.graph.roles[name].kind, 0)

    def _trimmed(self, tensor: FileTensor) -> FileTensor:
        """llama.cpp's converter leaves out rows of the embeddings that no token has."""
        stored = self._file.tensors.get(tensor.name)
        if tensor.name not in (EMBEDDINGS, HEAD) or tensor.constant or not stored or stored.shape[0] >= tensor.shape[0]:
            return tensor
        part = Part(tensor.parts[0].source, np.arange(stored.shape[0]))
        return replace(tensor, shape=(stored.shape[0], *tensor.shape[1:]), parts=(part,))
