"""Parsing a recipe's YAML, without the surprises of YAML 1.1 and within limits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ptq_cli.base import limits
from ptq_cli.base.errors import InputError
from ptq_cli.base.text import folded

_SECTIONS_ON_ONE_LINE = 'Put each key on its own line, as in "scheme: w4a16".'


@dataclass(frozen=True)
class Parsed:
    keys: dict[str, Any]
    _root: yaml.Node | None

    def line_of(self, location: Sequence[int | str]) -> int | None:
        """Of the deepest part of `location` that the file has."""
        node, line = self._root, None
        for part in location:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if folded(str(pair[0].value)) == folded(str(part))]
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                found = [(item, item) for item in node.value[part : part + 1]]
            else:
                break
            if not found:
                break
            line, node = found[-1][0].start_mark.line + 1, found[-1][1]
        return line


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > limits.RECIPE_DEPTH:
            raise _refusal(f"it is nested more than {limits.RECIPE_DEPTH} deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._sizes[node] = self._measure(node)
        elif node not in self._sizes:
            raise _refusal("an alias refers to something that holds it", mark)
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        """How many values it has and how deep they go, with aliases expanded."""
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        count = 1 + sum(self._sizes[child][0] for child in children)
        depth = 1 + max((self._sizes[child][1] for child in children), default=0)
        if count > limits.RECIPE_VALUES or depth > limits.RECIPE_DEPTH:
            cause = f"it expands to over {limits.RECIPE_VALUES:,} values, or over {limits.RECIPE_DEPTH} levels"
            raise _refusal(cause, node.start_mark)
        return count, depth

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 would read 064 as 52, and 1:30 as 90."""
        digits = str(node.value).replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?[0-9]{1,30}", digits) else str(node.value)

    def construct_real(self, node: yaml.ScalarNode) -> float | str:
        return str(node.value) if ":" in node.value else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_real)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    """YAML would keep the last in silence."""
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode):
            if folded(key.value) in seen:
                raise _refusal(f"{key.value!r:.60} appears twice", key.start_mark)
            seen.add(folded(key.value))


def _refusal(cause: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, cause, mark)


def parse_yaml(text: str, name: str) -> Parsed:
    try:
        loader = _Loader(text.replace("\N{NO-BREAK SPACE}", " "))
        root = loader.get_single_node()
        keys = None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = {
            "scanning an alias": " Put quotes around a pattern that starts with *.",
            "undefined alias": " Put quotes around a pattern that starts with *.",
            "'\\t'": " Indent with spaces, not tabs.",
            "mapping values are not allowed": f" {_SECTIONS_ON_ONE_LINE}",
        }
        hint = next((advice for sign, advice in hints.items() if sign in str(error)), "")
        raise InputError(f"{name}{line} is not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:  # the last three from tags such as !!bool
        raise InputError(f"{name} is not a YAML recipe: {str(error).partition(chr(10))[0]}.") from error
    if keys is not None and not isinstance(keys, dict):
        raise InputError(f"{name} must hold keys and values, such as 'scheme: w4a16'.")
    return Parsed({str(key): value for key, value in (keys or {}).items() if value is not None}, root)
