"""A model's linear layers, on a CPU's fastest products."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ptq_cli.kernel.attention import attend, can_attend
from ptq_cli.kernel.floats import float_product
from ptq_cli.kernel.products import LEAST_SIDE, ByteProducts, IntegerProducts, Packed, fastest_products

# Of the gain on random inputs. Below it terms cancel, and above it an offset dwarfs the rest. Either way the error of
# bytes would drown what matters, as it does in Pythia's attention.
_GAINS_FOR_BYTES = 0.35, 4.0
_TRIED_POSITIONS = 16


def integer_products_for(device: str, dtype: torch.dtype, *, may_be_coarse: bool = False) -> IntegerProducts | None:
    """Those that are faster than a model's own products in `dtype`."""
    products = fastest_products(dtype, may_be_coarse=may_be_coarse) if device == "cpu" else None
    # 16-bit integers are only as fast as bf16.
    return products if dtype == torch.float32 or isinstance(products, ByteProducts) else None


class FloatLinears(TorchFunctionMode):
    """In this context, large float32 layers take `float_product`, which has no gradient."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and type(args[1]) is nn.Parameter and _suits(args[1], args[0]):
            rows = float_product(args[0].reshape(-1, args[0].shape[-1]), args[1].T)
            return _with_bias(rows.view(*args[0].shape[:-1], len(args[1])), *args[2:])
        return function(*args, **kwargs or {})


class IntegerLinears(TorchFunctionMode):
    """In this context, products with a constant matrix take integers, and attention is native."""

    def __init__(self, products: IntegerProducts) -> None:
        super().__init__()
        self._products = products
        self._packed: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and _suits(args[1], args[0]):
            return _with_bias(_Linear.apply(args[0], args[1], self), *args[2:])
        if function is torch.addmm and not kwargs and _suits(args[2], args[1]):  # GPT-2's layers
            return _with_bias(_Linear.apply(args[1], args[2].T, self), args[0])
        if function is scaled_dot_product_attention and len(args) == 3 and can_attend(*args, **kwargs or {}):
            return attend(self._products.body, *args, **kwargs or {})
        return function(*args, **kwargs or {})

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """A weight is rounded once, and its codes go when its memory does."""
        products, by_view = self._products, self._packed.setdefault(weight.untyped_storage(), {})
        known = by_view.setdefault((weight.data_ptr(), weight.shape, weight.stride(), weight._version), {})

        def product(each: IntegerProducts) -> Tensor:
            if each not in known:
                known[each] = each.pack(weight)
            return each.linear(inputs, known[each])

        outputs = product(products)
        if isinstance(products, ByteProducts):
            if "norm" not in known:
                known["norm"] = float(torch.linalg.vector_norm(weight)) / weight.shape[1] ** 0.5
            least, most = (each * known["norm"] for each in _GAINS_FOR_BYTES)
            if not least <= _median_gain(inputs, outputs) <= most:
                return product(IntegerProducts(products.body))
        return outputs


def _median_gain(inputs: Tensor, outputs: Tensor) -> float:
    """An output's norm over its input's, at a few positions."""
    # An odd stride does not keep landing on the same position of each sample.
    step = inputs.shape[:-1].numel() // _TRIED_POSITIONS | 1
    before, after = (torch.linalg.vector_norm(x.reshape(-1, x.shape[-1])[::step], dim=1) for x in (inputs, outputs))
    return float((after / before).nanmedian())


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
    """Stands for a linear layer's weight in a byte for each value. Any other use of it gets the rounded values."""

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
            if function is linear and not kwargs and isinstance(args[1], cls) and args[0].dtype == args[1].dtype:
                return _with_bias(args[1].products.linear(args[0], args[1].packed), *args[2:])
            is_property = function.__name__ == "__get__"
            if is_property and not isinstance(found := function(*args), Tensor):
                return found
            args, kwargs = tree_map_only(
                cls, lambda each: each.products.values(each.packed).to(each.dtype), (args, kwargs or {})
            )
            return function(*args, **kwargs)


def large_linears(part: nn.Module) -> Iterator[nn.Linear]:
    return (each for each in part.modules() if type(each) is nn.Linear and min(each.weight.shape) >= LEAST_SIDE)


def narrow_to_int8(part: nn.Module, products: IntegerProducts) -> None:
    for module in large_linears(part):
        if not isinstance(module.weight, Int8Weight):
            module.weight = Int8Weight.of(module.weight, products)


def _suits(weight: Tensor, inputs: Tensor) -> bool:
    is_plain = weight.is_cpu and weight.dtype == inputs.dtype and weight.dtype in (torch.float32, torch.bfloat16)
    return is_plain and weight.ndim == 2 and min(weight.shape) >= LEAST_SIDE and not weight.requires_grad


def _with_bias(outputs: Tensor, bias: Tensor | None = None) -> Tensor:
    return outputs if bias is None else outputs.add_(bias)
