"""Chats as people store them, as lists of messages. Nothing is changed that a chat template might take as it is."""

import contextlib
import json
import re
from typing import Any

Message = dict[str, Any]

CALLS = ("tool_calls", "function_call")

_SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_PART_KEYS = {"type", "text", "image", "audio", "video"}
_OTHER_MEDIA = "audio|video|file"


class UnusableRowError(ValueError):
    """The message is half a sentence on what is wrong with the row."""


def is_chat(value: object) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(each, dict) and ("role" in each or {"from", "value"} <= each.keys()) for each in turns
    )


def messages_in(value: object) -> list[Message]:
    """The turns of a chat in OpenAI's form or ShareGPT's, each with a role. A lone message is a chat of one."""
    turns = [value] if is_chat([value]) else value
    if not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        raise UnusableRowError("is neither text nor a list of messages")
    return [_message(each) for each in turns]


def objects_in(value: object, column: str) -> list[Message]:
    """A row's tools or documents."""
    items = unquoted(value)
    if not (isinstance(items, list) and all(isinstance(unquoted(each), dict) for each in items)):
        raise UnusableRowError(f"has {column} that are no list of JSON objects")
    return list(map(unquoted, items))


def unquoted(value: Any) -> Any:
    """The list or object that a text spells in JSON, as tables hold nested values; or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_parts(content: object) -> bool:
    """Whether a message's content is a list of parts, and not some other list, such as a tool returns."""
    return isinstance(content, list) and all(
        isinstance(each, str) or (isinstance(each, dict) and not _PART_KEYS.isdisjoint(each)) for each in content
    )


def text_of(content: Any) -> str:
    """A message's content as one text. Of a list of parts, that is those which have one."""
    if is_parts(content):
        return "".join(each if isinstance(each, str) else str(each.get("text") or "") for each in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _message(turn: Message) -> Message:
    if turn.get("role") is None and isinstance(speaker := turn.get("from"), str):
        turn = {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value")}
    # As newer versions of transformers do: a template would print a null as None.
    turn = {key: each for key, each in turn.items() if each is not None}
    if not isinstance(turn.get("role"), str):
        raise UnusableRowError("has a message without a role")
    turn |= {key: unquoted(turn[key]) for key in CALLS if key in turn}
    if turn.get("content", []) == [] and not any(map(turn.get, CALLS)):
        raise UnusableRowError("has a message with neither content nor a tool call")
    if is_parts(turn.get("content")) and any(_is_media(each, _OTHER_MEDIA) for each in turn["content"]):
        raise UnusableRowError("has a message with a part that is neither text nor a picture")
    return turn


def is_picture(part: object) -> bool:
    return _is_media(part, "image")


def has_picture(message: Message) -> bool:
    return is_parts(message.get("content")) and any(map(is_picture, message["content"]))


def _is_media(part: object, kinds: str) -> bool:
    names = [part.get("type"), *(key for key, each in part.items() if each)] if isinstance(part, dict) else []
    return any(re.search(kinds, str(each)) for each in names)
