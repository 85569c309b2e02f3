"""Keeping an even share of any number of documents, in memory that follows the samples and not the input."""

import heapq
import itertools
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ptq_cli.data.documents import Document
from ptq_cli.data.samples import Request

_KEPT_CHARACTERS, _PIECE_CHARACTERS = 4_000_000, 50_000
_CHARACTERS_PER_TOKEN = 16  # far more than any text has
_OBJECT_CHARACTERS = 100
# Of what is kept, how much is read of a source that may be endless.
_READ_OF_ENDLESS = 8
_WORD_GAP, _GAP_REACH = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"), 2000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True, slots=True)
class Piece:
    """A document, or a part of a long text."""

    number: int
    document: Document
    continues: bool
    """Whether it goes on from the piece with the number before."""


def cut(texts: Iterable[str], size: int = _PIECE_CHARACTERS) -> Iterator[str]:
    """The joined `texts` in pieces of about `size`, cut before a space between words, where no token spans."""
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > size + _GAP_REACH:
            gap = _WORD_GAP.search(rest, start + size, start + size + _GAP_REACH)
            yield rest[start : (start := gap.start() if gap else start + size)]
        rest = rest[start:]
    yield from [rest] if rest else []


def piece_size(seq_len: int) -> int:
    return max(_PIECE_CHARACTERS, _CHARACTERS_PER_TOKEN * seq_len)


def pieces_of(documents: Iterable[Document], size: int) -> Iterator[Piece]:
    numbers = itertools.count()
    for each in documents:
        if isinstance(each.content, str) and len(each.content) > size:
            for index, text in enumerate(cut([each.content], size)):
                yield Piece(next(numbers), replace(each, content=text), index > 0)
        else:
            yield Piece(next(numbers), each, False)


def select(pieces: Iterable[Piece], request: Request, seq_len: int, is_endless: bool) -> tuple[list[Piece], float]:
    """All the pieces if they are few, or else a draw from across them; in order, and with their share of the whole."""
    fewest = request.samples + request.spare
    room, chance = max(_KEPT_CHARACTERS, _CHARACTERS_PER_TOKEN * request.samples * seq_len), random.Random(request.seed)
    kept: list[tuple[float, int, int, Piece]] = []
    held = total = 0
    lowest = -1.0
    for piece in pieces:
        document = piece.document
        text = document.content if isinstance(document.content, str) else str((document.content, document.options))
        size = len(text) + len(document.second or "") + _OBJECT_CHARACTERS
        size += sum(len(each.source) for each in document.pictures if isinstance(each.source, bytes))
        # Multiples of the golden ratio are as evenly spread as any sequence can be, wherever it ends.
        priority, total = piece.number * _GOLDEN_RATIO % 1 if request.seed is None else chance.random(), total + size
        if priority > lowest:
            heapq.heappush(kept, (priority, piece.number, size, piece))
            held += size
        while held > room and len(kept) > fewest:
            lowest, _, size, _ = heapq.heappop(kept)
            held -= size
        if is_endless and total > _READ_OF_ENDLESS * room and len(kept) >= fewest:
            break
    in_order = [entry[-1] for entry in sorted(kept, key=lambda entry: entry[1])]
    return in_order, held / total if lowest >= 0 else 1.0
