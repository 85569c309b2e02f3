"""What the original model computes inside a block, kept for the quantized model to aim at."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor, nn

from ptq_cli.calibration.dataflow import Port
from ptq_cli.models.spill import Spill, tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.replay.replay import Pass, Replay, current_pass

OUTPUT = ""
"""The key of a block's own output, beside the names of its layers."""


class ResidualTaps:
    """Notes, in each pass, the tensors that will be added to a layer's output."""

    def __init__(self, residuals: Mapping[str, tuple[Port, ...]], module_for: Callable[[nn.Module], nn.Module]) -> None:
        self._residuals, self._module_for = residuals, module_for

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, ports in self._residuals.items():
                for index, (probed, is_output) in enumerate(ports):
                    module, hook = self._module_for(probed), partial(self._note, (name, index), is_output)
                    register = module.register_forward_hook if is_output else module.register_forward_pre_hook
                    hooks.enter_context(register(hook, with_kwargs=True, prepend=True))
            yield

    def take(self, name: str) -> Tensor | None:
        running = current_pass()
        ports = self._residuals.get(name, ())
        terms = [running.notes.pop((name, index), None) for index in range(len(ports))] if running else []
        found = [term for term in terms if term is not None]
        return sum(found[1:], found[0]) if found and len(found) == len(terms) else None

    @staticmethod
    def _note(key: tuple[str, int], is_output: bool, _: nn.Module, *passed: object) -> None:
        if running := current_pass():
            running.notes[key] = next(tensors_in(passed[-1] if is_output else passed), None)


def record_original(
    replay: Replay,
    stream: StreamedModel,
    passes: list[Pass],
    layers: Mapping[str, nn.Module],
    residuals: Mapping[str, tuple[Port, ...]],
    with_output: bool = False,
) -> dict[int, dict[str, Tensor]]:
    """Takes the original's `passes` through the block that it holds. Modules are those of the quantized stream.

    Gives, by the number of each batch, a layer's input, or where there is a residual its sum with the layer's output.
    """
    taps, record = ResidualTaps(residuals, stream.counterpart), {}

    def note(name: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if name in record:
            return
        if name == OUTPUT or name not in residuals:
            record[name] = next(tensors_in(output if name == OUTPUT else (args, kwargs))).clone()
        elif (residual := taps.take(name)) is not None and residual.shape == (
            outputs := next(tensors_in(output))
        ).shape:
            bias = getattr(module, "bias", None)
            record[name] = (outputs.float() + residual).sub_(0 if bias is None else bias)

    modules = {name: stream.counterpart(module) for name, module in layers.items()}
    records = {}
    with taps.attached(), contextlib.ExitStack() as hooks:
        for name, module in (modules | ({OUTPUT: stream.resident} if with_output and stream.resident else {})).items():
            hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        for each in passes:
            replay.step(each)
            records[each.batch.number] = dict(record)
            if not replay.reserve(sum(tensor.nbytes for tensor in record.values())):
                Spill(()).put_away(record)
            record.clear()
    return records
