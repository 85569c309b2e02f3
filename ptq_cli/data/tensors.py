"""A .safetensors or .npz file of the model's own arguments, with samples along the first axis."""

import inspect
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.header import read_header
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample

TENSOR_SUFFIXES = (".safetensors", ".npz")

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def tensor_dataset(named: Dataset, path: Path, request: Request, reader: Reader) -> Dataset:
    # Token dumps are often uint16, which torch can hardly compute with.
    tensors = _read(path)
    tensors |= {name: t.long() for name, t in tensors.items() if name.endswith("_ids") or t.dtype in _UNSIGNED}
    if any(tensor.ndim < 2 for name, tensor in tensors.items() if name.endswith("input_ids")):
        raise InputError(f"The token ids in {path} must have the shape [samples, tokens].")
    counts = {len(tensor) if tensor.ndim else 0 for tensor in tensors.values()}
    if len(counts) != 1 or 0 in counts:
        shapes = listing((f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()), 6) or "nothing"
        raise InputError(f"Every tensor of {path} must hold the same samples along its first axis. It has {shapes}.")
    labels = tensors.pop("labels", tensors.pop("label", None))
    parameters = inspect.signature(reader.model.forward).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
    unknown = tensors.keys() - {*names, "attention_mask"}
    if not tensors or (unknown and len(tensors) > 1):
        raise InputError(f"The model takes {listing(names, 8)}, and {path} holds {listing(tensors, 8) or 'no input'}.")
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise InputError(f"{name!r} in {path} holds NaN or Inf values.")
    rows = (
        ({name: t[row] for name, t in tensors.items()}, None if labels is None else labels[row])
        for row in range(counts.pop())
    )
    lacks_decoder = reader.is_encoder_decoder and "decoder_input_ids" in names
    lacks_decoder &= not any(name.startswith("decoder_input") for name in tensors)
    everything = [
        sample for row in rows if (sample := _unpadded(*(_with_decoder(*row, reader) if lacks_decoder else row)))
    ]
    notes = list(named.notes)
    if lacks_decoder and (labels is None or labels.ndim < 2):
        notes.append(
            f"{path.name} has no labels, so the decoder sees only its first token. Add them for better results."
        )
    if not everything:
        raise InputError(f"The attention mask of {path} hides every sample.")
    drawn, spare = request.draw_apart(everything, (each.tokens for each in everything))
    if longest := max(len(sample.inputs.get("input_ids", ())) for sample in drawn):
        reader.seq_len(longest)
    dropped = sum(sample.tokens for sample in everything) - sum(sample.tokens for sample in drawn)
    return replace(named, samples=drawn, held_back=spare, notes=notes, seq_len=longest or None, tokens_dropped=dropped)


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() == ".safetensors":
        return {name: to_torch(tensor.read()) for name, tensor in sorted(read_header(path).items())}
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in sorted(arrays.files)}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npz file of numeric arrays ({type(error).__name__}).") from None


def _with_decoder(
    inputs: dict[str, Tensor], label: Tensor | None, reader: Reader
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Gives the decoder its targets, one step behind, as training does. Negative ones are padding."""
    start = torch.tensor([reader.decoder_start])
    if label is None or label.ndim != 1 or label.is_floating_point() or not len(targets := label[label >= 0].long()):
        return inputs | {"decoder_input_ids": start}, label if label is not None and label.ndim == 0 else None
    inputs = {name: each for name, each in inputs.items() if name != "decoder_attention_mask"}
    return inputs | {"decoder_input_ids": torch.cat([start, targets[:-1]])}, targets


def _unpadded(inputs: dict[str, Tensor], label: Tensor | None) -> Sample | None:
    """Cuts out the positions that a mask hides, and drops the mask."""
    for prefix in ("", "decoder_"):
        if (mask := inputs.get(f"{prefix}attention_mask")) is None or mask.ndim != 1:
            continue
        keep = inputs.pop(f"{prefix}attention_mask") != 0
        if not keep.any():
            return None
        for name, tensor in inputs.items():
            if name.startswith("decoder_") == bool(prefix) and name != "pixel_values" and tensor.ndim:
                if tensor.shape[0] == len(keep):
                    inputs[name] = tensor[keep]
                elif tensor.shape[-1] == len(keep):
                    inputs[name] = tensor[..., keep]
        if prefix and label is not None and label.shape == keep.shape:
            label = label[keep]
    is_target = label is not None and (label.ndim == 0 or "decoder_input_ids" in inputs)
    return Sample(inputs, label if is_target else None)
