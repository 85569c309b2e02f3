"""A 3-D tensor that holds a layer's experts, seen as one matrix for each expert and projection."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, Stack
from ptq_cli.checkpoint.header import StoredTensor

_EXPERTS = re.compile(r"expert|moe")
_PROJECTION = re.compile(r"(?:(.*)\.)?([^.]*(?:proj|linear|w\d|fc\d)[^.]*?)(\.weight)?", re.S)
# transformers loads the matrices of these families only under the names that their first checkpoints had.
_NUMBERED_FAMILIES = ("mixtral", "phimoe", "minimax", "minimax_m2", "lfm2_moe")
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class ExpertMatrix(StoredTensor):
    """One expert's weight as [outputs, inputs], whichever way its stack holds it."""

    stack: StoredTensor
    expert: int
    first_row: int
    is_transposed: bool

    @property
    def is_row_major(self) -> bool:
        return not self.is_transposed

    def read_flat(self, start: int, count: int) -> np.ndarray:
        size, start = self.stack.size // self.stack.shape[0], start + self.first_row * self.shape[1]
        if not self.is_transposed:
            return self.stack.read_flat(self.expert * size + start, count)
        expert = self.stack.read_flat(self.expert * size, size).reshape(self.stack.shape[1:])
        return expert.T.ravel()[start : start + count]

    def release_flat(self, start: int, count: int) -> None:
        size, start = self.stack.size // self.stack.shape[0], start + self.first_row * self.shape[1]
        if not self.is_transposed:
            self.stack.release_flat(self.expert * size + start, count)
        elif start + count == size:  # the matrices of an expert share their pages, so the last one releases them
            self.stack.release_flat(self.expert * size, size)


def is_stack(tensor: StoredTensor) -> bool:
    is_named_so = _EXPERTS.search(tensor.name) and _PROJECTION.fullmatch(tensor.name) and "bias" not in tensor.name
    return len(tensor.shape) == 3 and tensor.size > 0 and tensor.dtype in WEIGHT_DTYPES and bool(is_named_so)


def unstacked(checkpoint: Checkpoint, names: Container[str]) -> Checkpoint:
    """`checkpoint` with each stack among `names` replaced by its experts' matrices."""
    tensors, stacks = {}, {}
    for name, tensor in checkpoint.tensors.items():
        if name not in names or not is_stack(tensor):
            tensors[name] = tensor
            continue
        parts = _matrices(tensor, checkpoint)
        if taken := [part.name for part in parts if part.name in checkpoint.tensors or part.name in tensors]:
            raise InputError(f"{checkpoint.name} holds both {name} and {listing(taken)}. Remove one of the two forms.")
        tensors |= {part.name: part for part in parts}
        stacks[name] = Stack(tensor.shape, tuple(part.name for part in parts), parts[0].is_transposed)
    return replace(checkpoint, tensors=tensors, stacks=stacks) if stacks else checkpoint


def _matrices(stack: StoredTensor, checkpoint: Checkpoint) -> list[ExpertMatrix]:
    tensors, match = checkpoint.tensors, _PROJECTION.fullmatch(stack.name)
    assert match is not None
    prefix, leaf, ending = f"{match[1]}." if match[1] else "", match[2], match[3] or ""
    gate_up, down = (tensors.get(prefix + each + ending) for each in ("gate_up_proj", "down_proj"))
    is_transposed = is_pair = False
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        experts, first, second = down.shape
        is_transposed = gate_up.shape == (experts, second, 2 * first)
        if not (is_pair := is_transposed or gate_up.shape == (experts, 2 * second, first)):
            raise InputError(
                f"{gate_up.name} is {list(gate_up.shape)}, which does not fit the {list(down.shape)} of {down.name}. "
                "Export the model again."
            )
    # GPT-OSS, which has these biases, interleaves its gate and up rows.
    is_halved = is_pair and stack is gate_up and f"{stack.name}_bias" not in tensors
    leaves = ["gate_proj", "up_proj"] if is_halved else [leaf]
    if (checkpoint.config or {}).get("model_type") in _NUMBERED_FAMILIES:
        leaves = [_NUMBERED.get(each, each) for each in leaves]
    outputs, inputs = stack.shape[:0:-1] if is_transposed else stack.shape[1:]
    prefix += "" if prefix.rpartition(".")[0].rpartition(".")[2] == "experts" else "experts."
    shape = (outputs // len(leaves), inputs)
    return [
        ExpertMatrix(
            stack.dtype, shape, f"{prefix}{expert}.{each}.weight", stack.path, -1,
            stack, expert, position * shape[0], is_transposed,
        )
        for expert in range(stack.shape[0])
        for position, each in enumerate(leaves)
    ]  # fmt: skip
