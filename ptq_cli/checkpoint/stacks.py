"""A tensor that holds a layer's experts, seen as one matrix for each expert and projection."""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, Stack
from ptq_cli.checkpoint.header import StoredTensor

_EXPERTS = re.compile(r"expert|moe")
_PROJECTION = re.compile(r"(?:(.*)\.)?([^.]*(?:proj|linear|w\d|fc\d)[^.]*?)(\.weight)?", re.S)
# DBRX's stacks are 2-D, and its config says of how many experts.
_FLAT = re.compile(r"(.*\.ffn\.experts)\.mlp\.(w1|v1|w2)", re.S)
# transformers loads the matrices of these families only under the names that their first checkpoints had.
_NUMBERED_FAMILIES = ("mixtral", "phimoe", "minimax", "minimax_m2", "lfm2_moe")
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class _Pair:
    """Two stacks, of which the first holds each expert's gate and up rows. Their shapes give their orientation."""

    gate_up: str
    down: str
    is_split: bool = True
    """Whether runtimes take its experts as gate_proj, up_proj and down_proj."""


# By the ends of their names, as transformers' conversion tables have them.
_PAIRS = (
    _Pair("gate_up_proj", "down_proj"),
    _Pair("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),  # Granite
    _Pair("experts.fc1", "experts.fc2", is_split=False),  # Aria
)


@dataclass(frozen=True)
class ExpertMatrix(StoredTensor):
    """One expert's weight as [outputs, inputs], whichever way its stack holds it."""

    stack: StoredTensor
    expert: int
    first_row: int
    is_transposed: bool
    extent: tuple[int, int]
    """The shape of the expert's part of the stack."""

    @property
    def is_row_major(self) -> bool:
        return not self.is_transposed

    def read_flat(self, start: int, count: int) -> np.ndarray:
        size, start = math.prod(self.extent), start + self.first_row * self.shape[1]
        if not self.is_transposed:
            return self.stack.read_flat(self.expert * size + start, count)
        expert = self.stack.read_flat(self.expert * size, size).reshape(self.extent)
        return expert.T.ravel()[start : start + count]

    def release_flat(self, start: int, count: int) -> None:
        size, start = math.prod(self.extent), start + self.first_row * self.shape[1]
        if not self.is_transposed:
            self.stack.release_flat(self.expert * size + start, count)
        elif start + count == size:  # the matrices of an expert share their pages, so the last one releases them
            self.stack.release_flat(self.expert * size, size)


def is_stack(tensor: StoredTensor) -> bool:
    name, rank = tensor.name, len(tensor.shape)
    is_projection = _EXPERTS.search(name) and _PROJECTION.fullmatch(name) and "bias" not in name
    is_named_so = _FLAT.fullmatch(name) if rank == 2 else is_projection and rank == 3
    return bool(is_named_so) and tensor.size > 0 and tensor.dtype in WEIGHT_DTYPES


def unstacked(checkpoint: Checkpoint, names: Container[str]) -> Checkpoint:
    """`checkpoint` with each stack among `names` replaced by its experts' matrices."""
    chosen = (each for name, each in checkpoint.tensors.items() if name in names and is_stack(each))
    return unstacked_as(checkpoint, {each.name: _described(each, checkpoint) for each in chosen})


def unstacked_as(checkpoint: Checkpoint, stacks: Mapping[str, Stack]) -> Checkpoint:
    """The same, by descriptions such as a manifest's. One that does not fit its tensor is passed over."""
    tensors, used = {}, {}
    for name, tensor in checkpoint.tensors.items():
        if name not in stacks or not (parts := _matrices(tensor, stacks[name])):
            tensors[name] = tensor
            continue
        if taken := [part.name for part in parts if part.name in checkpoint.tensors or part.name in tensors]:
            raise InputError(f"{checkpoint.name} holds both {name} and {listing(taken)}. Remove one of the two forms.")
        tensors |= {part.name: part for part in parts}
        used[name] = stacks[name]
    return replace(checkpoint, tensors=tensors, stacks=used) if used else checkpoint


def _described(stack: StoredTensor, checkpoint: Checkpoint) -> Stack:
    if len(stack.shape) == 2 and (flat := _FLAT.fullmatch(stack.name)):
        settings = (checkpoint.config or {}).get("ffn_config")
        count = settings.get("moe_num_experts") if isinstance(settings, dict) else None
        experts = range(count if isinstance(count, int) and count <= stack.shape[0] else 0)
        return Stack(stack.shape, tuple(f"{flat[1]}.{expert}.{flat[2]}.weight" for expert in experts), flat[2] == "w2")
    match = _PROJECTION.fullmatch(stack.name)
    assert match is not None
    prefix, leaves, is_transposed = f"{match[1]}." if match[1] else "", [match[2]], False
    if paired := _paired(stack.name.removesuffix(".weight"), match[3] or "", checkpoint.tensors):
        pair, gate_up, down = paired
        is_transposed = _is_transposed(gate_up, down)
        # GPT-OSS, which has these biases, interleaves its gate and up rows, so they stay one matrix.
        if pair.is_split and f"{gate_up.name}_bias" not in checkpoint.tensors:
            leaves = ["gate_proj", "up_proj"] if stack is gate_up else ["down_proj"]
    if (checkpoint.config or {}).get("model_type") in _NUMBERED_FAMILIES:
        leaves = [_NUMBERED.get(each, each) for each in leaves]
    prefix += "" if prefix.rpartition(".")[0].rpartition(".")[2] == "experts" else "experts."
    parts = (f"{prefix}{expert}.{leaf}.weight" for expert in range(stack.shape[0]) for leaf in leaves)
    return Stack(stack.shape, tuple(parts), is_transposed)


def _paired(
    stem: str, ending: str, tensors: Mapping[str, StoredTensor]
) -> tuple[_Pair, StoredTensor, StoredTensor] | None:
    for pair in _PAIRS:
        for own in (each for each in (pair.gate_up, pair.down) if f".{stem}".endswith(f".{each}")):
            gate_up, down = (tensors.get(stem.removesuffix(own) + each + ending) for each in (pair.gate_up, pair.down))
            if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
                # Elsewhere, names as common as fc1 belong to experts without a gate.
                return (pair, gate_up, down) if pair.is_split or gate_up.size == 2 * down.size else None
    return None


def _is_transposed(gate_up: StoredTensor, down: StoredTensor) -> bool:
    experts, first, second = down.shape
    if gate_up.shape not in ((experts, second, 2 * first), (experts, 2 * second, first)):
        raise InputError(
            f"{gate_up.name} is {list(gate_up.shape)}, which does not fit the {list(down.shape)} of {down.name}. "
            "Export the model again."
        )
    return gate_up.shape[1] == second


def _matrices(tensor: StoredTensor, stack: Stack) -> list[ExpertMatrix]:
    if tensor.shape != stack.shape or not is_stack(tensor) or not stack.parts or tensor.shape[0] % stack.experts:
        return []
    extent = tensor.size // (stack.experts * tensor.shape[-1]), tensor.shape[-1]
    outputs, inputs = extent[::-1] if stack.is_transposed else extent
    each, rest = divmod(len(stack.parts), stack.experts)
    if rest or not each or outputs % each:
        return []
    shape = (outputs // each, inputs)
    return [
        ExpertMatrix(
            tensor.dtype, shape, name, tensor.path, -1,
            tensor, index // each, index % each * shape[0], stack.is_transposed, extent,
        )
        for index, name in enumerate(stack.parts)
    ]  # fmt: skip
