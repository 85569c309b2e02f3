"""How often the quantized model sends a token to other experts than the original does."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.models.streamed import StreamedModel


class RoutingChanges:
    """The replay runs each batch through a block of the original, and then through the same block of the other."""

    def __init__(self, original: StreamedModel, quantized: StreamedModel) -> None:
        self._original, self._quantized = original, quantized
        self._expected: dict[str, Tensor] = {}
        self._changed: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()

    def hooks(self) -> Iterator[RemovableHandle]:
        for path, module in self._original.model.named_modules():
            if path.rpartition(".")[2] == "experts" and (twin := self._quantized.module(path)) is not None:
                yield module.register_forward_pre_hook(partial(self._remember, path), with_kwargs=True)
                yield twin.register_forward_pre_hook(partial(self._compare, path), with_kwargs=True)

    def figures(self) -> dict[str, Any]:
        """The share of tokens for which any chosen expert differs, overall and by layer. Empty for a dense model."""
        if not self._tokens.total():
            return {}
        by_layer = {path: self._changed[path] / count for path, count in self._tokens.items()}
        return {"routing_changed": self._changed.total() / self._tokens.total(), "routing_changed_by_layer": by_layer}

    def _remember(self, path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (chosen := _chosen(args, kwargs)) is not None:
            self._expected[path] = chosen

    def _compare(self, path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        expected, chosen = self._expected.pop(path, None), _chosen(args, kwargs)
        if expected is not None and chosen is not None and chosen.shape == expected.shape:
            self._changed[path] += int((chosen != expected).any(dim=1).sum())
            self._tokens[path] += len(chosen)


def _chosen(args: Any, kwargs: Any) -> Tensor | None:
    """Each token's experts in order, from the arguments with which transformers calls a layer's experts."""
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.numel())
    found = next((each for each in tensors if each.ndim == 2 and not each.is_floating_point()), None)
    return None if found is None else found.sort(dim=1).values
