"""Which quantized layers the data runs through. Figures say nothing of others, as of a vision tower under text."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ptq_cli.base.errors import listing
from ptq_cli.models.graph import is_expert, module_of
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.replay.replay import current_pass

# From the last number in a name on.
_EXPERTS_OWN_PART = re.compile(r"\.(expert_)?\d+(\.[^\d.][^.]*)+$")


class _Watched(dict[str, Any]):
    """A module's parameters. A forward hook would miss a layer whose parent computes with its weight, as Mamba's do."""

    on_use: Callable[[str], None]
    is_idle = False

    def __getitem__(self, leaf: str) -> Any:
        if current_pass() and not self.is_idle:
            self.on_use(leaf)
        return super().__getitem__(leaf)

    def before_call(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        """An expert is called even if it has no tokens."""
        self.is_idle = any(isinstance(each, Tensor) and not each.numel() for each in args[:1])


class Reach:
    def __init__(self, stream: StreamedModel, layers: Iterable[str]) -> None:
        """Watches the prepared `stream` from now on. `layers` are names in the source."""
        names, state = set(layers), dict(stream.model.named_parameters(remove_duplicate=False))
        self._layers = {key: name for key, name in stream.sources.items() if name in names and key in state}
        self._used: set[str] = set()
        for path in {key.rpartition(".")[0] for key in self._layers}:
            module = stream.model.get_submodule(path)
            module._parameters = watched = _Watched(module._parameters)
            watched.on_use = partial(self._use, path)
            module.register_forward_pre_hook(watched.before_call)

    def _use(self, path: str, leaf: str) -> None:
        self._used.add(self._layers.get(f"{path}.{leaf}".lstrip("."), ""))

    def findings(self) -> tuple[list[str], list[str]]:
        """The layers that went unmeasured, and notes. An expert that the router passed over is measured by that."""
        experts = {name: key for key, name in self._layers.items() if is_expert(name) or is_expert(key)}
        mixtures = {name: _EXPERTS_OWN_PART.sub("", key) for name, key in experts.items()}
        routed = {mixture for name, mixture in mixtures.items() if name in self._used}
        unused = [name for name in dict.fromkeys(self._layers.values()) if name not in self._used]
        unmeasured = [name for name in unused if mixtures.get(name) not in routed]
        notes = []
        if unmeasured:
            named = listing(map(module_of, unmeasured), 2)
            notes.append(f"The figures say nothing of the quantized layers that the data never ran through: {named}.")
        if idle := len(unused) - len(unmeasured):
            notes.append(f"The router gave no token to {idle:,} of the experts' {len(mixtures):,} quantized matrices.")
        return unmeasured, notes
