"""How much an error in each weight costs the model's output, and the file that keeps those figures."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import replace_file
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import read_header, read_metadata
from ptq_cli.plan.plan import Plan
from ptq_cli.release.keys import digest

_FORMAT = "ptq sensitivity 1"
_PARTS = {"rows": "rows", "columns": "columns", "left": "pivot_ratios"}  # from the key in the file to the field


@dataclass(frozen=True)
class Sensitivity:
    """Independent errors E in a layer's matrix add about sum(rows[i] * columns[j] * E[i, j] ** 2) to the KL."""

    rows: np.ndarray
    columns: np.ndarray
    pivot_ratios: np.ndarray
    """Each column's LDL pivot over its Hessian diagonal: the share of its cost that error feedback leaves."""


UNREACHED = Sensitivity(*[np.zeros(0, np.float32)] * 3)
"""That of a layer which the data did not reach."""


@dataclass(frozen=True)
class Measurements:
    source: str
    data: str
    """Digests of the model and of the samples that were measured."""
    layers: Mapping[str, Sensitivity]

    def save(self, path: Path) -> None:
        arrays = {f"{name}/{key}": getattr(each, _PARTS[key]) for name, each in self.layers.items() for key in _PARTS}
        metadata = {"content": _FORMAT, "source": self.source, "data": self.data, "sha256": _hash(self.layers)}
        replace_file(path, save(arrays, metadata))

    @classmethod
    def read(cls, path: Path) -> "Measurements":
        tensors, metadata = read_header(path), read_metadata(path)
        names = {name.rpartition("/")[0] for name in tensors}
        is_ours = metadata.get("content") == _FORMAT and len(tensors) == len(names) * len(_PARTS)
        found = [tensors.get(f"{name}/{part}") for name in names for part in _PARTS]
        if not is_ours or not all(each and each.dtype == "F32" and len(each.shape) == 1 for each in found):
            raise InputError(f"{path} holds no sensitivities that this ptq can read. Name another file.")
        layers = {name: Sensitivity(*(tensors[f"{name}/{part}"].read() for part in _PARTS)) for name in names}
        is_sound = all(
            ((part >= 0) & (part < np.inf)).all() for each in layers.values() for part in vars(each).values()
        )
        if not is_sound or metadata.get("sha256") not in (None, _hash(layers)):
            raise InputError(f"{path} is damaged. Delete it, and ptq will measure again.")
        return cls(str(metadata.get("source")), str(metadata.get("data")), layers)

    def cover(self, plan: Plan) -> bool:
        """Whether every layer of `plan` was measured, at its present shape."""
        return all(
            (each := self.layers.get(layer.name))
            and tuple(map(len, vars(each).values())) in ((0, 0, 0), (*layer.shape, layer.shape[1]))
            for layer in plan.calibrated_layers
        )


def sampled_key(source: Checkpoint) -> str:
    """The `source` of a file from ptq 0.1.0: a digest of the config, and of 256 values of each tensor."""
    sample = hashlib.sha256()
    for name, tensor in source.tensors.items():
        sample.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        if tensor.is_row_major:
            sample.update(tensor.read_flat(tensor.size // 2, min(tensor.size - tensor.size // 2, 256)).tobytes())
    return digest([source.config, sample.hexdigest()])


def _hash(layers: Mapping[str, Sensitivity]) -> str:
    parts = (part.tobytes() for name in sorted(layers) for part in vars(layers[name]).values())
    return hashlib.sha256(b"".join(parts)).hexdigest()
