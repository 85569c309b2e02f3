"""Where error enters: what each layer adds by itself, and what has piled up after each block."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.evaluation.metrics import Distance
from ptq_cli.models.spill import tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.release.manifest import Manifest


class LayerErrors:
    def __init__(
        self, original: StreamedModel, quantized: StreamedModel, layers: dict[str, str], manifest: Manifest | None
    ) -> None:
        """`layers` has the module of each quantized weight."""
        self._original, self._quantized = original, quantized
        transformed = {name for name, record in manifest.stored.items() if record.transformed} if manifest else set()
        # A transformed layer expects other inputs than the original gets.
        self._modules = {name: module for name, module in layers.items() if name not in transformed}
        self._layers = {name: Distance() for name in layers}
        self._blocks: dict[str, Distance] = {}
        self._expected: dict[str, Tensor] = {}
        self._is_rotated = any(record.space == "residual" for record in (manifest.transforms if manifest else ()))

    def hooks(self) -> Iterator[RemovableHandle]:
        """Adds the hooks that compare the two models' layers and blocks."""
        for name, path in self._modules.items():
            module, twin = self._original.module(path), self._quantized.module(path)
            if module is not None and twin is not None:
                yield module.register_forward_hook(partial(self._try_twin, name, twin), with_kwargs=True)
        # A rotated residual stream is in another basis than the original's.
        for block, twin in () if self._is_rotated else zip(self._original.blocks, self._quantized.blocks, strict=True):
            path = self._original.path(block)
            yield block.register_forward_hook(partial(self._remember, path))
            yield twin.register_forward_hook(partial(self._compare, path))

    def figures(self) -> dict[str, Any]:
        return {
            "layers": {name: {"sqnr_db": distance.sqnr_db} for name, distance in self._layers.items()},
            "blocks": {path: {"sqnr_db": distance.sqnr_db} for path, distance in self._blocks.items()},
        }

    def _try_twin(self, name: str, twin: nn.Module, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        self._layers[name].add(output, twin(*args, **kwargs))

    def _remember(self, path: str, _: nn.Module, __: Any, output: Any) -> None:
        if (first := next(tensors_in(output), None)) is not None:
            self._expected[path] = first.clone()

    def _compare(self, path: str, _: nn.Module, __: Any, output: Any) -> None:
        if (expected := self._expected.pop(path, None)) is not None:
            self._blocks.setdefault(path, Distance()).add(expected, next(tensors_in(output)))
