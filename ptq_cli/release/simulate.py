"""Making a float model quantize its activations and its cache as a release says."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.errors import InputError
from ptq_cli.formats.activations import simulate
from ptq_cli.formats.quantized import Scales, converted
from ptq_cli.formats.schemes import Activations
from ptq_cli.formats.static import KV_CACHE, restore_static, static_slots
from ptq_cli.models.graph import is_expert, module_of
from ptq_cli.release.manifest import QuantizedRecord
from ptq_cli.release.reader import Release, layout_of
from ptq_cli.replay.taps import channel_axis, tap_cache, tap_input


def attach_quantizers(
    model: nn.Module, release: Release, aliases: Mapping[str, nn.Module] | None = None
) -> list[RemovableHandle]:
    """Hooks the release's quantizers of inputs and KV cache onto `model`, and returns the hooks' handles."""
    modules, handles = {**dict(model.named_modules(remove_duplicate=False)), **(aliases or {})}, []

    def find(*paths: str) -> nn.Module | None:
        return next((modules[path] for path in paths if path in modules), None)

    def static(stem: str, scheme: Activations, dtype: str) -> Scales | None:
        return restore_static(static_slots(stem, scheme, dtype), lambda name, slot: release.stored(name, slot).read())

    for name, record in release.manifest.stored.items():
        if isinstance(record, QuantizedRecord) and (scheme := layout_of(record).scheme.activations):
            module = find(record.module, module_of(name))
            if module is None and is_expert(name):
                continue  # transformers joins experts into one tensor, and leaves their inputs in float too
            if module is None:
                raise InputError(f"The model has no module {record.module}, whose inputs this release quantizes.")
            scales = release.input_scale(name, record)
            handles.append(tap_input(module, partial(quantize_input, scheme, scales, channel_axis(module))))
    for name, cache in release.manifest.kv_cache.items():
        if (module := find(cache.module, name)) is None:
            raise InputError(f"The model has no module {cache.module}, whose cache this release quantizes.")
        pair = [static(f"{name}.{kind}", KV_CACHE, cache.scale_dtype) for kind in "kv"]
        handles.append(tap_cache(module, partial(_quantize_cache, pair)))
    return handles


def quantize_input(scheme: Activations, static: Scales | None, axis: int, inputs: Tensor) -> Tensor:
    static = static and converted(static, lambda part: to_torch(part).to(inputs.device))
    return simulate(inputs.movedim(axis, -1), scheme, static).movedim(-1, axis)


def quantize_input_straight_through(scheme: Activations, static: Scales | None, axis: int, inputs: Tensor) -> Tensor:
    """`quantize_input`, with the gradient of leaving the input as it is."""
    rounded = quantize_input(scheme, static, axis, inputs.detach())
    return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded


def _quantize_cache(scales: list[Scales | None], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_input(KV_CACHE, scales[0], -1, keys), quantize_input(KV_CACHE, scales[1], -1, values)
