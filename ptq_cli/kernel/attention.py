"""Attention without a mask, and its gradients, on the CPU bodies of the products. It computes in float32."""

from typing import Any, cast

import torch
from torch import Tensor

from ptq_cli.kernel import _products
from ptq_cli.kernel.products import native_array


def can_attend(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
    """Whether `attend` takes these arguments of torch's `scaled_dot_product_attention`, and is faster with them."""
    if not all(each.is_cpu and each.dtype == queries.dtype and each.ndim == 4 for each in (queries, keys, values)):
        return False
    if queries.dtype not in (torch.float32, torch.bfloat16):
        return False
    (batch, heads, count, width), (_, key_heads, key_count, _) = queries.shape, keys.shape
    if options.get("attn_mask") is not None or options.get("dropout_p") or not keys.numel():
        return False
    is_paired = keys.shape == values.shape == (batch, key_heads, key_count, width) and heads % key_heads == 0
    is_aligned = count == key_count or not options.get("is_causal")
    is_new_token = count == 1 and not torch.is_grad_enabled()
    return is_paired and is_aligned and (count >= _products.QUERIES or is_new_token) and width % _products.QUERIES == 0


def attend(body: str, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """Takes what `can_attend` allows, as [batch, heads, positions, width]. Query heads may share keys and values."""
    scale = options.get("scale")
    settings = float(queries.shape[3] ** -0.5 if scale is None else scale), bool(options.get("is_causal"))
    if queries.shape[2] == 1:
        return _for_new_token(body, queries, keys, values, settings[0])
    return cast(Tensor, _Attention.apply(queries.float(), keys.float(), values.float(), body, settings)).to(keys.dtype)


def _for_new_token(body: str, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """A cache may have room after each head's positions, and is read where it lies."""
    cached = [each.flatten(0, 1) for each in (keys, values)]
    if cached[0].stride() != cached[1].stride() or not cached[0][0].is_contiguous():
        cached = [each.contiguous() for each in cached]
    grouped = queries.float().reshape(*keys.shape[:2], -1, keys.shape[3]).contiguous()
    outputs = torch.empty_like(grouped)
    _products.decode(body, *map(native_array, (grouped, *cached, outputs)), scale, torch.get_num_threads())
    return outputs.view(queries.shape).to(queries.dtype)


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
