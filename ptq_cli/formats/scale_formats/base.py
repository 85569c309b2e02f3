"""What every scale format answers: which values a scale can take, and which tensors hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.packing import Slot

Direction = Literal["floor", "nearest", "ceiling"]
Read = Callable[[str], np.ndarray]

# Below this a float32 is subnormal, and devices that flush those would see a scale of zero.
SMALLEST_SCALE = 2.0**-126


@dataclass(frozen=True)
class ScaleFormat(ABC):
    """A scheme holds one with the default `dtype`, `signed` and `outer`; `Scheme.scales_of` fills in a matrix's."""

    dtype: str = "F32"
    signed: bool = False
    outer: Array = None
    """The second level of a format that has two."""
    bits: int = 0
    """The width of a scale without its sign, where a recipe may choose it."""

    name: ClassVar[str]
    recipe_name: ClassVar[str | None] = None
    description: ClassVar[str] = ""
    config_keys: ClassVar[dict[str, str] | None] = None
    """What it adds to a compressed-tensors config, or None if that layout cannot hold it."""
    direction: ClassVar[Direction] = "ceiling"
    """How the scale of a range is rounded by default. Upwards clips nothing."""
    is_microscaling: ClassVar[bool] = False
    """Whether a standard ties it to one group size."""
    is_two_level: ClassVar[bool] = False
    has_global_scale: ClassVar[bool] = False
    """Whether `outer` is one number, which fused layers share and activations calibrate."""
    needs_all_rows: ClassVar[bool] = False
    """Whether the scales of some rows cannot be solved apart from the others."""

    @abstractmethod
    def round(self, magnitudes: Array, direction: Direction) -> Array:
        """The storable scale next to each float32 magnitude, never zero or infinite."""

    @abstractmethod
    def slots(self, blocks: tuple[int, ...]) -> dict[str, Slot]:
        """The tensors that hold scales of the shape `blocks`, by their suffix."""

    @abstractmethod
    def store(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        """The contents of those tensors, for storable scales."""

    @abstractmethod
    def restore(self, read: Read, blocks: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The float32 scales and their outer level, from the tensors that `read` gives by suffix."""

    def with_bits(self, bits: int) -> Self:
        return replace(self, bits=bits) if self.bits else self

    def can_be_stored(self, block_rows: int | None) -> bool:
        return True

    def outer_for(self, largest: Array) -> Array:
        """The outer level for the largest scale in each column of blocks, or None if there is one level."""
        return None

    def for_blocks(self, indices: Array) -> Self:
        """The format of just these blocks, which are counted row by row."""
        return self

    def neighbours(self, scales: Array) -> Array | None:
        """For a coarse format, the storable values [B, C] around each of the scales [B, 1], itself first."""
        return None

    def round_in_place(self, scales: Array, lowest: float, highest: float) -> Array | None:
        """The nearest storable values to signed scales with these bounds on their size, or None without a quick way."""
        return None

    def dynamic(self, peaks: Array, element: ElementFormat) -> Array:
        """The scales that a runtime computes for blocks of activations with these largest magnitudes."""
        return (peaks / ((element.highest - element.lowest) / 2)).clip(SMALLEST_SCALE)


def round_to_whole(values: Array, direction: Direction) -> Array:
    xp = namespace(values)
    return {"floor": xp.floor, "nearest": xp.round, "ceiling": xp.ceil}[direction](values)


def directed(codes: Array, decode: Callable[[Array], Array], magnitudes: Array, direction: Direction) -> Array:
    """The nearest `codes`, each moved by one where its value lies on the wrong side of its magnitude."""
    if direction == "nearest":
        return codes
    missed = decode(codes) < magnitudes if direction == "ceiling" else decode(codes) > magnitudes
    return namespace(codes).where(missed, codes + (1 if direction == "ceiling" else -1), codes)


def codes_around(codes: Array, down: int, up: int) -> Array:
    """Each of the codes [B, 1], then those below it and those above."""
    return codes + like(np.array([0, *range(-down, 0), *range(1, up + 1)], np.int16), codes)
