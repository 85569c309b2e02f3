"""A causal language model's logits, a few positions at a time."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.data.samples import Batch
from ptq_cli.models.outputs import main_output
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.replay.replay import current_pass

POSITIONS_AT_ONCE = 256


class DeferredLogits:
    """Keeps back the head's input in a pass, and then calls the model once for each piece of it.

    In those calls, the modules around the blocks only repeat what they returned. So whatever a model does after its
    head, such as capping or scaling, is still done by its own code.
    """

    def __init__(self, stream: StreamedModel) -> None:
        self._stream = stream
        self._returned: dict[int, dict[nn.Module, Any]] = {}
        self._states: dict[int, Tensor] = {}
        self._piece: Tensor | None = None

    def hooks(self) -> Iterator[RemovableHandle]:
        model, blocks = self._stream.model, set(self._stream.blocks)
        # By this argument, transformers says that the model can do without some of its logits.
        if "logits_to_keep" not in inspect.signature(model.forward).parameters:
            return
        if isinstance(head := model.get_output_embeddings(), nn.Linear):  # type: ignore[operator]
            yield head.register_forward_pre_hook(self._defer)
            for module in model.modules():
                if module not in blocks and head not in (inside := set(module.modules())) and inside & blocks:
                    yield module.register_forward_hook(self._remember)

    def pieces(self, batch: Batch, output: Any) -> Iterator[Tensor]:
        """The logits of all of the batch's positions in turn, as [positions, tokens]. `output` is that of its pass."""
        returned = self._returned.pop(batch.number, {})
        if (states := self._states.pop(batch.number, None)) is None:
            return iter(torch.split(main_output(output).flatten(0, -2), POSITIONS_AT_ONCE))
        return map(partial(self._logits, batch, returned), states.flatten(0, 1).split(POSITIONS_AT_ONCE))

    def _logits(self, batch: Batch, returned: dict[nn.Module, Any], piece: Tensor) -> Tensor:
        stream = self._stream
        with contextlib.ExitStack() as undo, stream.running(), torch.no_grad():
            for module, output in returned.items():
                vars(module)["forward"] = partial(_constant, output)
                undo.callback(vars(module).pop, "forward")
            self._piece = piece[None]
            undo.callback(setattr, self, "_piece", None)
            return main_output(batch.run(stream.model, stream.device, stream.dtype))[0]

    def _remember(self, module: nn.Module, _: Any, output: Any) -> None:
        if running := current_pass():
            self._returned.setdefault(running.batch.number, {})[module] = output

    def _defer(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self._piece is not None:
            return (self._piece,)
        if not (running := current_pass()) or running.stream is not self._stream:
            return None
        if running.batch.number not in self._returned or args[0].shape[:-1] != running.batch.inputs["input_ids"].shape:
            return None
        self._states[running.batch.number] = args[0]
        return (args[0][:1, :1],)


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


def with_tail_of(original: Tensor, given: Tensor) -> Tensor:
    """A runtime's logits. If it gives only the likeliest tokens', the others share the rest as the `original`'s do."""
    if not (is_left_out := given == -torch.inf).any():
        return given
    rest = (1 - given.exp().sum(dim=1, keepdim=True)).clamp(min=1e-9).log()
    return torch.where(is_left_out, rest + original.masked_fill(~is_left_out, -torch.inf).log_softmax(dim=1), given)
