"""Tables of words with a tag for each, as CoNLL's named entities are published."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.text import folded
from ptq_cli.data.chats import unquoted
from ptq_cli.data.documents import Document, RowCount
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample, Truth
from ptq_cli.data.selection import Piece, select
from ptq_cli.data.tables import read_rows

_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "label")


def has_tagged_words(path: Path, reader: Reader) -> bool:
    return reader.is_tagger and isinstance(next(_rows([path]), (None, None))[0], list)


def _rows(files: Iterable[Path]) -> Iterator[tuple[object, object]]:
    for row in (row for path in files for row in read_rows(path, (*_WORDS, "text"), _TAGS)):
        cells = {folded(name): unquoted(each) for name, each in row.items()}
        words, tags = (next((cells[name] for name in names if name in cells), None) for names in (_WORDS, _TAGS))
        yield words, tags


def tagged_dataset(named: Dataset, files: Iterable[Path], request: Request, reader: Reader) -> Dataset:
    seq_len, count = reader.seq_len(request.seq_len), RowCount(named.name)
    kept, _ = select(_pieces(files, count), request, seq_len, named.is_from_hub)
    if not kept:
        raise count.none_usable()
    documents = [piece.document for piece in kept]
    tags = {tag for each in documents if isinstance(each.label, list) for tag in each.label}
    if request.seed is None and (unknown := sorted(repr(tag) for tag in tags if reader.class_of(tag) is None)):
        own = listing(reader.config.id2label.values(), 12)
        raise InputError(f"{named.name} has the tags {listing(unknown)}, which are not the model's: {own}.")
    notes = ["Tags that are numbers are taken in the order of the model's id2label."] * any(
        type(x) is int for x in tags
    )
    chosen = request.draw_apart(documents, (len(each.content) for each in documents))
    drawn, spare = ([_sample(each, seq_len, reader) for each in some] for some in chosen)
    named = replace(named, rows=count.read, rows_skipped=count.skipped, notes=notes + count.sentences(), is_text=True)
    return replace(named, samples=drawn, held_back=spare, seq_len=seq_len)


def _pieces(files: Iterable[Path], count: RowCount) -> Iterator[Piece]:
    for words, tags in _rows(files):
        count.read += 1
        if not (isinstance(words, list) and words and all(isinstance(each, str) and each.strip() for each in words)):
            count.skip(count.read, "has no list of words")
        elif tags is not None and not (isinstance(tags, list) and len(tags) == len(words)):
            count.skip(count.read, "has not as many tags as words")
        else:
            own = tags and [each if isinstance(each, int) else str(each) for each in tags]
            yield Piece(count.read, Document([{"word": each} for each in words], own, count.read), False)


def _sample(document: Document, seq_len: int, reader: Reader) -> Sample:
    """A word is tagged at its first token."""
    words = [each["word"] for each in document.content if isinstance(each, dict)]
    encoded = reader.tokenizer(words, is_split_into_words=True, truncation=True, max_length=seq_len)
    starts = {word: at for at, word in reversed(list(enumerate(encoded.word_ids()))) if word is not None}
    tokens = torch.tensor(encoded.input_ids)
    labels = torch.full_like(tokens, -1)
    for word, at in starts.items() if isinstance(document.label, list) else ():
        labels[at] = reader.label_of(document.label[word])  # type: ignore[index]
    return Sample({"input_ids": tokens}, labels, truth=Truth(word_starts=tuple(sorted(starts.values()))))
