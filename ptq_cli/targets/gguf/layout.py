"""A model's form in a GGUF file, whatever the types of its tensors, and writing a file of that form."""

import contextlib
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import GGUFValue

from ptq_cli.checkpoint.columns import Runs, columns_of
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import as_matrix

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
PER_LAYER_EMBEDDINGS = "per_layer_token_embd.weight"
ONLY_IN_FLOAT = re.compile(
    r".*(ffn_gate_inp|ssm_conv1d|shortconv\.conv|time_mix_(first|[wvag]\d|decay|lerp)|altup|laurel|\.bias$"
    r"|v\.patch_embd|v\.position_embd|mm\.input_projection).*"
)
"""llama.cpp looks rows up in these, or takes them only in float."""
_Q8_0_BLOCK = 32
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Part:
    """Rows of a source tensor, seen as [outputs, inputs], or entries of a vector."""

    source: str
    rows: np.ndarray | None = None
    """None is all of them, in order."""
    columns: Runs | None = None


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor of the file: its `parts` one below the other. If none is quantized, it is any `constant` instead."""

    name: str
    shape: tuple[int, ...]
    parts: tuple[Part, ...] = ()
    offset: float = 0.0
    """What is added to the source's values, as Gemma's norms add 1."""
    constant: tuple[Type, np.ndarray | StoredTensor] | None = None
    arrange: Callable[[np.ndarray], np.ndarray] | None = None
    """Picks and orders the values of its one part in any other way. Its source is then no layer, and stays in float."""
    is_decay: bool = False
    """Whether it holds minus the exponential of the source's values."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, kind: Type) -> int:
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        return self.size // weights * nbytes

    def float_type(self, dtype: str) -> Type:
        """Its type if the source's `dtype` is kept. llama.cpp takes norms, biases and routers only as F32."""
        is_exact = len(self.shape) == 1 or ONLY_IN_FLOAT.fullmatch(self.name)
        if self.arrange and self.takes_q8_0:
            return Type.Q8_0  # which loses little without a search
        return self.constant[0] if self.constant else Type.F32 if is_exact else Type[dtype]

    @property
    def takes_q8_0(self) -> bool:
        return len(self.shape) > 1 and self.shape[-1] % _Q8_0_BLOCK == 0 and not ONLY_IN_FLOAT.fullmatch(self.name)

    @property
    def can_be_a_layer(self) -> bool:
        return not (self.arrange or ONLY_IN_FLOAT.fullmatch(self.name))

    def picked(self, part: Part, values: np.ndarray, output_axis: int = 0) -> np.ndarray:
        """What it holds of a `part`'s source, as [rows, columns], given that tensor's `values`."""
        if self.arrange:
            return self.arrange(values).reshape(-1, self.shape[-1] if self.shape[1:] else 1)
        matrix = as_matrix(values, output_axis)[slice(None) if part.rows is None else part.rows]
        return matrix[:, columns_of(part.columns, matrix.shape[1])] if part.columns else matrix

    def of_source(self, values: np.ndarray) -> np.ndarray:
        """The file's float32 values for the source's."""
        return -np.exp(values) if self.is_decay else values + np.float32(self.offset) if self.offset else values

    def in_source(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(-values) if self.is_decay else values - np.float32(self.offset))


@dataclass(frozen=True, eq=False)
class GgufLayout:
    architecture: str
    metadata: Mapping[str, GGUFValue]
    tensors: list[FileTensor]
    notes: list[str] = field(default_factory=list)
    projector: "GgufLayout | None" = None
    """The file with the vision tower, which llama.cpp calls mmproj."""

    @cached_property
    def sources(self) -> set[str]:
        return {part.source for tensor in self.tensors for part in tensor.parts}

    @cached_property
    def layers(self) -> set[str]:
        """The sources whose quantized blocks the file can hold."""
        return {part.source for tensor in self.tensors if tensor.can_be_a_layer for part in tensor.parts}

    @cached_property
    def moved(self) -> dict[str, Runs]:
        return {part.source: part.columns for tensor in self.tensors for part in tensor.parts if part.columns}

    def source_of(self, name: str) -> str | None:
        """The source tensor that the file has whole under `name`, if there is one."""
        return next((each.parts[0].source for each in self.tensors if each.name == name and len(each.parts) == 1), None)

    def types(self, quantized: Mapping[str, Type], dtypes: Mapping[str, str]) -> dict[str, Type]:
        """The type of each tensor, from the types of the source's `quantized` layers and the dtypes of the others."""
        firsts = {each: each.parts[0].source if each.parts else "" for each in self.tensors}
        found = {each: quantized.get(name) if each.can_be_a_layer else None for each, name in firsts.items()}
        return {each.name: found[each] or each.float_type(dtypes.get(name, "")) for each, name in firsts.items()}

    def sets_of_one_type(self) -> list[list[str]]:
        """The source's tensors, with those together that share a tensor of the file."""
        sets: dict[str, dict[str, None]] = {}
        for tensor in self.tensors:
            joined = {name: None for part in tensor.parts for name in sets.get(part.source, (part.source,))}
            sets |= dict.fromkeys(joined, joined)
        return [list(names) for name, names in sets.items() if name == next(iter(names))]

    def file_bytes(self, types: Mapping[str, Type]) -> int:
        return self._header_bytes + sum(_aligned(each.nbytes(types[each.name])) for each in self.tensors)

    def shards(self, types: Mapping[str, Type], most_bytes: int | None) -> "list[GgufLayout]":
        """Runs of its tensors, each within `most_bytes` unless one tensor is not. The first has the metadata."""
        runs: list[list[FileTensor]] = [[]]
        size = self._header_bytes
        for tensor in self.tensors:
            size += (nbytes := _aligned(tensor.nbytes(types[tensor.name])))
            if most_bytes and size > most_bytes and runs[-1]:
                runs.append([])
                size = self._header_bytes + nbytes
            runs[-1].append(tensor)

        def shard(number: int, tensors: list[FileTensor]) -> GgufLayout:
            keys, kinds = gguf.Keys.Split, gguf.GGUFValueType
            place = {
                keys.LLM_KV_SPLIT_NO: GGUFValue(number, kinds.UINT16),
                keys.LLM_KV_SPLIT_COUNT: GGUFValue(len(runs), kinds.UINT16),
                keys.LLM_KV_SPLIT_TENSORS_COUNT: GGUFValue(len(self.tensors), kinds.INT32),
            }
            return GgufLayout(self.architecture, place if number else {**self.metadata, **place}, tensors)

        return list(itertools.starmap(shard, enumerate(runs))) if runs[1:] else [self]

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
