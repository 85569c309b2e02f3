"""One quantized layer in a folder's files, with its layout from a manifest or from a compressed-tensors config."""

from dataclasses import dataclass

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import Slot, WeightLayout
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.models.graph import Role
from ptq_cli.plan.plan import Weight


@dataclass(frozen=True)
class StoredLayer(Weight):
    name: str
    role: Role
    layout: WeightLayout
    checkpoint: Checkpoint

    def misfits(self) -> list[str]:
        """A sentence for each tensor that is not as its scheme needs it."""
        problems = []
        for name, slot in self.slots().items():
            if (found := self.checkpoint.tensors.get(name)) is None:
                problems.append(f"{name} is missing, though {self.scheme.label} needs it.")
            elif not _fits(found, slot):
                problems.append(
                    f"{name} is {found.dtype} {list(found.shape)}, where {self.scheme.label} needs "
                    f"{slot.dtype} {list(slot.shape)}."
                )
            elif name.endswith("_shape") and tuple(found.read().tolist()) != self.shape:
                problems.append(f"{name} holds {found.read().tolist()}, not {list(self.shape)}.")
        return problems

    def scales(self) -> Scales:
        return self.layout.restore_scales(self._read)

    def codes(self, rows: slice) -> np.ndarray:
        return self.layout.restore_codes(self.checkpoint.tensors[self.name + self.layout.code_suffix].read(rows))

    def quantized(self) -> Quantized:
        return self.layout.restore(self._read)

    def _read(self, suffix: str) -> np.ndarray:
        return self.checkpoint.tensors[self.name + suffix].read()


def _fits(found: StoredTensor, slot: Slot) -> bool:
    """Whether a tensor can fill a slot. Runtimes cast float scales, and take a lone one with or without an axis."""
    is_cast = found.dtype in WEIGHT_DTYPES and slot.dtype in WEIGHT_DTYPES
    return (is_cast or found.dtype == slot.dtype) and (found.shape == slot.shape or found.size == slot.size == 1)
