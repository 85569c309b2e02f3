"""The quantized model, whole in memory, with a factor to learn for each scale and each channel of a norm."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_numpy, to_torch
from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.quantized import Scales
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.plan.groups import stored_together
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.release.simulate import quantize_input_straight_through
from ptq_cli.release.values import Read, written_input_scale
from ptq_cli.replay.taps import channel_axis, hooked, tap_input
from ptq_cli.rounding.solve import may_move_scales
from ptq_cli.scales.choose import grid_of
from ptq_cli.scales.terms import rounded_factors


@dataclass(frozen=True)
class Stretched:
    """A parameter that is its start, in groups, times a factor for each group."""

    parameter: nn.Parameter
    output_axis: int
    start: Tensor
    """As [outputs, groups, the rest]. A norm has one channel in each group."""
    log_factors: Tensor
    step: float
    """The size of a change that matters, which sets the learning rate."""

    @classmethod
    def of(cls, parameter: nn.Parameter, output_axis: int, groups: int, step: float) -> "Stretched":
        start = parameter.data.movedim(output_axis, 0)
        start = start.reshape(len(start), groups, -1)
        return cls(parameter, output_axis, start, start.new_zeros((*start.shape[:2], 1), dtype=torch.float32), step)

    def install(self) -> None:
        # Factors this near to 1 would be lost in bf16.
        values = (self.start * self.log_factors.exp()).to(self.start.dtype)
        shape = self.parameter.movedim(self.output_axis, 0).shape
        self.parameter.data = values.view(shape).movedim(0, self.output_axis).contiguous()

    def take_gradient(self) -> Tensor:
        """The gradient of `log_factors`, from that of the parameter, which it frees."""
        assert self.parameter.grad is not None
        along = self.parameter.grad.mul_(self.parameter.data).movedim(self.output_axis, 0)
        self.parameter.grad = None
        return along.reshape(self.start.shape).sum(dim=2, keepdim=True, dtype=torch.float32)


class Student:
    def __init__(self, plan: Plan, stream: StreamedModel, read_written: Read) -> None:
        """`stream` holds all blocks of the model as it was written."""
        self.stream, self._plan, self._read_written = stream, plan, read_written
        self._modules = stream.modules_of({layer.name: layer.role.module for layer in plan.layers})
        self.scales: dict[str, Stretched] = {}
        self.norms: dict[str, Stretched] = {}
        for name, module in self._modules.items():
            layer, weight = plan.by_name[name], module.get_parameter("weight")
            if _has_free_scales(layer) and weight.shape == layer.tensor.shape:
                element, groups = layer.scheme.element, layer.shape[1] // stored_together(layer)
                self.scales[name] = Stretched.of(weight, layer.output_axis, groups, element.last_step / element.highest)
        step = max(layer.scheme.element.last_step / layer.scheme.element.highest for layer in plan.layers)
        parameters, uses = dict(stream.model.named_parameters()), Counter(stream.sources.values())
        for key, name in stream.sources.items():
            is_norm = name in plan.kept and plan.graph.roles[name].kind == "norm" and name.endswith("weight")
            if is_norm and uses[name] == 1 and key in parameters and parameters[key].ndim == 1:
                self.norms |= {name: Stretched.of(parameters[key], 0, 1, step)} if _is_float(plan, name) else {}
        self.tuned = self.scales | self.norms
        self.gradients = {name: torch.zeros_like(each.log_factors).double() for name, each in self.tuned.items()}
        """Summed in float64, so that it does not matter which worker had which batch."""

    def install(self) -> None:
        for each in self.tuned.values():
            each.install()

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """A context in which inputs are quantized as the scheme says, and a backward pass adds to `gradients`."""

        def collect(name: str, _: Tensor) -> None:
            self.gradients[name] += self.tuned[name].take_gradient()

        self.stream.model.requires_grad_(False)
        parameters = {name: each.parameter.requires_grad_() for name, each in self.tuned.items()}
        taps = (each.register_post_accumulate_grad_hook(partial(collect, name)) for name, each in parameters.items())
        with hooked(taps), contextlib.ExitStack() as inputs:
            for name, module in self._modules.items():
                if scheme := (layer := self._plan.by_name[name]).scheme.activations:
                    static = written_input_scale(layer, self._read_written)
                    quantize = partial(quantize_input_straight_through, scheme, static, channel_axis(module))
                    inputs.enter_context(tap_input(module, quantize))
            yield

    def stretched_scales(self, layer: Layer, written: Scales) -> Scales:
        """The layer's scales under their factors, as the file can hold them."""
        factors = self.scales[layer.name].log_factors.exp().cpu()
        if written.terms is not None:
            terms = written.terms.copy()
            terms[..., 0] = rounded_factors(terms[..., 0] * to_numpy(factors))
            return Scales.of_terms(terms, layer.scheme.element)
        values = to_torch(written.values) * factors[..., 0]
        stored = grid_of(layer.settings, layer.scale_dtype, None).store(values.reshape(-1, 1), "nearest")
        return replace(written, values=to_numpy(stored.view_as(values)))


def _has_free_scales(layer: Layer) -> bool:
    """Whether each scale, or GGUF block's factor, is a float of its own. Coarser ones jump where they should creep."""
    settings, width = layer.settings, layer.scheme.block.size(layer.shape)[1]
    is_float = settings.shaping.format == "float" and not layer.scheme.scale_format.is_microscaling
    if layer.scheme.has_terms:
        return not settings.shaping.is_affine
    return is_float and may_move_scales(settings) and layer.shape[1] % width == 0


def _is_float(plan: Plan, name: str) -> bool:
    return plan.source.tensors[name].dtype in LIMITS
