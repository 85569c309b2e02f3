"""Embeddings and heads that are never held whole in float32. In a language model, they outweigh a block."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ptq_cli.kernel.floats import float_product
from ptq_cli.models.streamed import StreamedModel

# Constant, since the last bits of a product can depend on how it is divided.
_VALUES_AT_ONCE = 1 << 22
_NONE = torch.empty(0, dtype=torch.long)
_DESCRIBING = ("__get__", "__hash__", "__len__", "dim", "is_floating_point", "numel", "size")


class Table(nn.Parameter):
    """Passes for a float32 weight. A lookup holds the rows in use, and a product widens a few rows at a time."""

    _read: Callable[[], Tensor]
    _stored: Callable[[], Tensor]
    _ids: Tensor
    _rows: Tensor | None

    @classmethod
    def of(cls, read: Callable[[], Tensor], shape: torch.Size, device: str, likely_ids: Tensor = _NONE) -> "Table":
        """`read` gives the values on the host, and is called again for a lookup beyond the `likely_ids`."""
        table = cls(torch.full((), torch.nan, device=device).expand(shape), requires_grad=False)
        table._read, table._stored = read, cache(lambda: read().to(device))
        table._ids, table._rows = likely_ids[likely_ids < shape[0]], None
        return table

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding and isinstance(args[1], cls) and kwargs.get("max_norm") is None:
            return args[1]._looked_up(args[0])
        if func is nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1]._product(args[0], *args[2:], **kwargs)
        if func.__name__ in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                if not isinstance(description := func(*args, **kwargs), Tensor):
                    return description
        return func(*_widened(args), **{key: _widened(each) for key, each in kwargs.items()})

    def _looked_up(self, ids: Tensor) -> Tensor:
        ids = ids.cpu().long().contiguous()
        if self._rows is None or not torch.isin(ids, self._ids).all():
            self._ids = torch.cat([self._ids, ids.flatten()]).unique()
            self._rows = self._read()[self._ids]
        return self._rows[torch.searchsorted(self._ids, ids)].to(self.device).float()

    def _product(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        stored, step = self._stored(), max(1, _VALUES_AT_ONCE // self.shape[1])
        outputs = inputs.new_empty((*inputs.shape[:-1], len(stored)))
        for start in range(0, len(stored), step):
            rows = outputs.view(-1, len(stored))[:, start : start + step]
            rows.copy_(float_product(inputs.reshape(len(rows), -1), stored[start : start + step].float().T))
        return outputs if bias is None else outputs.add_(bias)


def _widened(value: Any) -> Any:
    """For a model that does something else with a table."""
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return value._stored().float() if isinstance(value, Table) else value


def tables_of(stream: StreamedModel, device: str, likely_ids: Tensor) -> dict[str, Table]:
    """The token embeddings, the head and any embedding as large, by their names in the source."""
    if stream.is_whole or not isinstance(model := stream.model, PreTrainedModel):
        return {}
    head = model.get_output_embeddings()
    modules: list[nn.Module] = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    modules += [head] if isinstance(head, nn.Linear) else []
    weights = [each.get_parameter("weight") for each in modules]
    tallest = max(map(len, weights), default=0)
    tall = {id(each) for each in weights if 2 * len(each) >= tallest}
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {stream.sources[key]: each.shape for key, each in parameters if id(each) in tall and key in stream.sources}
    return {name: Table.of(partial(stream.weights.read, name), shapes[name], device, likely_ids) for name in shapes}
