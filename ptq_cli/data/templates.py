"""A chat through the model's template: as it is, or where the template cannot take that, in another form.

Most templates do not refuse a form that they cannot take. They print nothing for it, or Python's repr of it. So each
form is first tried with a marker in place of every text, which shows what gets through.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from ptq_cli.base.errors import is_device_failure, message_of
from ptq_cli.data.chats import CALLS, Message, UnusableRowError, has_picture, is_parts, text_of, unquoted
from ptq_cli.data.reader import Reader

Form = Callable[[Message], Message]

_MARKER = re.compile(r"ptq\d+x")
_ENCODED_TWICE = '\\"ptq'
_REASONING = ("reasoning_content", "reasoning", "thinking")
# What a template may choose its branch by.
_STRUCTURE = ("type", "id", "role")


@dataclass(frozen=True)
class Rendered:
    text: str
    left_out: list[str]
    """What the template has no place for, such as "tools"."""


def rendered(messages: list[Message], options: dict[str, Any], reader: Reader) -> Rendered:
    """`options` are further arguments of `apply_chat_template`. Raises UnusableRowError if no form will do."""
    markers = _Markers()
    probe, probe_options = markers.in_messages(messages), markers.in_options(options)
    tried: list[list[Message]] = []
    found: list[tuple[tuple[int, int], Rendered]] = []
    refusals = []
    for content, calls in product(_CONTENT_FORMS, _CALL_FORMS):
        if (marked := [calls(content(each)) for each in probe]) in tried:
            continue
        tried.append(marked)
        try:
            text = _applied([calls(content(each)) for each in messages], options, reader)
        except UnusableRowError as refusal:
            refusals.append(refusal)
            continue
        try:
            shown = _applied(marked, probe_options, reader)
        except UnusableRowError:  # it reads the texts themselves, and has taken this row's
            return Rendered(text, [])
        lost, garbled = markers.missing_from(shown), shown.count(_ENCODED_TWICE)
        if len(lost) == len(markers.kinds) > 0 or any(_shows_repr(each.get("content"), shown) for each in marked):
            continue
        result = Rendered(text, list(dict.fromkeys(lost)))
        if not lost and not garbled:
            return result
        found.append(((len(lost), garbled), result))
    if not found:
        raise next(iter(refusals), UnusableRowError("does not suit the chat template, which shows no text of it"))
    return min(found, key=lambda each: each[0])[1]


def _applied(messages: list[Message], options: dict[str, Any], reader: Reader) -> str:
    apply, template = reader.tokenizer.apply_chat_template, reader.processor_template
    try:
        text: str = apply(messages, chat_template=template, tokenize=False, **options)
    except Exception as error:  # a template can raise anything
        if is_device_failure(error):
            raise
        raise UnusableRowError(f"does not suit the chat template ({message_of(error)[:200]})") from None
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair


def _shows_repr(content: object, shown: str) -> bool:
    return bool(content) and is_parts(content) and str(content) in shown


class _Markers:
    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        """For each marker, what it stands for."""

    def in_messages(self, messages: list[Message]) -> list[Message]:
        return [{key: self._in_field(each, key) for key in each} for each in messages]

    def in_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Templates show only some fields of a tool or a document, so one of each is marked."""
        marked = dict(options)
        for name, key in (("tools", "name"), ("documents", "text")):
            if options.get(name):
                marked[name] = [self._at(each, key, name) for each in options[name]]
        return marked

    def missing_from(self, shown: str) -> list[str]:
        present = set(_MARKER.findall(shown.lower()))
        return [kind for marker, kind in self.kinds.items() if marker not in present]

    def _in_field(self, message: Message, key: str) -> Any:
        if key in CALLS:
            return self._at(message[key], "arguments", "tool calls")
        kind = "reasoning" if key in _REASONING else f"{message['role'][:20]} messages"
        return self._everywhere(message[key], kind) if key in ("content", *_REASONING) else message[key]

    def _at(self, value: Any, key: str, kind: str) -> Any:
        """Marks what a call, a tool or a document has under `key`."""
        if isinstance(value, list):
            return [self._at(each, key, kind) for each in value]
        if not isinstance(value, dict):
            return value
        if key not in value:
            return value | ({"function": self._at(value["function"], key, kind)} if "function" in value else {})
        marked = self._everywhere(parsed := unquoted(value[key]), kind)
        return value | {key: marked if parsed is value[key] else json.dumps(marked)}

    def _everywhere(self, value: Any, kind: str) -> Any:
        if isinstance(value, list):
            return [self._everywhere(each, kind) for each in value]
        if isinstance(value, dict):
            return {key: each if key in _STRUCTURE else self._everywhere(each, kind) for key, each in value.items()}
        if value is None or not str(value).strip():
            return value
        self.kinds[marker := f"ptq{len(self.kinds)}x"] = kind
        return marker


def _as_it_is(message: Message) -> Message:
    return message


def _as_text(message: Message) -> Message:
    return _as_parts(message) if has_picture(message) else message | {"content": text_of(message.get("content", ""))}


def _as_parts(message: Message) -> Message:
    content = message.get("content") or ""
    parts = content if is_parts(content) else [text_of(content)]
    texts = [each if isinstance(each, str) else each.get("text") for each in parts]
    typed = [part if text is None else {"type": "text", "text": text} for part, text in zip(parts, texts, strict=True)]
    return message | {"content": typed}


def _with_parts_for(*roles: str) -> Form:
    return lambda message: _as_parts(message) if message["role"] in roles else _as_text(message)


def _with_arguments(convert: Callable[[Any], Any]) -> Form:
    """OpenAI has a tool call's arguments as JSON text, and transformers as an object. Templates want either."""

    def converted(call: Any) -> Any:
        match call:
            case [*calls]:
                return list(map(converted, calls))
            case {"function": dict(function)}:
                return call | {"function": converted(function)}
            case {"arguments": arguments}:
                return call | {"arguments": convert(arguments)}
        return call

    return lambda message: message | {key: converted(message[key]) for key in CALLS if key in message}


_CONTENT_FORMS = (_as_it_is, _as_text, _as_parts, _with_parts_for("user", "assistant"), _with_parts_for("user"))
_CALL_FORMS = (_as_it_is, _with_arguments(unquoted), _with_arguments(text_of))
