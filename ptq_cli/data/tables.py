"""Text files and tables, as documents with optional labels."""

import csv
import io
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, listing, message_of
from ptq_cli.base.text import decoded, folded

TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")

_TEXT_COLUMNS = ("text", "messages", "conversations", "conversation", "content", "sentence", "document", "prompt")
_LABEL_COLUMNS = ("label", "labels")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 5

Row = dict[str, Any]


@dataclass(frozen=True)
class Document:
    content: str | list[dict[str, Any]]
    """Text, or the messages of a chat."""
    label: object = None


def read_text(path: Path) -> str:
    if not (text := decoded(path.read_bytes(), path)).strip():
        raise InputError(f"{path} is empty.")
    return text


def read_documents(path: Path, column: str | None) -> list[Document]:
    wanted = _TEXT_COLUMNS if column is None else (folded(column),)
    if not (rows := _rows(path, wanted)):
        raise InputError(f"{path} is empty: it has no rows.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    known = {folded(name) for name in names}
    chosen = next((name for name in wanted if name in known), None)
    if chosen is None:
        lacking, columns = f"column {column!r}" if column else "text column", listing(map(repr, names), 12)
        raise InputError(f"{path} has no {lacking}. Its columns are {columns}; name one with --column.")
    spellings = [name for name in names if folded(name) == chosen]
    if any(sum(name in row for name in spellings) > 1 for row in rows):
        if column not in spellings:
            raise InputError(f"{path} has the columns {listing(map(repr, spellings))}. Name one exactly with --column.")
        spellings = [column]
    label = next((name for name in _LABEL_COLUMNS if name in known), None)
    labels = [name for name in names if folded(name) == label]
    documents = [
        Document(content, _field(row, labels))
        for number, row in enumerate(rows, start=1)
        if (content := _content(_field(row, spellings), f"{path}, row {number}: {spellings[0]!r}"))
    ]
    if not documents:
        raise InputError(f"The column {spellings[0]!r} of {path} is empty.")
    return documents


def _field(row: Row, spellings: list[str]) -> object:
    return next((row[name] for name in spellings if name in row), None)


def _content(value: object, where: str) -> str | list[dict[str, Any]] | None:
    if value is None:
        return None
    if isinstance(value, str):
        return value.encode(errors="replace").decode() if value.strip() else None  # JSON can hold half a surrogate pair
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        if all("role" in message for message in value):
            return value
        if all("from" in message and "value" in message for message in value):
            return [{"role": _SPEAKERS.get(m["from"], m["from"]), "content": m["value"]} for m in value]
    raise InputError(f"{where} is neither text nor a list of messages with a role and content.")


def _rows(path: Path, wanted: Sequence[str]) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _delimited_rows(path, text, wanted, is_tsv=suffix == ".tsv")
    items = _json_items(path, text, by_line=suffix == ".jsonl")
    return [item if isinstance(item, dict) else {"text": item} for item in items]


def _json_items(path: Path, text: str, by_line: bool) -> list[Any]:
    items = []
    for number, piece in enumerate(text.split("\n") if by_line else [text], start=1):
        try:
            items += [json.loads(piece)] if piece.strip() else []
        except (ValueError, RecursionError) as error:
            if not by_line and "Extra data" in str(error):
                return _json_items(path, text, by_line=True)
            line = number if by_line else getattr(error, "lineno", 1)
            raise InputError(f"{path}, line {line}, is not valid JSON: {getattr(error, 'msg', error)}.") from None
    if by_line:
        return items
    whole = items[0]
    if isinstance(whole, dict) and "messages" not in whole:
        # Either one list of rows under some key, or a list for each column.
        lists = {key: value for key, value in whole.items() if isinstance(value, list)}
        if len(lists) == 1 and all(isinstance(row, dict) and "role" not in row for row in next(iter(lists.values()))):
            return next(iter(lists.values()))
        if len({len(values) for values in lists.values()}) == 1:
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return whole if isinstance(whole, list) else [whole]


def _delimited_rows(path: Path, text: str, wanted: Sequence[str], is_tsv: bool) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(lines, wanted, is_tsv)
    problem = ""
    # Many tab-separated files, such as GLUE's, hold quotation marks that quote nothing.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
        reader = csv.reader(lines[start:], delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
        try:
            filled = (cells for cells in reader if any(cell.strip() for cell in cells))
            header: list[str] = next(filled, [])
            if twice := [name for name in header if folded(name) in wanted and header.count(name) > 1]:
                raise InputError(f"{path}, line {start + 1}, names the column {twice[0]!r} twice. Rename one.")
            return [_row(header, cells) for cells in filled]
        except csv.Error as error:
            problem = f"{path}, line {start + reader.line_num}, is not a valid row: {error}."
    raise InputError(problem)


def _find_header(lines: list[str], wanted: Sequence[str], is_tsv: bool) -> tuple[int, str]:
    """The header's line number and delimiter. Before it, a spreadsheet may have put titles and `sep=;`."""
    # Not csv.Sniffer, which fails on a table of one column, and pyarrow skips only a known number of titles.
    filled = (index for index, line in enumerate(lines) if line.strip(f'{_DELIMITERS}" \n'))
    starts = list(itertools.islice(filled, _MOST_TITLE_ROWS + 1)) or [0]
    for count, start in enumerate(starts):
        delimiter = max("\t" + _DELIMITERS if is_tsv else _DELIMITERS, key=lines[start].count)
        rows = [next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True)) for index in starts]
        *titles, header = ([folded(cell) for cell in row if cell.strip()] for row in rows[: count + 1])
        # A word in a row of data could pass for a column's name, so the lines before have to look like titles.
        if set(header) & set(wanted) and all(len(title) < 2 for title in titles):
            return start, delimiter
    return starts[0], "\t" if is_tsv else max(_DELIMITERS, key=lines[starts[0]].count)


def _row(header: list[str], cells: list[str]) -> Row:
    """A line's cells by column name. Spreadsheets add and drop empty fields at the end of a line."""
    if any(cell.strip() for cell in cells[len(header) :]) or any(name.strip() for name in header[len(cells) :]):
        raise csv.Error("it has more or fewer fields than the header")
    return dict(zip(header, cells, strict=False))


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        rows: list[Row] = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {message_of(error)}.") from None
    return rows
