"""The ranges of convolutions' outputs, which a runtime's integer convolution has to round too."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.release.figures import figure

Ranges = dict[str, tuple[float, float]]


class OutputRanges:
    def __init__(self, is_counted: Callable[[], bool]) -> None:
        self._is_counted = is_counted
        self._ranges: Ranges = {}

    def hooks(self, model: nn.Module, static_layers: Iterable[nn.Module]) -> Iterator[RemovableHandle]:
        """Watches the convolutions among `static_layers`, and the batch norms that may be folded into them."""
        convolutions = {each for each in static_layers if isinstance(each, nn.modules.conv._ConvNd)}
        for path, module in model.named_modules() if convolutions else ():
            if module in convolutions or isinstance(module, nn.modules.batchnorm._BatchNorm):
                yield module.register_forward_hook(partial(self._see, path))

    def of_all_workers(self, world: ProcessGroup) -> Ranges:
        """Each watched module's lowest and highest output, with zero between them. All workers must call it."""
        for ranges in world.all_gather(dict(self._ranges)):
            for path, ends in ranges.items():
                self._include(path, *ends)
        return {path: (figure(low), figure(high)) for path, (low, high) in sorted(self._ranges.items())}

    def _see(self, path: str, module: nn.Module, inputs: object, outputs: Tensor) -> None:
        if self._is_counted() and outputs.numel():
            self._include(path, *map(float, outputs.detach().aminmax()))

    def _include(self, path: str, low: float, high: float) -> None:
        lowest, highest = self._ranges.get(path, (0.0, 0.0))
        self._ranges[path] = min(lowest, low), max(highest, high)
