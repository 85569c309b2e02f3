"""The tensors that hold calibrated scales: of a layer's input, and of an attention module's cache."""

from collections.abc import Callable

import numpy as np

from ptq_cli.base.dtypes import narrow, widen
from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.packing import Slot
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.schemes import TENSOR, Activations

KV_CACHE = Activations(E4M3, TENSOR)


def input_stem(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "input"


def static_slots(stem: str, scheme: Activations | None, dtype: str) -> dict[str, Slot]:
    """The tensors that hold the calibrated scale of `stem`, a name such as "fc.input" or "self_attn.k"."""
    if scheme is None or not scheme.needs_calibration:
        return {}
    if scheme.scale_format.has_global_scale:
        return {f"{stem}_global_scale": Slot("F32", (1,))}
    zero_point = {f"{stem}_zero_point": Slot("I8", (1,))} if scheme.asymmetric else {}
    return {f"{stem}_scale": Slot(dtype, (1,)), **zero_point}


def store_static(stem: str, scales: Scales, dtype: str) -> dict[str, np.ndarray]:
    if scales.outer is not None:
        return {f"{stem}_global_scale": scales.outer}
    stored = {f"{stem}_scale": narrow(scales.values, dtype).reshape(1)}
    if scales.zero_points is not None:
        stored[f"{stem}_zero_point"] = scales.zero_points.astype(np.int8).reshape(1)
    return stored


def restore_static(slots: dict[str, Slot], read: Callable[[str, Slot], np.ndarray]) -> Scales | None:
    stored = [widen(read(name, slot)) for name, slot in slots.items()]
    if not stored:
        return None
    return Scales(stored[0], outer=stored[0]) if next(iter(slots)).endswith("_global_scale") else Scales(*stored)
