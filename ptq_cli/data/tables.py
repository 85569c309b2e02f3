"""The rows of a table, one at a time."""

import contextlib
import csv
import itertools
import json
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, message_of
from ptq_cli.base.text import folded
from ptq_cli.data.chats import is_chat
from ptq_cli.data.files import format_of, read_text

TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 5
_PARQUET_ROWS = 256
_LONGEST_CELL = 2**31 - 1

Row = dict[str, Any]

UNREAD = object()
"""In a row, the value of a column that was not asked for and would have been costly to read."""


def read_rows(path: Path, columns: Sequence[str], also: Sequence[str] = ()) -> Iterator[Row]:
    """Yields each row by its columns' names. A header is known by having one of the `columns`, folded.

    Only those and the ones in `also` are sure to be read.
    """
    suffix = format_of(path)
    if suffix == ".parquet":
        return _parquet_rows(path, {*columns, *also})
    if suffix in (".csv", ".tsv"):
        return _delimited_rows(path, columns, is_tsv=suffix == ".tsv")
    items = _json_lines(path) if suffix == ".jsonl" or _has_json_lines(path) else _json_items(path)
    return (item if isinstance(item, dict) else {"text": item} for item in items)


def _json_lines(path: Path) -> Iterator[Any]:
    # Not pyarrow's reader, which needs one type for each field, and a message's content is text, a list or null.
    for number, line in enumerate(read_text(path, by_line=True), start=1):
        if not line.isspace():
            yield _parsed(line, path, number)


def _has_json_lines(path: Path) -> bool:
    """Whether a whole value on the first line is followed by more, as in C4's .json files."""
    lines = list(itertools.islice((line for line in read_text(path, by_line=True) if not line.isspace()), 2))
    with contextlib.suppress(InputError):
        return len(lines) == 2 and _parsed(lines[0], path, 1) is not None
    return False


def _parsed(text: str, path: Path, line: int | None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        number = line or getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {number}, is not valid JSON: {getattr(error, 'msg', error)}.") from None


def _json_items(path: Path) -> list[Any]:
    """The rows of one JSON value: a list of them, a single one, or a table in any form that pandas writes."""
    whole = _parsed("".join(read_text(path)), path, None)
    if isinstance(whole, list):
        return [whole] if is_chat(whole) else whole
    if not isinstance(whole, dict) or any(map(is_chat, whole.values())):
        return [whole]
    match whole:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if whole and all(isinstance(value, dict) for value in whole.values()):
        if all(key.isdigit() for key in whole):
            return list(whole.values())
        indices = dict.fromkeys(index for column in whole.values() for index in column)
        return [{name: column.get(index) for name, column in whole.items()} for index in indices]
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    if len(lists) == 1 and all(isinstance(row, dict) for row in next(iter(lists.values()))):
        return next(iter(lists.values()))
    if len({len(values) for values in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [whole]


def _delimited_rows(path: Path, columns: Sequence[str], is_tsv: bool) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    start, delimiter = _find_header(read_text(path, by_line=True), columns, is_tsv)

    def lines() -> Iterator[str]:
        return itertools.islice(read_text(path, by_line=True), start, None)

    # Many tab-separated files, such as GLUE's, hold quotation marks that quote nothing. If all lines have as many
    # tabs, each is a row, and a mark must not join it to the next.
    is_by_line = delimiter == "\t" and len({line.count("\t") for line in lines() if not line.isspace()}) == 1
    reader = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=True)
    filled = (cells for cells in (map(_cells, lines()) if is_by_line else reader) if any(map(str.strip, cells)))
    try:
        header: list[str] = next(filled, [])
        if twice := [name for name in header if folded(name) in columns and header.count(name) > 1]:
            raise InputError(f"{path}, line {start + 1}, names the column {twice[0]!r} twice. Rename one.")
        yield from (_row(header, cells) for cells in filled)
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}, is not a valid row: {error}.") from None


def _cells(line: str) -> list[str]:
    cells = line.rstrip("\n").split("\t")
    return [each[1:-1].replace('""', '"') if _is_quoted(each) else each for each in cells]


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _find_header(lines: Iterable[str], columns: Sequence[str], is_tsv: bool) -> tuple[int, str]:
    """The header's line number and delimiter. Before it, a spreadsheet may have put titles and `sep=;`."""
    # Not csv.Sniffer, which fails on a table of one column, and pyarrow skips only a known number of titles.
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{_DELIMITERS}" \n'))
    firsts = dict(itertools.islice(filled, _MOST_TITLE_ROWS + 1)) or {0: ""}
    for count, (start, line) in enumerate(firsts.items()):
        delimiter = max("\t" + _DELIMITERS if is_tsv else _DELIMITERS, key=line.count)
        rows = [next(csv.reader([each], delimiter=delimiter, skipinitialspace=True)) for each in firsts.values()]
        *titles, header = ([folded(cell) for cell in row if cell.strip()] for row in rows[: count + 1])
        # A word in a row of data could pass for a column's name, so the lines before have to look like titles.
        if set(header) & set(columns) and all(len(title) < 2 for title in titles):
            return start, delimiter
    return min(firsts), "\t" if is_tsv else max(_DELIMITERS, key=firsts[min(firsts)].count)


def _row(header: list[str], cells: list[str]) -> Row:
    """A line's cells by column name. Spreadsheets add and drop empty fields at the end of a line."""
    if any(cell.strip() for cell in cells[len(header) :]) or any(name.strip() for name in header[len(cells) :]):
        raise csv.Error("it has more or fewer fields than the header")
    return dict(zip(header, cells, strict=False))


def _parquet_rows(path: Path, columns: Container[str]) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            unread = dict.fromkeys(file.schema_arrow.names, UNREAD)
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[name for name in unread if folded(name) in columns]):
                for row in batch.to_pylist():
                    yield unread | {name: _without_nulls(each) for name, each in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {message_of(error)}.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
