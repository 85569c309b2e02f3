"""Running transformers' own loader on the meta device, to learn how it would take a checkpoint without reading one."""

import contextlib
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from unittest import mock

import numpy as np
import torch

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.dtypes import DTYPES
from ptq_cli.base.errors import InputError, first_line, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.layout import Slot
from ptq_cli.models.architecture import UnknownModelError, class_for, is_optional, key_renamer, load_state, quietly
from ptq_cli.models.code import ModelCode


@dataclass(frozen=True)
class LoadReport:
    """What the transformers class named `loader` would do with a checkpoint's tensors."""

    loader: str
    is_named: bool
    """Whether the config names that class. If not, it is the family's usual one, and its head is not judged."""
    missing: list[str]
    """Tensors that it would fill with random values."""
    optional: list[str]
    """Missing tensors that the model's usual outputs do not depend on."""
    unexpected: list[str]
    """Tensors that it would drop, by their names in the checkpoint."""
    misshapen: list[str]

    def faults(self, unused: Container[str] = ()) -> Iterator[str]:
        """Describes each kind of fault in half a sentence. The tensors in `unused` may be dropped without fault."""
        unexpected = [name for name in self.unexpected if name not in unused]
        kinds = {"needs": self.missing, "has no place for": unexpected, "has other shapes for": self.misshapen}
        return (f"{self.loader} {verb} {listing(names)}" for verb, names in kinds.items() if names)


def can_dry_load(names: Iterable[str]) -> bool:
    """False if `names` has packed experts and compressed-tensors (0.18, SGLang's pin) cannot unpack them on meta."""
    has_packed_experts = any(re.search(r"(^|\.)experts\..*\.weight_shape$", name) for name in names)
    return not (has_packed_experts and version("compressed-tensors").startswith("0.18."))


def dry_load(checkpoint: Checkpoint, tensors: Mapping[str, Slot], code: ModelCode) -> LoadReport:
    """Loads empty `tensors` into the class that the checkpoint's config names, under any quantization_config there.

    Raises InputError, with half a sentence, if there is no such class or its loader fails.
    """
    state = {name: _on_meta(slot) for name, slot in tensors.items()}
    is_quantized = "quantization_config" in (settings := checkpoint.config or {})
    with quietly(), contextlib.ExitStack() as stack:
        if is_quantized:
            from compressed_tensors.logger import logger

            logger.disable("compressed_tensors")
            stack.callback(logger.enable, "compressed_tensors")
            # Under several workers, compressed-tensors would share the layers out, and wait for the others forever.
            stack.enter_context(mock.patch("torch.distributed.is_initialized", return_value=False))
            # Older transformers end a load under `dequantize` by unpacking the whole model, which needs its values.
            stack.enter_context(mock.patch("compressed_tensors.compressors.ModelCompressor.decompress_model"))
        try:
            cls, config = class_for(settings, checkpoint, code)
        except UnknownModelError:  # then the one that transformers' Auto classes pick
            cls, config = class_for(settings | {"architectures": None}, checkpoint, code)
        try:
            options = {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True}
            model, report = load_state(cls, config, state, **options)
        except Exception as error:
            # Those errors only point at a report in the log, or list patterns.
            is_conversion = re.search("`CONVERSION`|^source keys=", str(error))
            cause = "it cannot merge or split the tensors of a quantized model" if is_conversion else first_line(error)
            raise InputError(f"{cls.__name__} fails to load it ({cause})") from error
    rename, own = key_renamer(model), model.state_dict()
    stored_as = {rename(name)[0]: name for name in tensors} if report["unexpected_keys"] else {}
    prefix = "" if config.architectures or model.base_model is model else f"{model.base_model_prefix}."
    # Integer buffers, such as positions and counters, are computed and not learned.
    absent = [key for key in report["missing_keys"] if key.startswith(prefix) and _is_learned(key, own[key])]
    return LoadReport(
        cls.__name__,
        is_named=bool(config.architectures),
        missing=sorted(key for key in absent if not is_optional(key)),
        optional=sorted(filter(is_optional, absent)),
        unexpected=sorted(stored_as.get(key, key) for key in report["unexpected_keys"]),
        misshapen=sorted(
            f"{key} ({list(wanted)}, not {list(found)})"
            for key, found, wanted in report["mismatched_keys"]
            if not (is_quantized and _is_padding(found, wanted))
        ),
    )


def _is_padding(found: torch.Size, wanted: torch.Size) -> bool:
    """Whether the shapes differ only by a packed row's padding, which compressed-tensors takes for columns on meta."""
    widths = (-(-wanted[-1] * bits // 32) * 32 // bits for bits in range(2, 9))
    return len(wanted) > 1 and found[:-1] == wanted[:-1] and found[-1] in widths


def _is_learned(key: str, tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or re.search(r"\.(weight|input)(_\w+)?$", key) is not None


def _on_meta(slot: Slot) -> torch.Tensor:
    return torch.empty(slot.shape, dtype=to_torch(np.empty(0, DTYPES[slot.dtype])).dtype, device="meta")
