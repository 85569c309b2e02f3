"""The original model's activations inside a block, which are the targets of the quantized one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.calibration.data import FITTING_USES
from ptq_cli.calibration.dataflow import Dataflow, Residual, Residuals
from ptq_cli.models.spill import Scratch, Spill, Stored, tensors_in
from ptq_cli.replay.replay import Replay, current_pass
from ptq_cli.replay.taps import hooked

Records = dict[int, dict[str, Tensor | Stored]]
"""By the number of a batch, and then by layer."""
OUTPUT = " output"
"""A key that ends so asks for a module's output, and not its input."""


class KeptBlock(NamedTuple):
    dataflow: Dataflow
    records: Records


@dataclass
class KeptOriginals:
    """One run's records of every block, on disk, so that the next size of a ladder need not run the original."""

    scratch: Scratch = field(default_factory=Scratch)
    blocks: dict[tuple[str, ...], KeptBlock] = field(default_factory=dict)
    """By the names of the layers that were due."""
    is_whole: bool = False


class Originals:
    """One block's `records`. Layers with the same input have one between them, under the name in `watched_as`."""

    def __init__(self, records: Records, watched_as: Mapping[str, str]) -> None:
        self._by_layer = {
            (number, name): record[key]
            for number, record in records.items()
            for name, key in watched_as.items()
            if key in record
        }

    def take(self, batch_number: int, name: str) -> Tensor | None:
        """Gives a record once, so that its memory goes."""
        found = self._by_layer.pop((batch_number, name), None)
        return found.load() if isinstance(found, Stored) else found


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
    replay: Replay, modules: Mapping[str, nn.Module], residuals: Residuals, scratch: Scratch | None
) -> Records:
    """Takes the original model's batches through the block that it holds, and watches its `modules`.

    Gives, by the number of each batch, a layer's input, or where there is a residual its sum with the layer's output.
    """
    stream, record = replay.streams[1], dict[str, Tensor]()
    records: Records = {}
    assert stream.resident is not None

    def note(name: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if name in record:
            return
        if name not in residuals:
            found = next(tensors_in(output if name.endswith(OUTPUT) else (args, kwargs)))
            record[name] = found.clone(memory_format=torch.contiguous_format)
            return
        residual, outputs = take_residual(name, residuals), next(tensors_in(output))
        if residual is not None and residual.numel() == outputs.numel():
            record[name] = (outputs.float() + residual.reshape(outputs.shape)).contiguous()
            if (bias := getattr(module, "bias", None)) is not None:
                record[name] -= bias

    hooks = (module.register_forward_hook(partial(note, name), with_kwargs=True) for name, module in modules.items())
    with hooked(tap_residuals(stream.resident, residuals)), hooked(hooks):
        for each in replay.waiting(stream, FITTING_USES):
            replay.step(each)
            records[each.batch.number] = {name: scratch.store(x) if scratch else x for name, x in record.items()}
            if not (scratch or replay.reserve(sum(tensor.nbytes for tensor in record.values()))):
                Spill(()).put_away(record)
            record.clear()
    return records
