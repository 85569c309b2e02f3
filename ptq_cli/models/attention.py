"""Attention where torch's own is slow, or gives other gradients each time.

Its CPU kernel reads the keys again for each query head of a new token, and without AMX it only emulates bf16. Its GPU
kernels add up gradients in the order in which their threads finish.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ptq_cli.base.devices import deterministic, has_amx
from ptq_cli.kernel.attention import attend, can_attend
from ptq_cli.kernel.products import integer_products

_QUERIES_AT_ONCE = 128
# A backward pass keeps every score.
_LONGEST = 2048


def quick_attention(
    device: str, dtype: torch.dtype, is_writing: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """A context for a model's own code, which does nothing where torch is as quick, and repeats its bits."""
    if device != "cpu":
        return _DeterministicAttention() if torch.is_grad_enabled() and not is_writing else deterministic("warn")
    is_emulated = dtype == torch.bfloat16 and not has_amx()
    return _CpuAttention() if is_writing or is_emulated else contextlib.nullcontext()


class _DeterministicAttention(TorchFunctionMode):
    """Torch's fused attention is deterministic only in the strict mode, in which some other operations fail.

    So that mode holds while a kernel is chosen, and from the output's gradient until the inputs'.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        usual = torch.get_deterministic_debug_mode()

        def watched(value: Any, mode: int | str) -> Any:
            if isinstance(value, Tensor) and value.requires_grad:
                value = value.view_as(value)
                if value.grad_fn:
                    value.grad_fn.register_prehook(lambda _: torch.set_deterministic_debug_mode(mode))
            return value

        args, kwargs = tree_map(lambda each: watched(each, usual), (args, kwargs or {}))
        with deterministic("error"):
            return watched(function(*args, **kwargs), "error")


class _CpuAttention(TorchFunctionMode):
    """Native where a SIMD body takes the shapes, and else in tiles."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and len(args) == 3 and _is_plain(*args, **kwargs):
            if (products := integer_products()) and can_attend(*args, **kwargs):
                return attend(products.body, *args, **kwargs)
            return _attend(*args, scale=kwargs.get("scale"), is_causal=kwargs.get("is_causal", False))
        return function(*args, **kwargs)


def _is_plain(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
    if queries.ndim != 4 or options.get("attn_mask") is not None or options.get("dropout_p"):
        return False
    is_paired = len(queries) == len(keys) and keys.shape[:3] == values.shape[:3] and queries.shape[1] >= keys.shape[1]
    return is_paired and 0 < queries.shape[2] <= _LONGEST and keys.numel() > 0


def _attend(queries: Tensor, keys: Tensor, values: Tensor, *, scale: float | None, is_causal: bool) -> Tensor:
    """Takes [batch, heads, positions, width]. The query heads that share keys go into one product."""
    outputs, stop = [], 0
    for tile in queries.split(_QUERIES_AT_ONCE, dim=2):
        start, stop = stop, stop + tile.shape[2]
        seen = slice(stop if is_causal else None)
        stacked = (tile * (tile.shape[3] ** -0.5 if scale is None else scale)).reshape(
            *keys.shape[:2], -1, tile.shape[3]
        )
        scores = stacked @ keys[:, :, seen].mT
        if is_causal:
            future = scores.new_full((stop - start, max(scores.shape[3] - start, 0)), -torch.inf).triu_(1)
            # Adding a constant changes no gradient, so autograd need not know.
            scores.detach().view(*tile.shape[:3], -1)[..., start:] += future
        outputs.append((scores.softmax(dim=3) @ values[:, :, seen]).view(*tile.shape[:3], -1))
    return torch.cat(outputs, dim=2)
