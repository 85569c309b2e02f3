"""A float32 model's linear layers, multiplied in integers on a CPU where that is faster."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ptq_cli.kernel.attention import attend, can_attend
from ptq_cli.kernel.products import LEAST_SIDE, IntegerProducts, Packed, integer_products


def integer_products_for(device: str, dtype: torch.dtype) -> IntegerProducts | None:
    return integer_products() if device == "cpu" and dtype == torch.float32 else None


class IntegerLinears(TorchFunctionMode):
    """In this context, products with a constant matrix take 16-bit integers, and attention is native."""

    def __init__(self, products: IntegerProducts) -> None:
        super().__init__()
        self._products = products
        self._packed: weakref.WeakKeyDictionary[Any, dict[object, Packed]] = weakref.WeakKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and _suits(args[1], args[0]):
            return _with_bias(_Linear.apply(args[0], args[1], self), *args[2:])
        if function is torch.addmm and not kwargs and _suits(args[2], args[1]):  # GPT-2's layers
            return _with_bias(_Linear.apply(args[1], args[2].T, self), args[0])
        if function is scaled_dot_product_attention and len(args) == 3 and can_attend(*args, **kwargs or {}):
            options = (kwargs or {}).get
            return attend(self._products.body, *args, scale=options("scale"), is_causal=options("is_causal", False))
        return function(*args, **kwargs or {})

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """A weight is rounded once, and its codes go when its memory does."""
        known = self._packed.setdefault(weight.untyped_storage(), {})
        if (key := (weight.data_ptr(), weight.shape, weight.stride(), weight._version)) not in known:
            known[key] = self._products.pack(weight)
        return self._products.linear(inputs, known[key])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, linears: IntegerLinears) -> Tensor:
        context.save_for_backward(weight)
        context.linears = linears
        return linears.multiply(inputs, weight)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.linears.multiply(gradients, context.saved_tensors[0].T), None, None


class Int8Weight(nn.Parameter):
    """Stands for a linear layer's weight in a quarter of its memory. Any other use of it gets the rounded values."""

    products: IntegerProducts
    packed: Packed

    @classmethod
    def of(cls, weight: Tensor, products: IntegerProducts) -> "Int8Weight":
        stand_in = cls(weight.new_zeros(()).expand(weight.shape), requires_grad=False)
        stand_in.products, stand_in.packed = products, products.pack_int8(weight)
        return stand_in

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is linear and not kwargs and isinstance(args[1], cls) and args[0].dtype == torch.float32:
                return _with_bias(args[1].products.linear(args[0], args[1].packed), *args[2:])
            is_property = function.__name__ == "__get__"
            if is_property and not isinstance(found := function(*args), Tensor):
                return found
            args, kwargs = tree_map_only(cls, lambda each: each.packed.values(), (args, kwargs or {}))
            return function(*args, **kwargs)


def large_linears(part: nn.Module) -> Iterator[nn.Linear]:
    return (each for each in part.modules() if type(each) is nn.Linear and min(each.weight.shape) >= LEAST_SIDE)


def narrow_to_int8(part: nn.Module, products: IntegerProducts) -> None:
    for module in large_linears(part):
        if not isinstance(module.weight, Int8Weight):
            module.weight = Int8Weight.of(module.weight, products)


def _suits(weight: Tensor, inputs: Tensor) -> bool:
    is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in (weight, inputs))
    return is_plain and weight.ndim == 2 and min(weight.shape) >= LEAST_SIDE and not weight.requires_grad


def _with_bias(outputs: Tensor, bias: Tensor | None = None) -> Tensor:
    return outputs if bias is None else outputs.add_(bias)
