"""Reading a quantized folder back, without torch."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from ptq_cli.adapters.open import read_source
from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow, widen
from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.base.validation import explain
from ptq_cli.checkpoint.checkpoint import MANIFEST, Checkpoint, locate, read_checkpoint, read_json_object
from ptq_cli.checkpoint.columns import columns_of
from ptq_cli.checkpoint.dequantize import dequantized
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import unstacked_as
from ptq_cli.formats.layout import Slot, WeightLayout, from_matrix
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.static import input_stem, restore_static, static_slots
from ptq_cli.models.graph import Kind, Role
from ptq_cli.release.manifest import FORMAT_VERSION, KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.stored import StoredLayer


class NewerFormatError(InputError):
    """The manifest has a format version that this ptq cannot read."""


@dataclass(frozen=True)
class Release:
    checkpoint: Checkpoint
    manifest: Manifest

    def stored(self, name: str, expected: Slot) -> StoredTensor:
        tensor = self.checkpoint.tensors.get(name)
        if tensor is None or (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
            raise InputError(
                f"{self.checkpoint.folder} does not hold {name} as {expected.dtype} {list(expected.shape)}, "
                "as its manifest says. Copy or quantize it again."
            )
        return tensor

    def layer(self, name: str, record: QuantizedRecord) -> StoredLayer:
        plain: Kind = "linear" if len(record.shape) == 2 else "convolution"
        transposed: Kind = "transposed linear" if len(record.shape) == 2 else "transposed convolution"
        role = Role(transposed if record.storage.output_axis else plain, record.module)
        return StoredLayer(name, role, layout_of(record), self.checkpoint)

    def kept(self, name: str, record: KeptRecord) -> StoredTensor:
        return self.stored(record.tied_to or name, record.slot)

    def quantized(self, name: str, record: QuantizedRecord) -> Quantized:
        layout = layout_of(record)
        slots = layout.slots()
        return layout.restore(lambda suffix: self.stored(name + suffix, slots[suffix]).read())

    @property
    def layers(self) -> list[StoredLayer]:
        return [
            self.layer(name, each) for name, each in self.manifest.stored.items() if isinstance(each, QuantizedRecord)
        ]

    def input_scale(self, name: str, record: QuantizedRecord) -> Scales | None:
        """The static scale of a layer's input, if it has one."""
        slots = static_slots(input_stem(name), layout_of(record).scheme.activations, record.storage.scale_dtype)
        return restore_static(slots, lambda key, slot: self.stored(key, slot).read())

    def weight(self, name: str, dtype: str | None = None) -> np.ndarray:
        """A source tensor's values in its shape: dequantized to `dtype` or its own, or in its own if it was kept."""
        if name not in self.manifest.stored:
            return self._joined(name, dtype)
        record = self.manifest.stored[name]
        if isinstance(record, KeptRecord):
            values = self.kept(name, record).read()
            return widen(values) if record.narrowed_to else values
        matrix = self.quantized(name, record).dequantize(dtype or record.dtype)
        if runs := record.storage.column_runs:
            matrix = matrix.take(columns_of(runs, matrix.shape[1]).argsort(), axis=1)
        return from_matrix(matrix, tuple(record.shape), record.storage.output_axis)

    @property
    def slots(self) -> dict[str, Slot]:
        """The dtype and shape of each tensor that `weight` can return."""
        records = self.manifest.tensors.items()
        return {n: Slot(r.dtype, tuple(r.shape)) for n, r in records if not (isinstance(r, KeptRecord) and r.absorbed)}

    @property
    def quantizes_activations(self) -> bool:
        return bool(self.manifest.kv_cache) or any(layer.scheme.activations for layer in self.layers)

    def differences_from(self, source: Checkpoint) -> list[str]:
        """The names of tensors that the release or `source` lacks or shapes otherwise, except an untied head."""
        records = self.manifest.stored.items()
        ours = {name: tuple(each.shape) for name, each in records if name in source.tensors or not each.transformed}
        return sorted({name for name, _ in ours.items() ^ {n: t.shape for n, t in source.tensors.items()}.items()})

    def require_intact(self) -> None:
        for path in self.checkpoint.weight_files:
            record = self.manifest.files.get(path.name)
            if record is None or sha256(path) != record.sha256:
                raise InputError(f"{path} does not match the SHA-256 in its manifest. Copy or quantize it again.")

    def _joined(self, name: str, dtype: str | None) -> np.ndarray:
        stack, wanted = self.manifest.stacks[name], dtype or self.manifest.tensors[name].dtype
        try:
            joined = stack.join(lambda part: narrow(widen(self.weight(part, wanted)), wanted))
        except (ValueError, IndexError, KeyError):
            joined = np.empty(0)
        if joined.shape != stack.shape:
            raise InputError(f"The manifest is damaged: the parts of {name} do not make up {list(stack.shape)}.")
        return joined


def layout_of(record: QuantizedRecord) -> WeightLayout:
    if len(record.shape) < 2 or 0 in record.shape or record.dtype not in WEIGHT_DTYPES:
        raise InputError(f"The manifest is damaged: {record.module} cannot be {record.dtype} {record.shape}.")
    outputs = record.shape[record.storage.output_axis]
    layout = record.storage.layout(record.scheme, (outputs, math.prod(record.shape) // outputs))
    runs = record.storage.column_runs or (0,)
    if not layout.can_be_stored or sorted(runs) != list(range(len(runs))) or layout.shape[1] % len(runs):
        raise InputError(f"The manifest is damaged: no layout stores {record.module} as it says.")
    return layout


def as_planned(source: Checkpoint, manifest: Manifest) -> Checkpoint:
    """`source` with the tensors of `manifest.stored`: FP8 is dequantized, and stacks of experts are split."""
    source = unstacked_as(dequantized(source), manifest.stacks)
    absorbed = {name for name, each in manifest.tensors.items() if isinstance(each, KeptRecord) and each.absorbed}
    return replace(source, tensors={name: each for name, each in source.tensors.items() if name not in absorbed})


def open_model(path: str | os.PathLike[str]) -> Checkpoint | Release:
    """A release where there is a manifest, and otherwise a plain checkpoint, merged with any adapter."""
    given = Path(path)
    local, name = locate(given.parent if given.name == MANIFEST and given.is_file() else path)
    if not os.path.lexists((local if local.is_dir() else local.parent) / MANIFEST):
        return read_source(local, name, os.fspath(path))
    checkpoint = read_checkpoint(local, name, os.fspath(path))
    return Release(checkpoint, read_manifest(checkpoint.folder / MANIFEST))


def open_release(path: str | os.PathLike[str]) -> Release:
    model = open_model(path)
    if isinstance(model, Checkpoint):
        raise InputError(f"{os.fspath(path)} has no {MANIFEST}. Give a folder that `ptq quantize` wrote.")
    return model


def read_manifest(path: Path) -> Manifest:
    content = read_json_object(path)
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this ptq reads {FORMAT_VERSION}. Upgrade ptq."
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged. {explain(error, Manifest)}") from None
