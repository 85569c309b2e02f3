"""What every element format answers. A level is one of its values, and a code is a level's unsigned number."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from ptq_cli.base.arrays import Array, lookup


@dataclass(frozen=True)
class ElementFormat(ABC):
    """The defaults promise nothing: until a format says otherwise, kernels and runtimes refuse it."""

    bits: int
    narrow: bool = False
    """Gives up the lowest level, to be symmetric around zero."""
    config_type: str | None = None
    """Its `type` in a compressed-tensors config, or None if that layout cannot hold it."""
    search_span: tuple[float, float] | None = None
    """The multiples of the min-max scale between which the best one lies, if these do not depend on the block."""

    evenly_spaced: ClassVar[bool] = False
    """Whether the levels are consecutive integers, as zero points, narrow ranges and the KL search need."""
    word_dtype: ClassVar[str] = "I32"
    """What a row of packed codes is stored as."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @cached_property
    @abstractmethod
    def levels(self) -> np.ndarray:
        """The float32 level of every code, or NaN for a code that has no finite one."""

    @abstractmethod
    def nearest(self, values: Array) -> Array:
        """The closest level to each float32, as a new array. Overflow saturates."""

    @abstractmethod
    def encode(self, levels: Array) -> Array:
        """The uint8 code of each level."""

    def multiples(self, values: Array, scales: Array, zero_points: Array | None = None) -> Array:
        """The multiple of its scale that each value is rounded to: its nearest level less its zero point."""
        if zero_points is None:
            return self.nearest(values / scales)
        return self.nearest(values / scales + zero_points) - zero_points

    def decode(self, codes: Array) -> Array:
        return lookup(self.levels, codes)

    @cached_property
    def highest(self) -> float:
        return float(np.nanmax(self.levels))

    @cached_property
    def lowest(self) -> float:
        return -self.highest if self.narrow else float(np.nanmin(self.levels))

    @cached_property
    def last_step(self) -> float:
        """The distance between the two highest levels."""
        return self.highest - float(self.levels[self.levels < self.highest].max())

    def kernel_fields(self) -> tuple[float, float, int, int]:
        """The fields of `Element` in kernels/body.h. Raises ValueError for a format that the kernels cannot round."""
        raise ValueError(f"The kernels have no rounding rule for the element {self.name}.")

    @property
    def byte_dtype(self) -> str:
        """What unpacked codes are stored as, after `byte_offset` is taken from each."""
        return "U8"

    @property
    def byte_offset(self) -> int:
        return 0

    def can_be_stored(self, packed: bool) -> bool:
        return True
