"""While a model is traced, putting ONNX Runtime's quantized operators in place of its calls on quantized weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.onnx.ops import symbolic, symbolic_multi_out
from torch.overrides import TorchFunctionMode

from ptq_cli.targets.onnx.weights import InputGrid, OnnxWeight, OnnxWeights, grid_over

OPSET = 20
_AUTO_PADS = {"same": "SAME_UPPER", "valid": "VALID"}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


@dataclass(frozen=True)
class _Convolved:
    """A convolution of integers, with all that has since been folded into it."""

    run: Callable[[Tensor, Tensor], Tensor]
    """From the weight and the bias."""
    weight: OnnxWeight
    input_scale: np.float32
    gains: np.ndarray
    bias: np.ndarray
    ends: tuple[float, float] | None
    is_rectified: bool = False


class QuantizedOperators(TorchFunctionMode):
    """`names` gives the path of each of the model's tensors by its id, and `constant` a stored array by its name.

    Going by calls and not by modules also finds tied weights, and layers with a forward pass of their own.
    """

    def __init__(self, weights: OnnxWeights, names: Mapping[int, str], constant: Callable[[str], Tensor]) -> None:
        super().__init__()
        self._weights, self._names, self._constant = weights, names, constant
        self._convolved: dict[int, tuple[Tensor, int, _Convolved]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, place = kwargs or {}, 2 if function is torch.addmm else 1
        given = args[place] if len(args) > place else kwargs.get("weight")
        if weight := self._weights.by_path.get(self._names.get(id(given), "")):
            if function is functional.linear:
                return self._linear(args[0], weight, args[2] if len(args) > 2 else kwargs.get("bias"))
            if function is torch.addmm and weight.output_axis == 1 and not kwargs:
                return self._linear(args[1], weight, args[0])
            if function is functional.embedding:
                return self._embedding(args[0], weight)
            if function in (*_CONVOLUTIONS, *_TRANSPOSED) and len(args) > 6:
                return self._convolution(function, args[0], weight, args[2], args[3:])
        if args and (convolved := self._as_convolved(args[0])) and not convolved.is_rectified:
            if function is functional.batch_norm and (folded := self._with_norm(convolved, given, kwargs)):
                return self._emit(folded)
            if function in (functional.relu, torch.relu) and convolved.ends:
                if kwargs.get("inplace"):  # for any code that goes on with the argument
                    function(*args, **kwargs)
                return self._emit(replace(convolved, ends=(0, convolved.ends[1]), is_rectified=True))
        return function(*args, **kwargs)

    def _stored(self, weight: OnnxWeight, part: str) -> Tensor:
        return self._constant(f"{weight.name}.{part}")

    def _scales(self, weight: OnnxWeight) -> Tensor:
        scales = self._stored(weight, "scales")
        return scales.float() * self._stored(weight, "unit") if "unit" in weight.arrays else scales

    def _linear(self, inputs: Tensor, weight: OnnxWeight, bias: Tensor | None) -> Tensor:
        (rows, columns), codes, scales = weight.shape, self._stored(weight, "codes"), self._scales(weight)
        shape = (*inputs.shape[:-1], rows)
        if isinstance(weight.inputs, InputGrid):
            found = self._on_grid(inputs, weight.inputs) @ self._dequantized(codes, scales, axis=1)
        elif weight.inputs == "batch":
            rounded, scale, zero_point = self._dynamic(inputs)
            found = self._product(rounded, zero_point, codes, shape).float() * (scale * scales)
        elif weight.inputs == "token":
            steps = (inputs.abs().amax(-1, keepdim=True) / 127.5).clamp(min=2.0**-126)
            one, middle = torch.tensor(1.0), torch.tensor(128, dtype=torch.uint8)
            rounded = _node("QuantizeLinear", inputs / steps, one, middle, dtype=torch.uint8, shape=inputs.shape)
            found = self._product(rounded, middle, codes, shape).float() * scales * steps
        else:
            groups = -(-columns // weight.group)
            given = [inputs, codes if codes.ndim == 3 else codes.view(rows, groups, -1), scales.expand(rows, groups)]
            given += [self._stored(weight, "zero_points")] if "zero_points" in weight.arrays else []
            sizes = {"K": columns, "N": rows, "bits": weight.bits, "block_size": weight.group}
            found = _node("com.microsoft::MatMulNBits", *given, dtype=torch.float32, shape=shape, **sizes)
        return found if bias is None else found + bias

    def _product(self, inputs: Tensor, zero_point: Tensor, codes: Tensor, shape: Sequence[int]) -> Tensor:
        middle = torch.tensor(128 * (codes.dtype == torch.uint8), dtype=codes.dtype)
        return _node("MatMulInteger", inputs, codes, zero_point, middle, dtype=torch.int32, shape=shape)

    def _embedding(self, indices: Tensor, weight: OnnxWeight) -> Tensor:
        codes, scales, columns = self._stored(weight, "codes"), self._scales(weight), weight.shape[1]
        if weight.bits == 8:
            levels = functional.embedding(indices, codes)[..., :columns].float() - 128
            return levels * functional.embedding(indices, scales)
        sizes, shape = {"bits": 4, "block_size": weight.group, "quantize_axis": 1}, (*indices.shape, columns)
        name = "com.microsoft::GatherBlockQuantized"
        return _node(name, codes, indices.long(), scales, dtype=torch.float32, shape=shape, **sizes)

    def _convolution(
        self, function: Any, inputs: Tensor, weight: OnnxWeight, bias: Tensor | None, settings: Sequence[Any]
    ) -> Tensor:
        codes, scales = self._stored(weight, "codes"), self._scales(weight)
        if weight.inputs is None:
            # ONNX Runtime works this out once, as it loads the model.
            values = (codes.float() - self._stored(weight, "zero_points")) * scales
            values = values.flatten(1)[:, : weight.shape[1]].view(weight.shape[0], -1, *weight.kernel)
            return function(inputs, values.transpose(0, weight.output_axis), bias, *settings)  # type: ignore[no-any-return]
        if isinstance(weight.inputs, InputGrid):
            rounded, zeros = self._on_grid(inputs, weight.inputs), np.zeros(weight.shape[0], np.float32)
            own = zeros if bias is None else self._weights.floats[self._names[id(bias)]]
            ends = self._weights.output_ranges.get(weight.module)

            def run(values: Tensor, offsets: Tensor) -> Any:
                return function(rounded, values, offsets, *settings)

            return self._emit(_Convolved(run, weight, np.float32(weight.inputs.scale), zeros + 1, own, ends))
        (rounded, scale, zero_point), (stride, padding, dilation, groups) = self._dynamic(inputs), settings
        sizes: dict[str, Any] = {"strides": list(stride), "dilations": list(dilation), "group": groups}
        sizes |= {"auto_pad": _AUTO_PADS[padding]} if isinstance(padding, str) else {"pads": [*padding] * 2}
        middle, like = torch.tensor(128, dtype=torch.uint8), function(inputs, codes.float(), None, *settings)
        sums = _node("ConvInteger", rounded, codes, zero_point, middle, dtype=torch.int32, shape=like.shape, **sizes)
        by_channel = (-1, *[1] * len(weight.kernel))
        found = sums.float() * (scale * scales.view(by_channel))
        return found if bias is None else found + bias.view(by_channel)

    def _emit(self, convolved: _Convolved, grid: InputGrid | None = None) -> Tensor:
        """The pattern that ONNX Runtime makes a QLinearConv of. One that nothing uses is dropped from the graph."""
        scales = convolved.weight.arrays["scales"] * convolved.gains
        steps = scales * convolved.input_scale
        # A channel whose gain is next to nothing needs a coarser step, for its bias to fit.
        floor = np.abs(convolved.bias) / 2**30 + np.float32(2.0**-100)
        steps, scales = (
            np.where(np.abs(steps) < floor, a, b) for a, b in ((floor, steps), (floor / convolved.input_scale, scales))
        )
        sums = torch.tensor(np.round(convolved.bias / steps).astype(np.int32))
        values = self._dequantized(self._stored(convolved.weight, "codes"), torch.tensor(scales), axis=0)
        found = convolved.run(values, self._dequantized(sums, torch.tensor(steps), axis=0))
        if convolved.ends:
            found = self._on_grid(found, grid or grid_over(*convolved.ends))
        self._convolved[id(found)] = found, found._version, convolved
        return found

    def _as_convolved(self, tensor: object) -> _Convolved | None:
        found = self._convolved.get(id(tensor))
        return found[2] if found and found[0]._version == found[1] else None

    def _with_norm(self, convolved: _Convolved, means: object, kwargs: Mapping[str, Any]) -> _Convolved | None:
        path = self._names.get(id(means), "").removesuffix(".running_mean")
        if kwargs.get("training") or f"{path}.running_var" not in self._weights.floats:
            return None
        mean, variance = (self._weights.floats[f"{path}.running_{each}"] for each in ("mean", "var"))
        gains = self._weights.floats.get(f"{path}.weight", 1) / np.sqrt(variance + np.float32(kwargs["eps"]))
        bias = (convolved.bias - mean) * gains + self._weights.floats.get(f"{path}.bias", 0)
        return replace(convolved, gains=convolved.gains * gains, bias=bias, ends=self._weights.output_ranges.get(path))

    def _on_grid(self, values: Tensor, grid: InputGrid) -> Tensor:
        # A convolution can round straight to the next one's grid, which also does the work of a ReLU between them.
        convolved = self._as_convolved(values)
        if convolved and convolved.ends and (grid.zero_point == 0 or not convolved.is_rectified):
            return self._emit(convolved, grid)
        scale, zero_point = torch.tensor(grid.scale), torch.tensor(grid.zero_point, dtype=torch.uint8)
        codes = _node("QuantizeLinear", values, scale, zero_point, dtype=torch.uint8, shape=values.shape)
        return _node("DequantizeLinear", codes, scale, zero_point, dtype=torch.float32, shape=values.shape)

    def _dynamic(self, values: Tensor) -> Sequence[Tensor]:
        dtypes, shapes = [torch.uint8, torch.float32, torch.uint8], [values.shape, (), ()]
        return symbolic_multi_out("DynamicQuantizeLinear", [values], dtypes=dtypes, shapes=shapes, version=OPSET)

    def _dequantized(self, codes: Tensor, scales: Tensor, axis: int) -> Tensor:
        middle = torch.tensor(np.full(len(scales), 128 * (codes.dtype == torch.uint8)).tolist(), dtype=codes.dtype)
        given = (codes, scales) if codes.dtype == torch.int32 else (codes, scales, middle)
        return _node("DequantizeLinear", *given, dtype=torch.float32, shape=codes.shape, axis=axis)


def _node(name: str, *inputs: Tensor, dtype: torch.dtype, shape: Sequence[int], **attributes: Any) -> Tensor:
    return symbolic(name, inputs, attributes, dtype=dtype, shape=shape, version=1 if "::" in name else OPSET)
