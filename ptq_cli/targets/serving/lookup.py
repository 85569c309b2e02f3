"""Whether a server would build each module of a folder in the scheme of its tensors."""

import re
from collections.abc import Iterator

from ptq_cli.release.contents import Contents
from ptq_cli.release.declared import Declared, Group
from ptq_cli.targets.compressed.served import ServedModel, ServedModule

# Their modules are not of a linear class in every model, so only a name is sure to reach them.
_FOUND_ONLY_BY_NAME = ("head", "router")


class ServedLookup:
    """`targets` and `ignore` as vLLM or SGLang reads them for one model."""

    def __init__(self, model: ServedModel, declared: Declared) -> None:
        self._runtime = model.runtime
        self._targeted_by_members = (*model.runtime.targeted_by_members, *model.naming.targeted_by_members)
        self._ignored_by_members = (*model.runtime.ignored_by_members, *self._targeted_by_members)
        self._groups = {
            model.as_read(target): group for group in declared.config_groups.values() for target in group.targets
        }
        self._targets = _Entries(list(self._groups))
        self._ignore = _Entries([model.as_read(entry) for entry in declared.ignore or ()])

    def ignored_parts(self, module: ServedModule) -> set[bool]:
        """Whether the config ignores each part of a module: {True} if all, and both values if only some."""
        members = module.members if module.leaf in self._ignored_by_members else ()
        return {True} if self._is_ignored(module.name) else set(map(self._is_ignored, members))

    def group_of(self, module: ServedModule, is_linear: bool = True) -> Group | None:
        members = module.members if module.leaf in self._targeted_by_members else ()
        of_members = [self._targets.first_match(name) for name in members]
        found = {
            "name": self._targets.first_match(module.name),
            "members": of_members[0] if of_members and all(of_members) else None,
            "class": "Linear" if is_linear and "Linear" in self._groups else None,
        }
        return next((self._groups[target] for step in self._runtime.lookup if (target := found[step])), None)

    def _is_ignored(self, name: str) -> bool:
        parts = name.split(".")
        tails = (".".join(parts[start:]) for start in range(1, len(parts)) if self._runtime.ignores_by_suffix)
        return self._ignore.first_match(name) is not None or any(tail in self._ignore.places for tail in tails)


class _Entries:
    """Names and `re:` regexes, of which the first in the config's order wins."""

    def __init__(self, entries: list[str]) -> None:
        self.places = {entry: place for place, entry in enumerate(entries)}
        self._regexes = {entry: re.compile(entry[3:]) for entry in entries if entry.startswith("re:")}

    def first_match(self, name: str) -> str | None:
        matching = [entry for entry, regex in self._regexes.items() if regex.match(name)]
        return min([*matching, name] if name in self.places else matching, key=self.places.__getitem__, default=None)


def lookup_objections(model: ServedModel, declared: Declared, contents: Contents) -> Iterator[str]:
    """A clause on each of the modules that vLLM or SGLang would build otherwise than they are stored."""
    roles = contents.graph.roles
    lookup, stored = ServedLookup(model, declared), {layer.name: layer.scheme for layer in contents.layers}
    yield from (f"it loads this layer only in float ({name})" for name in stored if model.builds_in_float(name))
    for module in model.modules(name for name in contents.linear_weights if not model.builds_in_float(name)):
        schemes = {stored.get(weight) for weight in module.weights}
        if len(schemes) > 1:
            continue  # which the rule on fused layers reports
        is_linear = roles[module.weights[0]].kind not in _FOUND_ONLY_BY_NAME
        ignored, scheme = lookup.ignored_parts(module), schemes.pop()
        is_ignored = ignored == {True}
        group = None if is_ignored else lookup.group_of(module, is_linear)
        found = group.scheme() if group else None
        if len(ignored) > 1:
            yield f"the config ignores only some parts of its module {module.name}"
        elif is_linear and model.runtime.refuses_unlisted and not (is_ignored or group):
            yield f"its module {module.name} has to be in {'targets' if scheme else 'the ignore list'}"
        elif found != scheme:
            built, held = (each.label if each else "float" for each in (found, scheme))
            yield f"it would build its module {module.name} for {built}, but {module.weights[0]} is {held}"
