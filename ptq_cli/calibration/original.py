"""The original model's activations inside a block, which are the targets of the quantized one."""

from collections.abc import Container, Iterator, Mapping
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.calibration.dataflow import Residual, Residuals
from ptq_cli.models.spill import Spill, tensors_in
from ptq_cli.replay.replay import Replay, current_pass
from ptq_cli.replay.taps import hooked

Originals = dict[int, dict[str, Tensor]]
OUTPUT = " output"
"""A key that ends so asks for a module's output, and not its input."""


def tap_residuals(block: nn.Module, residuals: Residuals) -> Iterator[RemovableHandle]:
    """Adds hooks that note, in each pass through `block`, the tensors that will be added to a layer's output."""

    def note(key: tuple[str, int], is_output: bool, _: nn.Module, *passed: object) -> None:
        if running := current_pass():
            running.notes[key] = next(tensors_in(passed[-1] if is_output else passed), None)

    for name, residual in residuals.items():
        for index, (path, is_output) in enumerate(residual.ports):
            module = block.get_submodule(path)
            register = module.register_forward_hook if is_output else module.register_forward_pre_hook
            yield register(partial(note, (name, index), is_output), with_kwargs=True, prepend=True)


def take_residual(name: str, residuals: Residuals) -> Tensor | None:
    """What `tap_residuals` has noted for a layer in the running pass, in its output's units. None if any is missing."""
    running, (ports, gain) = current_pass(), residuals.get(name, Residual(()))
    terms = [running.notes.pop((name, index), None) for index in range(len(ports))] if running else []
    found = [term for term in terms if term is not None]
    if not found or len(found) < len(terms):
        return None
    total = sum(found[1:], found[0])
    return total if gain == 1 else total.float() / gain


def record_original(
    replay: Replay, uses: Container[str], modules: Mapping[str, nn.Module], residuals: Residuals
) -> Originals:
    """Takes the original model's batches with those `uses` through the block that it holds, and watches its `modules`.

    Gives, by the number of each batch, a layer's input, or where there is a residual its sum with the layer's output.
    """
    stream, record, records = replay.streams[1], {}, {}
    assert stream.resident is not None

    def note(name: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if name in record:
            return
        if name not in residuals:
            record[name] = next(tensors_in(output if name.endswith(OUTPUT) else (args, kwargs))).clone()
            return
        residual, outputs = take_residual(name, residuals), next(tensors_in(output))
        if residual is not None and residual.numel() == outputs.numel():
            bias = getattr(module, "bias", None)
            record[name] = (outputs.float() + residual.reshape(outputs.shape)).sub_(0 if bias is None else bias)

    hooks = (module.register_forward_hook(partial(note, name), with_kwargs=True) for name, module in modules.items())
    with hooked(tap_residuals(stream.resident, residuals)), hooked(hooks):
        for each in replay.waiting(stream, uses):
            replay.step(each)
            records[each.batch.number] = dict(record)
            if not replay.reserve(sum(tensor.nbytes for tensor in record.values())):
                Spill(()).put_away(record)
            record.clear()
    return records
