"""One model as a serving runtime builds it, from the tables in names.py."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ptq_cli.models.graph import expert_place, module_of
from ptq_cli.plan.fused import fused_sets
from ptq_cli.targets.compressed.names import INDEXER, Naming, Runtime


@dataclass(frozen=True)
class ServedModule:
    name: str
    """What the runtime looks up in the quantization config."""
    weights: tuple[str, ...]
    """The checkpoint's tensors that it loads into the module."""
    members: tuple[str, ...] = ()
    """If it is fused, the runtime's names for its parts."""

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


class ServedModel:
    def __init__(self, runtime: Runtime, config: dict[str, Any] | None) -> None:
        config = config or {}
        text = inner if isinstance(inner := config.get("text_config"), dict) else {}
        self.runtime = runtime
        self.naming = self.runtime.models.get(str(config.get("model_type")), Naming())
        language = self.runtime.models.get(str(text.get("model_type")), Naming())
        self._renames = self.runtime.renames | self.naming.renames | language.renames

    def builds_in_float(self, weight: str) -> bool:
        """Whether it builds this weight's module without consulting the quantization config."""
        return any(re.search(each, module_of(weight)) for each in (INDEXER, self.naming.float_only) if each)

    def modules(self, weights: Iterable[str]) -> list[ServedModule]:
        """The linear modules that it builds for these matrices. Each expert's are looked up one by one."""
        modules: list[ServedModule] = []
        for together in fused_sets(weights):
            names = [self._renamed(module_of(weight)) for weight in together]
            if len(together) == 1 or expert_place(together[0]):
                modules += map(self._single, names, together)
                continue
            leaf = names[0].rpartition(".")[2]
            fused = next(name for members, name in self.runtime.fused.items() if leaf in members)
            modules.append(ServedModule(names[0].removesuffix(leaf) + fused, tuple(together), tuple(names)))
        return modules

    def as_read(self, entry: str) -> str:
        """An entry of `targets` or `ignore` once the runtime has rewritten it."""
        for old, new in self.naming.entry_parts.items():
            entry = entry.replace(old, new, 1)
        for old, new in self.naming.entry_prefixes.items():
            if entry.startswith(old):
                return new + entry.removeprefix(old)
            start = re.match(r"(re:\^?)" + old.replace(".", r"\\?\."), entry)
            if start and self.runtime.rewrites_regexes:
                return start[1] + re.escape(new) + entry[start.end() :]
        return entry

    def _single(self, name: str, weight: str) -> ServedModule:
        """A matrix that the runtime renames to a fused module is looked up like one."""
        leaf = name.rpartition(".")[2]
        members = next((members for members, fused in self.runtime.fused.items() if fused == leaf), ())
        is_renamed = not module_of(weight).endswith(leaf)
        return ServedModule(name, (weight,), tuple(name.removesuffix(leaf) + each for each in members if is_renamed))

    def _renamed(self, module: str) -> str:
        for pattern, replacement in self._renames.items():
            module = re.sub(pattern, replacement, module)
        return module
