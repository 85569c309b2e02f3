"""Float32 attention without a mask, and its gradients, on the CPU bodies of the products."""

from typing import Any, cast

import torch
from torch import Tensor

from ptq_cli.kernel import _products


def can_attend(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
    """Whether `attend` takes these arguments of torch's `scaled_dot_product_attention`, and is faster with them."""
    if not all(each.is_cpu and each.dtype == torch.float32 and each.ndim == 4 for each in (queries, keys, values)):
        return False
    (batch, heads, count, width), (_, key_heads, key_count, _) = queries.shape, keys.shape
    if options.get("attn_mask") is not None or options.get("dropout_p") or not keys.numel():
        return False
    is_paired = keys.shape == values.shape == (batch, key_heads, key_count, width) and heads % key_heads == 0
    is_aligned = count == key_count or not options.get("is_causal")
    return is_paired and is_aligned and count >= _products.QUERIES and width % _products.QUERIES == 0


def attend(body: str, queries: Tensor, keys: Tensor, values: Tensor, *, scale: float | None, is_causal: bool) -> Tensor:
    """Takes [batch, heads, positions, width]. Query heads may share keys and values."""
    settings = float(queries.shape[3] ** -0.5 if scale is None else scale), bool(is_causal)
    return cast(Tensor, _Attention.apply(queries, keys, values, body, settings))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, body: str, settings: Any) -> Tensor:
        kept = queries.contiguous(), keys.contiguous(), values.contiguous(), queries.new_empty(*queries.shape[:3], 2)
        outputs = queries.new_empty(queries.shape)
        _products.attend(
            body, *(each.detach().numpy() for each in (*kept, outputs)), *settings, torch.get_num_threads()
        )
        context.save_for_backward(*kept)
        context.body, context.settings = body, settings
        return outputs

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys = context.saved_tensors[:2]
        of_queries, apart = torch.empty_like(queries), keys.new_zeros(2, *queries.shape[:2], *keys.shape[2:])
        arrays = (
            each.detach().numpy() for each in (*context.saved_tensors, gradients.contiguous(), of_queries, *apart)
        )
        _products.attend_back(context.body, *arrays, *context.settings, torch.get_num_threads())
        return of_queries, *apart.unflatten(2, (keys.shape[1], -1)).sum(dim=3), None, None
