"""From a table's rows to documents: texts and chats. Every row is used, or counted with a reason."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.text import folded
from ptq_cli.data.chats import Message, UnusableRowError, messages_in, tools_in, unquoted
from ptq_cli.data.tables import Row, read_rows

_CHATS = ("messages", "conversations", "conversation")
_WHOLE = ("text", *_CHATS, "content", "sentence", "document")
_PROMPTS = ("prompt", "instruction", "question", "input")
_REPLIES = ("completion", "response", "output", "answer", "chosen")
_CONTEXTS = ("input", "context")
_LABELS = ("label", "labels")
_NAMED_ROWS, _MOST_COLUMNS = 3, 100


@dataclass(frozen=True, slots=True)
class Document:
    content: str | list[Message]
    """Text, or the messages of a chat."""
    label: object = None
    row: int = 0
    tools: list[Message] | None = None
    is_exchange: bool = False
    """Whether the chat is a prompt and its reply, which a model without a chat template reads as one text."""
    second: str | None = None
    """The other text of a pair."""


@dataclass
class RowCount:
    """The rows that were read, and those among them that were of no use."""

    read: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    """How many, by half a sentence on why."""
    _firsts: dict[str, list[int]] = field(default_factory=dict)

    def skip(self, row: int, reason: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if self.skipped[reason] <= _NAMED_ROWS:
            self._firsts.setdefault(reason, []).append(row)

    def sentences(self, name: str) -> list[str]:
        sentences = []
        for reason, (first, *others) in self._firsts.items():
            rest = self.skipped[reason] - 1 - len(others)
            more = ", ".join(f"row {row}" for row in others) + (f" and {rest:,} more" if rest else "")
            sentences.append(
                f"In {name}, row {first} {reason}, and is left out." + (f" So too {more}." if more else "")
            )
        return sentences


def read_documents(files: Iterable[Path], name: str, column: str | None, count: RowCount) -> Iterator[Document]:
    """Yields a document for each usable row. Raises InputError at the end if no row had a column to read."""
    wanted = (folded(column),) if column else (*_WHOLE, *_PROMPTS, *_REPLIES)
    names: dict[str, None] = {}
    for path in files:
        for row in read_rows(path, wanted):
            count.read += 1
            names |= dict.fromkeys(row) if len(names) < _MOST_COLUMNS else {}
            try:
                yield _document(_by_folded_name(row, name, column), column and folded(column), count.read)
            except UnusableRowError as reason:
                count.skip(count.read, str(reason))
    if not count.read:
        raise InputError(f"{name} is empty: it has no rows.")
    if not any(folded(each) in wanted for each in names) and count.read == sum(count.skipped.values()):
        lacking, columns = f"column {column!r}" if column else "text column", listing(map(repr, names), 12)
        raise InputError(f"{name} has no {lacking}. Its columns are {columns}; name one with --column.")


def _by_folded_name(row: Row, name: str, column: str | None) -> Row:
    keys = _folded_names(tuple(row), name, column)
    return {key: row[own] for key, own in keys.items() if not _is_empty(row[own])}


@lru_cache(64)
def _folded_names(names: tuple[str, ...], name: str, column: str | None) -> dict[str, str]:
    keys = {folded(each): each for each in names}
    for key in (folded(column),) if column else _WHOLE:
        if len(spellings := [each for each in names if folded(each) == key]) > 1 and column not in spellings:
            raise InputError(f"{name} has the columns {listing(map(repr, spellings))}. Name one exactly with --column.")
    return keys | ({folded(column): column} if column and column in names else {})


def _is_empty(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _document(row: Row, column: str | None, number: int) -> Document:
    def first(names: Iterable[str]) -> str | None:
        return next((each for each in names if each in row), None)

    label, whole = row.get(first(_LABELS) or ""), first([column] if column else _WHOLE)
    prompt, reply = (None, None) if column or whole else (first(_PROMPTS), first(_REPLIES))
    if prompt and reply:
        context = first(each for each in _CONTEXTS if each != prompt)
        asked, answer = _value(row, prompt), _turns(_value(row, reply), "assistant")
        asked = f"{asked}\n\n{_value(row, context)}" if context and isinstance(asked, str) else asked
        # Some preference data repeats the prompt at the start of the reply.
        messages = answer if answer[0]["role"] in ("system", "user") else _turns(asked, "user") + answer
        is_exchange = isinstance(asked, str) and len(messages) == 2
    elif (key := whole or prompt or reply) is None:
        raise UnusableRowError("has no text")
    elif isinstance(content := _value(row, key), str):
        return Document(content, label, number)
    else:
        messages, is_exchange = content, False
    if isinstance(system := row.get("system"), str) and messages[0]["role"] != "system":
        messages = _turns(system, "system") + messages
    return Document(messages, label, number, tools_in(row.get("tools")), is_exchange)


def _value(row: Row, key: str) -> str | list[Message]:
    value = unquoted(row[key]) if key in _CHATS else row[key]
    if isinstance(value, str | int | float):
        return str(value).encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    if not (messages := messages_in(value)):
        raise UnusableRowError("has no text")
    return messages


def _turns(content: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
