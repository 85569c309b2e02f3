"""A model card's YAML metadata. It is edited as nodes, so that `3.10`, `no` and `007` stay as they were typed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ptq_cli.base.errors import InputError, message_of

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class FrontMatter:
    entries: tuple[tuple[Node, Node], ...] = ()

    @classmethod
    def split(cls, card: str, path: Path) -> tuple["FrontMatter", str]:
        """A card's metadata and its text. Raises InputError, which names `path`, if the first is malformed."""
        front = _FRONT_MATTER.match(card)
        try:
            root = yaml.compose(front[1], yaml.SafeLoader) if front else None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"The metadata of {path} is not valid YAML ({message_of(error)}). Mend it.") from None
        if not isinstance(root, MappingNode | None):
            raise InputError(f"The metadata of {path} should be keys with values. Mend it.")
        return cls(tuple(root.value) if root else ()), card[front.end() if front else 0 :]

    def text(self) -> str:
        root = MappingNode(f"{_TAG}map", list(self.entries), flow_style=False)
        return str(yaml.serialize(root, Dumper=yaml.SafeDumper, allow_unicode=True, width=1 << 30))

    def values(self, key: str) -> list[str]:
        """The key's value, or those in its list, as they were typed."""
        return [each.value for each in self._items(key) if isinstance(each, ScalarNode)]

    def without(self, *keys: str) -> "FrontMatter":
        return FrontMatter(tuple(entry for entry in self.entries if entry[0].value not in keys))

    def with_value(self, key: str, value: str) -> "FrontMatter":
        return self._with(key, _string(value))

    def filtered(self, key: str, keeps: Callable[[str], bool]) -> "FrontMatter":
        items = self._items(key)
        kept = [each for each in items if not isinstance(each, ScalarNode) or keeps(each.value)]
        return self if kept == items else self._with(key, _list(kept)) if kept else self.without(key)

    def extended(self, key: str, values: list[str]) -> "FrontMatter":
        """With those of `values` that the key's list lacks."""
        added = [_string(each) for each in dict.fromkeys(values) if each not in self.values(key)]
        return self._with(key, _list(self._items(key) + added))

    def _items(self, key: str) -> list[Node]:
        node = next((value for name, value in reversed(self.entries) if name.value == key), None)
        if isinstance(node, SequenceNode):
            return list(node.value)
        return [] if node is None or node.tag == f"{_TAG}null" else [node]

    def _with(self, key: str, node: Node) -> "FrontMatter":
        place = next((index for index, (name, _) in enumerate(self.entries) if name.value == key), len(self.entries))
        others = self.without(key).entries
        return FrontMatter((*others[:place], (_string(key), node), *others[place:]))


def _string(text: str) -> Node:
    return ScalarNode(f"{_TAG}str", text)


def _list(items: list[Node]) -> Node:
    return SequenceNode(f"{_TAG}seq", items, flow_style=False)
