"""The elements of ggml's IQ1 to IQ3 types, where a run of weights must be one of a codebook's vectors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ptq_cli.base.arrays import Array, like, lookup, namespace
from ptq_cli.formats.elements.base import ElementFormat

Signs = Literal["in vectors", "free", "even"]
"""Where a weight's sign is. With "even", each 8 weights have an even number of negative ones."""


@dataclass(frozen=True, eq=False)
class Codebook:
    """Vectors as the kernels search them. All vectors of a group come from one of the `books`."""

    vectors: np.ndarray
    """[books * entries, length], each book in lexical order, so that vectors with one first half are adjacent."""
    tails: np.ndarray
    """The distinct second halves."""
    links: np.ndarray
    """For each vector, the number of its tail, and the end of the run that shares its first half."""
    books: int
    signs: Signs

    @classmethod
    def of(cls, books: np.ndarray, signs: Signs) -> "Codebook":
        vectors = np.concatenate([book[np.lexsort(book.T[::-1])] for book in books]).astype(np.float32)
        heads, ends = np.split(vectors, 2, axis=1)
        tails, numbers = np.unique(ends, axis=0, return_inverse=True)
        places = np.arange(1, 1 + len(vectors))
        stops = places[np.append((heads[1:] != heads[:-1]).any(axis=1), True) | (places % books.shape[1] == 0)]
        links = np.stack([numbers.ravel(), stops[np.searchsorted(stops, places)]], axis=1).astype(np.int32)
        return cls(vectors, np.ascontiguousarray(tails), links, len(books), signs)

    @property
    def length(self) -> int:
        return int(self.vectors.shape[1])


@dataclass(frozen=True)
class CodebookFormat(ElementFormat):
    """A code names one weight's level, as in any format, but only the runs in the `grid` can be stored.

    So `nearest` is no way to round weights. `Backend.search_vectors` is.
    """

    type_name: str = ""
    unit: float = 1.0
    """What ggml's table of whole numbers is multiplied by."""
    signs: Signs = "free"
    shifts: tuple[float, ...] = (0.0,)
    """One of these is added to each vector."""
    shifts_by_group: bool = False

    @property
    def name(self) -> str:
        return self.type_name.lower()

    @cached_property
    def grid(self) -> np.ndarray:
        """The vectors in the order of their stored numbers, under each shift in turn."""
        import gguf.quants

        table = getattr(gguf.quants, self.type_name)
        table.init_grid()
        return np.concatenate([table.grid[0, 0] * self.unit + shift for shift in self.shifts], dtype=np.float32)

    @cached_property
    def codebook(self) -> Codebook:
        books = len(self.shifts) if self.shifts_by_group else 1
        return Codebook.of(self.grid.reshape(books, -1, self.grid.shape[1]), self.signs)

    @cached_property
    def levels(self) -> np.ndarray:
        return np.unique(self.grid if self.signs == "in vectors" else [self.grid, -self.grid])

    def nearest(self, values: Array) -> Array:
        return lookup(self.levels, self.encode(values))

    def encode(self, levels: Array) -> Array:
        xp, middles = namespace(levels), (self.levels[1:] + self.levels[:-1]) / 2
        return xp.astype(xp.searchsorted(like(middles, levels), levels.reshape(-1)), xp.uint8).reshape(levels.shape)

    def can_be_stored(self, packed: bool) -> bool:
        return False  # outside of a GGUF block


_SHIFTS = (0.125, -0.125)
CODEBOOKS = {
    each.type_name: each
    for each in (
        CodebookFormat(1, type_name="IQ1_S", signs="in vectors", shifts=_SHIFTS, shifts_by_group=True),
        CodebookFormat(1, type_name="IQ1_M", signs="in vectors", shifts=_SHIFTS),
        CodebookFormat(2, type_name="IQ2_XXS", unit=1 / 8, signs="even"),
        CodebookFormat(2, type_name="IQ2_XS", unit=1 / 8, signs="even"),
        CodebookFormat(2, type_name="IQ2_S", unit=1 / 8),
        CodebookFormat(3, type_name="IQ3_XXS", unit=1 / 4, signs="even"),
        CodebookFormat(3, type_name="IQ3_S"),
    )
}
