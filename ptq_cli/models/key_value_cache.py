"""transformers copies all cached keys and values to add one token's. On a CPU that takes longer than the model does."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary


class AppendInPlace(TorchFunctionMode):
    """While `generate` runs, gives each cached [batch, heads, positions, width] room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity, self._rooms = capacity, WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and kwargs == {"dim": -2} and len(args[0]) == 2:
            cached, new = args[0]
            is_one_token = new.ndim == cached.ndim == 4 and new.shape[2] == 1 and new.dtype == cached.dtype
            if is_one_token and cached.shape[2] < self._capacity:
                return self._appended(cached, new)
        return function(*args, **(kwargs or {}))

    def _appended(self, cached: Tensor, new: Tensor) -> Tensor:
        length = cached.shape[2]
        # A room is taken once, so that no second token can overwrite the first.
        if (room := self._rooms.pop(cached, None)) is None:
            room = cached.new_empty(*cached.shape[:2], self._capacity, cached.shape[3])
            room[:, :, :length] = cached
        room[:, :, length : length + 1] = new
        longer: Tensor = room[:, :, : length + 1]
        self._rooms[longer] = room
        return longer
