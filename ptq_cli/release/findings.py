"""What calibration hands to the rest of the job. A run without data has empty findings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ptq_cli.checkpoint.edits import Edit
from ptq_cli.formats.quantized import Scales
from ptq_cli.release.manifest import (
    CacheRecord,
    InputRecord,
    QuantizedRecord,
    RoundingRecord,
    TransformRecord,
    TuningRecord,
)


@dataclass(frozen=True)
class WrittenLayer:
    """Of a layer that has been written."""

    name: str
    record: QuantizedRecord
    signal: float
    noise: float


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
    rounding: dict[str, RoundingRecord] = field(default_factory=dict)
    tuning: dict[str, TuningRecord] = field(default_factory=dict)
    shared_scales: dict[str, Scales] = field(default_factory=dict)
    """Of the units whose layers are rounded at different times."""
    finished: dict[str, WrittenLayer] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
