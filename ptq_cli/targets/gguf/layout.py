"""A model's form in a GGUF file, whatever the types of its tensors, and writing a file of that form."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import GGUFValue

from ptq_cli.checkpoint.header import StoredTensor

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Part:
    """Rows of a source tensor, seen as [outputs, inputs], or entries of a vector."""

    source: str
    rows: np.ndarray | None = None
    """None is all of them, in order."""


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor of the file: its `parts` one below the other. If none is quantized, it is any `constant` instead."""

    name: str
    shape: tuple[int, ...]
    parts: tuple[Part, ...] = ()
    offset: float = 0.0
    """What is added to the source's values, as Gemma's norms add 1."""
    constant: tuple[Type, np.ndarray | StoredTensor] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, kind: Type) -> int:
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        return self.size // weights * nbytes

    def float_type(self, dtype: str) -> Type:
        """Its type if the source's `dtype` is kept. llama.cpp takes norms, biases and routers only as F32."""
        if self.constant:
            return self.constant[0]
        return Type.F32 if len(self.shape) == 1 or "ffn_gate_inp" in self.name else Type[dtype]


@dataclass(frozen=True, eq=False)
class GgufLayout:
    architecture: str
    metadata: Mapping[str, GGUFValue]
    tensors: list[FileTensor]
    notes: list[str] = field(default_factory=list)

    @cached_property
    def sources(self) -> set[str]:
        return {part.source for tensor in self.tensors for part in tensor.parts}

    def source_of(self, name: str) -> str | None:
        """The source tensor that the file has whole under `name`, if there is one."""
        return next((each.parts[0].source for each in self.tensors if each.name == name and len(each.parts) == 1), None)

    def types(self, quantized: Mapping[str, Type], dtypes: Mapping[str, str]) -> dict[str, Type]:
        """The type of each tensor, from the types of the source's `quantized` layers and the dtypes of the others."""
        firsts = {each: each.parts[0].source if each.parts else "" for each in self.tensors}
        return {
            each.name: quantized.get(name) or each.float_type(dtypes.get(name, "")) for each, name in firsts.items()
        }

    def sets_of_one_type(self) -> list[list[str]]:
        """The source's tensors, with those together that share a tensor of the file."""
        sets: dict[str, dict[str, None]] = {}
        for tensor in self.tensors:
            joined = {name: None for part in tensor.parts for name in sets.get(part.source, (part.source,))}
            sets |= dict.fromkeys(joined, joined)
        return [list(names) for name, names in sets.items() if name == next(iter(names))]

    def file_bytes(self, types: Mapping[str, Type]) -> int:
        return self._header_bytes + sum(_aligned(each.nbytes(types[each.name])) for each in self.tensors)

    def write(
        self, path: Path, types: Mapping[str, Type], label: str, data: Callable[[FileTensor], Iterable[np.ndarray]]
    ) -> None:
        """Writes the file. `label` names its type or mix, and `data` gives the rows of a tensor."""
        self._write_header(path, types, label)
        with path.open("ab") as file:
            for tensor in self.tensors:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                for piece in data(tensor):
                    file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
                if file.tell() - start != tensor.nbytes(types[tensor.name]):
                    raise AssertionError(f"{tensor.name} does not fill its place")
            file.write(bytes(-file.tell() % _ALIGNMENT))

    @cached_property
    def _header_bytes(self) -> int:
        """It does not depend on the types."""
        with tempfile.TemporaryDirectory() as folder:
            self._write_header(path := Path(folder, "header"), {each.name: Type.F32 for each in self.tensors}, "F16")
            return _aligned(path.stat().st_size)

    def _write_header(self, path: Path, types: Mapping[str, Type], label: str) -> None:
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.kv_data[0] |= self.metadata
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        labels = gguf.LlamaFileType.__members__
        # A K-quant has a label only as a mix, and MXFP4 only as one of experts.
        writer.add_file_type(next(labels[n] for end in ("", "_S", "_MOE") if (n := f"MOSTLY_{label}{end}") in labels))
        for each in self.tensors:
            kind = types[each.name]
            writer.add_tensor_info(each.name, each.shape, np.dtype("f4"), each.nbytes(kind), kind)
        with contextlib.closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
