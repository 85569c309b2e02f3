"""Tables with two texts in a row: a query and a passage, two sentences, or a source and its target."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from ptq_cli.base.text import folded
from ptq_cli.data.documents import LABELS, Document, RowCount, is_empty
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample, Truth
from ptq_cli.data.selection import Piece, piece_size, select
from ptq_cli.data.tables import Row, read_rows
from ptq_cli.models.usage import encoder_class

_QUERIES = ("query", "question", "anchor", "sentence")
_PASSAGES = ("passage", "document", "positive", "answer", "context", "sentence", "text")
_SOURCES = ("source", "src", "input", "inputs", "input_text", "source_text", "prompt", "question", "article", "text")
_TARGETS = ("target", "tgt", "output", "targets", "target_text", "completion", "answer", "summary", "highlights")
_SIDE_BY_SIDE = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *(("text", "text_pair"), ("text_a", "text_b"), ("premise", "hypothesis")),
    *((first, second) for first, second in product(_QUERIES, _PASSAGES) if first != second),
)
_IN_TURN = tuple(product((*_SOURCES, "document", "dialogue"), _TARGETS))
_TRANSLATION = "translation"
_GRADES = (*LABELS, "relevance", "score")

Columns = tuple[str, str]


def paired_columns(path: Path, column: str | None, reader: Reader) -> Columns | None:
    """The two columns to read, by `--column A,B` or by their usual names. None for a table of single texts."""
    if reader.is_causal or reader.main_input != "input_ids":
        return None
    known = _IN_TURN if reader.is_language_model else _SIDE_BY_SIDE
    asked = [(folded(column.partition(",")[0]), folded(column.partition(",")[2]))] if column else known
    wanted = [*(name for pair in asked for name in pair), *([folded(column)] if column else ["text", "content"])]
    first = _flat(next(iter(read_rows(path, wanted, [_TRANSLATION])), {}))
    if not column and reader.is_language_model and len(languages := _languages(first)) == 2:
        return languages[0], languages[1]
    texts = {name for name, value in first.items() if not isinstance(value, list | dict)}
    return next((pair for pair in asked if texts.issuperset(pair)), None)


def pair_dataset(named: Dataset, files: Iterable[Path], columns: Columns, request: Request, reader: Reader) -> Dataset:
    """`named` with samples drawn from the pairs in `files`."""
    seq_len, count = reader.seq_len(request.seq_len), RowCount(named.name)
    kept, _ = select(_pieces(files, columns, piece_size(seq_len), count), request, seq_len, named.is_from_hub)
    if not kept:
        raise count.none_usable()
    documents = [piece.document for piece in kept]
    if encoder_class(reader.folder) == "SentenceTransformer":  # which reads each text by itself
        whole = request.draw(documents, -(-request.samples // 2)) if request.seed is None else documents
        request = replace(request, samples=2 * len(whole)) if request.seed is None else request
        documents = [half for each in whole for half in _apart(each, columns[0] in _QUERIES[:3])]
    lengths = (_sample(each, seq_len, reader).tokens for each in request.draw(documents))
    chosen, others = request.draw_apart(documents, lengths)
    drawn, spare = ([_sample(each, seq_len, reader) for each in some] for some in (chosen, others))
    for row in {each.row for each, sample in zip(chosen, drawn, strict=True) if _is_cut(each, sample, seq_len, reader)}:
        count.use_partly(row, f"A sequence length of {seq_len} cuts off the end")
    notes = [*named.notes, *count.sentences()]
    if request.seed is None and encoder_class(reader.folder) != "SentenceTransformer" and not reader.is_reranker:
        notes += reader.notes_on_labels(each.label for each in chosen)
    named = replace(named, rows=count.read, rows_skipped=count.skipped, notes=notes, is_text=True)
    return replace(named, samples=drawn, held_back=spare, seq_len=seq_len)


def _apart(pair: Document, is_retrieval: bool) -> Iterator[Document]:
    """The two texts. The label of each is what retrieval needs to know of it."""
    query, relevance = str(pair.content), _number(pair.label)
    yield Document(query, Truth(query, is_query=True) if is_retrieval else None, pair.row)
    yield Document(
        pair.second or "", Truth(query, 1 if relevance is None else relevance) if is_retrieval else None, pair.row
    )


def _number(label: object) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return value if math.isfinite(value := float(label)) else None  # type: ignore[arg-type]
    return None


def _flat(row: Row) -> Row:
    """By folded names, with each language of a translation as a column."""
    row = {folded(name): value for name, value in row.items()}
    inner = row.get(_TRANSLATION)
    return row | ({folded(name): text for name, text in inner.items()} if isinstance(inner, dict) else {})


def _languages(row: Row) -> list[str]:
    return list(map(folded, inner)) if isinstance(inner := row.get(_TRANSLATION), dict) else []


def _pieces(files: Iterable[Path], columns: Columns, size: int, count: RowCount) -> Iterator[Piece]:
    for row in (_flat(row) for path in files for row in read_rows(path, columns, (*_GRADES, _TRANSLATION))):
        count.read += 1
        if lacking := [name for name in columns if not isinstance(row.get(name), str) or not row[name].strip()]:
            count.skip(count.read, f"has no text in {lacking[0]!r}")
            continue
        used = (*columns, *_GRADES, _TRANSLATION, "")
        count.pass_over(name for name, each in row.items() if name not in used and not is_empty(each))
        first, second = (row[name][:size].encode(errors="replace").decode() for name in columns)
        label = next((row[name] for name in _GRADES if name in row), None)
        yield Piece(count.read, Document(first, label, count.read, second=second), False)


def _is_cut(document: Document, sample: Sample, seq_len: int, reader: Reader) -> bool:
    is_full = any(len(each) == seq_len for each in sample.inputs.values())
    return is_full and _sample(document, seq_len + 1, reader).tokens > sample.tokens


def _sample(document: Document, seq_len: int, reader: Reader) -> Sample:
    cut = {"truncation": True, "max_length": seq_len}
    if reader.is_language_model:
        targets = reader.tokenizer(text_target=document.second, **cut).input_ids
        inputs = {"input_ids": reader.tokenizer(document.content, **cut).input_ids}
        inputs["decoder_input_ids"] = [reader.decoder_start, *targets[:-1]]
        return Sample({name: torch.tensor(each) for name, each in inputs.items()}, torch.tensor(targets))
    encoded = reader.tokenizer(document.content, document.second, **cut)
    has_types = getattr(reader.text_config, "type_vocab_size", 0) > 1
    inputs = {name: encoded[name] for name in ("input_ids", "token_type_ids")[: 1 + has_types] if name in encoded}
    tensors = {name: torch.tensor(each) for name, each in inputs.items()}
    if reader.is_reranker:
        return Sample(tensors, truth=Truth(str(document.content), _number(document.label)))
    if isinstance(document.label, Truth):
        return Sample(tensors, truth=document.label)
    return Sample(tensors, reader.label_of(document.label))
