"""Text files and tables, as documents with optional labels."""

import codecs
import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptq_cli.errors import InputError, listing

TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")

_TEXT_COLUMNS = ("text", "messages", "conversations", "conversation", "content", "sentence", "document", "prompt")
_LABEL_COLUMNS = ("label", "labels")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_BYTE_ORDER_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))

Row = dict[str, Any]


@dataclass(frozen=True)
class Document:
    content: str | list[dict[str, Any]]
    """Text, or the messages of a chat."""
    label: object = None


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        cause = "binary data" if b"\0" in raw else "in another encoding"
        raise InputError(f"{path}, line {line}, is not UTF-8: it seems to be {cause}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_documents(path: Path, column: str | None) -> list[Document]:
    rows = _rows(path)
    if not rows:
        raise InputError(f"{path} is empty: it has no rows.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    known = {name.strip().lower(): name for name in names}
    if column is not None:
        chosen = column if column in names else known.get(column.lower())
    else:
        chosen = next((known[name] for name in _TEXT_COLUMNS if name in known), None)
    if chosen is None:
        wanted = f"column {column!r}" if column else "text column"
        raise InputError(
            f"{path} has no {wanted}. Its columns are {listing(map(repr, names), 12)}; name one with --column."
        )
    label = next((known[name] for name in _LABEL_COLUMNS if name in known), "")
    documents = [
        Document(content, row.get(label))
        for number, row in enumerate(rows, start=1)
        if (content := _content(row.get(chosen), f"{path}, row {number}: {chosen!r}"))
    ]
    if not documents:
        raise InputError(f"The column {chosen!r} of {path} is empty.")
    return documents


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


def _rows(path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _delimited_rows(path, text, is_tsv=suffix == ".tsv")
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


def _delimited_rows(path: Path, text: str, is_tsv: bool) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first = text.lstrip().partition("\n")[0]
    delimiter = "\t" if is_tsv else max(",;\t", key=first.count)
    problem = ""
    # Many tab-separated files, such as GLUE's, hold quotation marks that quote nothing.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if is_tsv else (csv.QUOTE_MINIMAL,):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
        try:
            lines = (cells for cells in reader if any(cell.strip() for cell in cells))
            header: list[str] = next(lines, [])
            return [dict(zip(header, cells, strict=True)) for cells in lines]
        except (csv.Error, ValueError) as error:
            cause = error if isinstance(error, csv.Error) else "it has more or fewer fields than the header"
            problem = f"{path}, line {reader.line_num}, is not a valid row: {cause}."
    raise InputError(problem)


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        rows: list[Row] = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
    return rows
