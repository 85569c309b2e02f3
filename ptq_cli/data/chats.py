"""Chats as people store them, in the form that chat templates take."""

import contextlib
import json
from typing import Any

Message = dict[str, Any]

_SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class UnusableRowError(ValueError):
    """The message is half a sentence on what is wrong with the row."""


def messages_in(value: object) -> list[Message]:
    """The turns of a chat in OpenAI's form or ShareGPT's, each with a role and a text."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise UnusableRowError("is neither text nor a list of messages")
    return [_message(each) for each in value]


def tools_in(value: object) -> list[Message] | None:
    tools = unquoted(value)
    if tools and not (isinstance(tools, list) and all(isinstance(unquoted(each), dict) for each in tools)):
        raise UnusableRowError("has tools that are no list of JSON objects")
    return [_without_nulls(unquoted(each)) for each in tools] if tools else None


def unquoted(value: Any) -> Any:
    """The list or object that a text spells in JSON, as tables hold nested values; or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(turn: Message) -> Message:
    turn = _without_nulls(turn)
    if "role" not in turn and isinstance(speaker := turn.get("from"), str):
        turn = {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value", "")}
    if not isinstance(turn.get("role"), str):
        raise UnusableRowError("has a message without a role")
    if isinstance(calls := unquoted(turn.get("tool_calls")), list):
        turn["tool_calls"] = list(map(_tool_call, calls))
    return turn | {"content": _text(turn.get("content", ""))}


def _tool_call(call: Any) -> Any:
    """OpenAI has the arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": {"arguments": arguments} as function}:
            return call | {"function": function | {"arguments": unquoted(arguments)}}
    return call


def _text(content: object) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    parts = [each.get("text") if isinstance(each, dict) else each for each in content]
    if not all(isinstance(each, str) for each in parts):
        raise UnusableRowError("has a message with a part that is not text, such as an image")
    return "".join(map(str, parts))


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
