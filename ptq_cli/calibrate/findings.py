"""What calibration hands to the rest of the job. A run without data has empty findings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ptq_cli.arrays import Array, like
from ptq_cli.release.manifest import CacheRecord, InputRecord, TransformRecord


@dataclass(frozen=True)
class Edit:
    """Multiplies a tensor plus `offset` by a vector along one axis. Gemma's norms have an offset of 1."""

    axis: int
    factors: np.ndarray
    offset: float = 0.0

    def apply(self, values: Array) -> Array:
        factors = like(self.factors, values).reshape([-1 if axis == self.axis else 1 for axis in range(values.ndim)])
        return (values + self.offset) * factors - self.offset if self.offset else values * factors


@dataclass
class Findings:
    """Dictionaries are by the source's tensor name."""

    record: dict[str, Any] | None = None
    importance: dict[str, np.ndarray] = field(default_factory=dict)
    """Of each column of a layer's matrix."""
    inputs: dict[str, InputRecord] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)
    edits: dict[str, list[Edit]] = field(default_factory=dict)
    scale_tensors: dict[str, np.ndarray] = field(default_factory=dict)
    """Static scales as they are stored, by their names in the output."""
    kv_cache: dict[str, CacheRecord] = field(default_factory=dict)
    transforms: list[TransformRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
