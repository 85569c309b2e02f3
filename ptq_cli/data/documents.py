"""From a table's rows to documents: texts and chats. Every row is used, or counted with a reason."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.text import folded
from ptq_cli.data.chats import Message, UnusableRowError, has_picture, is_chat, messages_in, objects_in, unquoted
from ptq_cli.data.pictures import ASK_FOR_A_CAPTION, COLUMNS, Picture, with_pictures
from ptq_cli.data.tables import Row, read_rows

_CHATS = ("messages", "conversations", "conversation")
_WHOLE = ("text", *_CHATS, "content", "sentence", "document")
_PROMPTS = ("prompt", "instruction", "question", "input")
_REPLIES = ("completion", "response", "output", "answer", "chosen")
_CONTEXTS = ("input", "context")
LABELS = ("label", "labels")
_OPTIONS = ("tools", "documents", "chat_template_kwargs")
_NAMED_ROWS, _MOST_COLUMNS = 3, 100


@dataclass(frozen=True, slots=True)
class Document:
    content: str | list[Message]
    """Text, or the messages of a chat."""
    label: object = None
    row: int = 0
    options: dict[str, Any] | None = None
    """What the chat template takes beside the messages, such as tools."""
    is_exchange: bool = False
    """Whether the chat is a prompt and its reply, which a model without a chat template reads as one text."""
    second: str | None = None
    """The other text of a pair."""
    pictures: tuple[Picture, ...] = ()


@dataclass
class RowCount:
    """The rows that were read, and what of them was of no use."""

    name: str
    read: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    """How many, by half a sentence on why."""
    _firsts: dict[str, list[int]] = field(default_factory=dict)
    _unused: dict[str, int] = field(default_factory=dict)
    _partly: dict[str, tuple[int, int]] = field(default_factory=dict)

    def skip(self, row: int, reason: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if self.skipped[reason] <= _NAMED_ROWS:
            self._firsts.setdefault(reason, []).append(row)

    def pass_over(self, columns: Iterable[str]) -> None:
        """Counts columns that hold something in a row which is used without them."""
        for each in columns:
            if each in self._unused or len(self._unused) < _MOST_COLUMNS:
                self._unused[each] = self._unused.get(each, 0) + 1

    def use_partly(self, row: int, loss: str) -> None:
        """`loss` is the start of a sentence, which goes on with "of 3 rows"."""
        first, count = self._partly.get(loss, (row, 0))
        self._partly[loss] = min(first, row), count + 1

    def sentences(self) -> list[str]:
        sentences = []
        for reason, (first, *others) in self._firsts.items():
            rest = self.skipped[reason] - 1 - len(others)
            more = ", ".join(f"row {row}" for row in others) + (f" and {rest:,} more" if rest else "")
            also = f" So too {more}." if more else ""
            sentences.append(f"In {self.name}, row {first} {reason}, and is left out.{also}")
        for loss, (first, count) in self._partly.items():
            sentences.append(f"{loss} of " + (f"{count:,} rows, from row {first}." if count > 1 else f"row {first}."))
        usable = self.read - sum(self.skipped.values())
        unused = [repr(key) + f" in {count:,} of the rows" * (count < usable) for key, count in self._unused.items()]
        if unused and usable:
            sentences.append(f"Columns of {self.name} that are not used: {listing(unused, 12)}.")
        return sentences

    def none_usable(self) -> InputError:
        return InputError(f"No row can be used. {' '.join(self.sentences()[:2])}")


def read_documents(files: Iterable[Path], column: str | None, count: RowCount, sees: bool) -> Iterator[Document]:
    """Yields a document for each usable row. Raises InputError at the end if no row had a column to read."""
    wanted = (folded(column),) if column else (*_WHOLE, *_PROMPTS, *_REPLIES, *["caption"] * sees)
    names: dict[str, None] = {}
    for path in files:
        for row in read_rows(path, wanted, (*_CONTEXTS, *LABELS, *_OPTIONS, "system", *COLUMNS * sees)):
            count.read += 1
            names |= dict.fromkeys(row) if len(names) < _MOST_COLUMNS else {}
            keys = _folded_names(tuple(row), count.name, column)
            rest = {key: row[own] for key, own in keys.items() if not is_empty(row[own])}
            try:
                shown = next((rest.pop(each) for each in COLUMNS * sees if each in rest), None)
                is_captioned = shown is not None and "caption" in rest and rest.keys().isdisjoint(wanted[:-1])
                document = _document(rest, folded(column) if column else "caption" * is_captioned, count.read)
                document = _with_pictures(document, shown, path, sees)
            except UnusableRowError as reason:
                count.skip(count.read, str(reason))
                continue
            count.pass_over(each for each in row if each.strip() and folded(each) in rest)
            yield document
    if not count.read:
        raise InputError(f"{count.name} is empty: it has no rows.")
    if not any(folded(each) in wanted for each in names) and count.read == sum(count.skipped.values()):
        lacking, columns = f"column {column!r}" if column else "text column", listing(map(repr, names), 12)
        raise InputError(f"{count.name} has no {lacking}. Its columns are {columns}; name one with --column.")


def _with_pictures(document: Document, column: object, table: Path, sees: bool) -> Document:
    content = document.content
    if column is None and (isinstance(content, str) or not any(map(has_picture, content))):
        return document
    if not sees:
        raise UnusableRowError("has a picture, which this model cannot see")
    chat = [ASK_FOR_A_CAPTION, *_turns(content, "assistant")] if isinstance(content, str) else content
    messages, pictures = with_pictures(chat, column, table, document.row)
    return replace(document, content=messages, pictures=pictures)


@lru_cache(64)
def _folded_names(names: tuple[str, ...], name: str, column: str | None) -> dict[str, str]:
    keys = {folded(each): each for each in names}
    for key in (folded(column),) if column else _WHOLE:
        if len(spellings := [each for each in names if folded(each) == key]) > 1 and column not in spellings:
            raise InputError(f"{name} has the columns {listing(map(repr, spellings))}. Name one exactly with --column.")
    return keys | ({folded(column): column} if column and column in names else {})


def is_empty(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _document(row: Row, column: str | None, number: int) -> Document:
    """Takes the columns that it uses out of `row`."""

    def take(names: Iterable[str]) -> str | list[Message] | None:
        return next((_value(row.pop(each), each) for each in names if each in row), None)

    label = next((row.pop(each) for each in LABELS if each in row and each != column), None)
    if (asked := take([column] if column else _WHOLE)) is not None:
        # Preference data ends a chat with the user, and has the replies beside it.
        is_open = not column and isinstance(asked, list) and asked[-1]["role"] in ("user", "tool")
        answer = take(sorted(_REPLIES, key="chosen".__ne__)) if is_open else None
    elif not column:
        asked, answer = take(_PROMPTS), take(_REPLIES)
        contexts = (each for each in _CONTEXTS if isinstance(row.get(each), str | int | float))
        if isinstance(asked, str) and (context := take(contexts)) is not None:
            asked = f"{asked}\n\n{context}"
    else:
        answer = None
    if asked is not None and answer is not None:
        messages = _joined(_turns(asked, "user"), _turns(answer, "assistant"))
    elif (content := asked or answer) is None:
        raise UnusableRowError("has no text")
    elif isinstance(content, str):
        return Document(content, label, number)
    else:
        messages = content
    is_exchange = isinstance(asked, str) and len(messages) == 2
    if isinstance(row.get("system"), str) and messages[0]["role"] != "system":
        messages = _turns(row.pop("system"), "system") + messages
    return Document(messages, label, number, _options(row), is_exchange)


def _joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    if reply[0]["role"] not in ("system", "user"):
        return prompt + reply
    # Some preference data repeats the prompt, or the end of it, at the start of the reply.
    return prompt[: prompt.index(reply[0])] + reply if reply[0] in prompt else reply


def _options(row: Row) -> dict[str, Any]:
    *lists, others = _OPTIONS
    options = unquoted(row.pop(others)) if isinstance(unquoted(row.get(others)), dict) else {}
    return {**options, **{key: found for key in lists if key in row and (found := objects_in(row.pop(key), key))}}


def _value(value: object, column: str) -> str | list[Message]:
    # A reply may be JSON itself, so only a chat is taken out of one.
    if column in _CHATS or (column not in _WHOLE and (is_chat(inner := unquoted(value)) or is_chat([inner]))):
        value = unquoted(value)
    if isinstance(value, str | int | float):
        return str(value).encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    if not (messages := messages_in(value)):
        raise UnusableRowError("has no text")
    return messages


def _turns(content: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
