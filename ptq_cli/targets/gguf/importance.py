"""llama.cpp's importance matrix: the mean square of each layer's inputs, as llama-imatrix writes it."""

import io
import struct
from pathlib import Path

import numpy as np

from ptq_cli.base.dtypes import widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.files import reading
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import NOT_FETCHED
from ptq_cli.targets.gguf.layout import GgufLayout
from ptq_cli.targets.gguf.mix_types import block_of
from ptq_cli.targets.gguf.reader import read_gguf

_SUMS, _COUNTS = ".in_sum2", ".counts"
_FED_BY = {"attn_q": "attn_norm", "attn_qkv": "attn_norm", "ffn_up": "ffn_norm"}
# What a norm's epsilon, or fine-tuning, can make of a mean square of 1.
_NORMALIZED = (0.7, 1.15)


def read_importance(path: Path, layout: GgufLayout, source: Checkpoint) -> dict[str, np.ndarray]:
    """The importance of each column, by the source's name for a layer. Raises InputError for another model's matrix."""
    with reading(path), path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    means = _in_gguf(path) if is_gguf else _in_older_form(path)
    if broken := [name for name, each in means.items() if not ((each >= 0) & (each < np.inf)).all()]:
        raise InputError(f"{path} has values that are negative or not finite, for {listing(broken, 2)}. Make it again.")
    if why := _mismatch(means, layout, source):
        raise InputError(
            f"{path} is the importance matrix of another model: {why}. Give this model's, or --calib DATA."
        )
    found = {}
    for tensor in (each for each in layout.tensors if each.name in means and each.can_be_a_layer):
        matrices = means[tensor.name].reshape(-1, tensor.shape[-1])
        for number, part in enumerate(tensor.parts):
            if (own := matrices[number * len(matrices) // len(tensor.parts)]).any():  # or no token reached the expert
                found[part.source] = own
    return found


def _in_gguf(path: Path) -> dict[str, np.ndarray]:
    tensors = read_gguf(path).tensors
    names = [name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)]
    if not names or any(name + _COUNTS not in tensors for name in names):
        raise InputError(f"{path} is a GGUF file, but no importance matrix. Give --calib what llama-imatrix wrote.")
    means = {}
    for name in names:
        sums, counts = tensors[name + _SUMS].values(), tensors[name + _COUNTS].values().reshape(-1, 1)
        if len(sums) != len(counts):
            raise InputError(f"{path} is damaged: the sums and the counts of {name} differ in number.")
        means[name] = (sums / counts.clip(1)).ravel()
    return means


def _in_older_form(path: Path) -> dict[str, np.ndarray]:
    with reading(path):
        file, means = io.BytesIO(path.read_bytes()), {}

    def number() -> int:
        return int(struct.unpack("<I", file.read(4))[0])

    try:
        for _ in range(number()):
            name, calls, count = file.read(number()).decode(), number(), number()
            means[name] = np.frombuffer(file.read(4 * count), "<f4", count) / np.float32(calls or 1)
    except (struct.error, ValueError) as error:
        if kinds := [kind for signature, kind in NOT_FETCHED if file.getvalue().lstrip().startswith(signature)]:
            raise InputError(f"{path} is no importance matrix: it seems to be {kinds[0]}") from error
        raise InputError(f"{path} is no importance matrix, or is truncated. Download or make it again.") from error
    return means


def _mismatch(means: dict[str, np.ndarray], layout: GgufLayout, source: Checkpoint) -> str | None:
    tensors = {each.name: each for each in layout.tensors}
    for name in sorted(means.keys() & tensors.keys()):
        if means[name].size != (columns := tensors[name].size // (1, *tensors[name].shape)[-2]):
            return f"it has {means[name].size:,} columns for {name}, and the model has {columns:,}"
    ours = {name for name, each in tensors.items() if name.startswith("blk.") and each.takes_q8_0}
    if foreign := sorted(name for name in means if block_of(name) > max(map(block_of, tensors))):
        return f"the model has no {foreign[0]}"
    # Draft layers are never run, and converters differ in what they fuse.
    if 2 * len(ours & means.keys()) <= len(ours):
        return f"it lacks {listing(sorted(ours - means.keys()), 2)}"
    # Divided by the norm's weight, what follows a norm has a mean square of 1, whatever the text.
    ratios = []
    for name in ours & means.keys():
        block, _, kind = name.removesuffix(".weight").rpartition(".")
        norm = f"{block}.{_FED_BY.get(kind)}"
        if (weight := layout.source_of(f"{norm}.weight")) and f"{norm}.bias" not in tensors:
            gains = np.square(tensors[f"{norm}.weight"].of_source(widen(source.tensors[weight].read())))
            ratios += [np.mean(means[name] / gains)] if gains.shape == means[name].shape and gains.all() else []
    if ratios and not _NORMALIZED[0] < np.median(ratios) < _NORMALIZED[1]:
        return "its values do not fit this model's norms"
    return None
