"""A model whose repeated blocks hold weights only while they run."""

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ptq_cli.base.arrays import to_numpy, to_torch
from ptq_cli.base.errors import InputError, require_fit
from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.checkpoint import Checkpoint, Stack
from ptq_cli.checkpoint.columns import Runs, columns_of, runs_of
from ptq_cli.checkpoint.header import read_finite
from ptq_cli.models.architecture import empty_model, is_optional, key_renamer, whole_model
from ptq_cli.models.attention import quick_attention
from ptq_cli.models.code import ModelCode
from ptq_cli.models.experts import separate_experts
from ptq_cli.models.graph import module_of
from ptq_cli.models.products import FloatLinears, IntegerLinears, integer_products_for, large_linears, narrow_to_int8
from ptq_cli.models.spill import Spill
from ptq_cli.models.uploads import Uploads

_LARGE_TABLE = 1 << 28


@dataclass(frozen=True)
class Weights:
    """The shapes of a checkpoint's tensors, and a function that reads one, by their names in the source."""

    shapes: Mapping[str, Sequence[int]]
    read: Callable[[str], Tensor]
    stacks: Mapping[str, Stack] = field(default_factory=dict)
    moved: Mapping[str, Runs] = field(default_factory=dict)
    """The matrices that are read with their columns in another order, which their inputs then have to take too."""

    def joined(self, name: str) -> Tensor:
        """Reads a tensor. A stack of experts is put together from its parts."""
        if name not in self.stacks:
            return self.read(name)
        return to_torch(self.stacks[name].join(lambda part: to_numpy(self.read(part).float())))

    def joined_shapes(self, apart: Container[str] = ()) -> dict[str, tuple[int, ...]]:
        """The tensors' shapes, with each stack of experts in place of its parts, unless those are in `apart`."""
        stacks = {name: stack for name, stack in self.stacks.items() if stack.parts[0] not in apart}
        parts = {part for stack in stacks.values() for part in stack.parts}
        shapes = {name: tuple(shape) for name, shape in self.shapes.items() if name not in parts}
        return shapes | {name: stack.shape for name, stack in stacks.items()}

    def state(self) -> dict[str, Tensor]:
        return {name: self.joined(name) for name in self.joined_shapes()}


def weights_of(checkpoint: Checkpoint) -> Weights:
    def read(name: str) -> Tensor:
        return to_torch(read_finite(checkpoint.tensors[name]))

    moved = {name: runs for name, tensor in checkpoint.tensors.items() if (runs := runs_of(tensor))}
    return Weights({name: tensor.shape for name, tensor in checkpoint.tensors.items()}, read, checkpoint.stacks, moved)


def _with_inputs_moved(columns: Tensor, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return args[0].index_select(-1, columns), *args[1:]


class StreamedModel:
    """A model that loads one block at a time, and keeps the rest from `prepare` on. With no blocks, it is one."""

    def __init__(self, checkpoint: Checkpoint, code: ModelCode, weights: Weights) -> None:
        try:
            self.model = empty_model(checkpoint, code)
        except InputError as error:
            if code.factory:
                raise
            cause = "it has no config.json" if checkpoint.config is None else error
            raise InputError(
                f"ptq cannot run {checkpoint.name}: {cause}. Put a transformers config.json beside the weights, "
                "or give --model-factory FILE.py:NAME."
            ) from None
        self._checkpoint, self._code, self.weights = checkpoint, code, weights
        rename = key_renamer(self.model)
        loaded = {name: rename(name) for name in weights.joined_shapes()}
        homes = {part: name for name, stack in weights.stacks.items() for part in stack.parts}
        keys = {name: loaded[homes.get(name, name)][0] for name in weights.shapes}
        state = self.model.state_dict()
        shapes = {name: tuple(shape) for name, shape in weights.shapes.items()}
        self._separate = partial(separate_experts, keys=keys, shapes=shapes)
        experts = self._separate(self.model)
        self._shapes = weights.joined_shapes(apart=experts)
        renamed = {name: (experts[name], False) if name in experts else loaded[name] for name in self._shapes}
        # Other tensors that transformers merges or splits on loading cannot come in one by one.
        self.is_whole = any(is_reshaped and key in state for key, is_reshaped in renamed.values())
        self._aliases = {module_of(name): module_of(key) for name, key in experts.items()}
        self.sources = {key: name for name, (key, is_reshaped) in renamed.items() if not is_reshaped}
        """The source's name for each of the model's tensors."""
        if not self.is_whole:
            self._match_tensors(is_strict=code.factory is not None)
        self.entry: nn.Module = self.model
        self.blocks: list[nn.Module] = []
        self.resident: nn.Module | None = None
        self.stand_ins: Mapping[str, nn.Parameter] = {}
        """What `prepare` is to put in the place of those source tensors."""
        self._pinned: list[nn.Module] = []
        self._tables: list[Tensor] = []
        self._spill = Spill(())
        self._linears: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def prepare(self, device: str, dtype: torch.dtype, needed: Sequence[str] = (), inputs: Iterable[str] = ()) -> None:
        """Loads all but the blocks. A head is left out if the base model takes `inputs` and has all `needed` paths."""
        self.device, self.dtype, self._uploads = device, dtype, Uploads(device)
        if self.is_whole:
            self.model = whole_model(self._checkpoint, self._code, self.weights.state(), dtype).to(device)
            for name, key in self._separate(self.model).items():
                weight = nn.Parameter(self._placed(self.weights.read(name)), requires_grad=False)
                self.model.get_submodule(module_of(key)).weight = weight
        for key, name in ((key, name) for key, name in self.sources.items() if name in self.weights.moved):
            columns = torch.tensor(columns_of(self.weights.moved[name], self._shapes[name][1]), device=device)
            self.model.get_submodule(module_of(key)).register_forward_pre_hook(partial(_with_inputs_moved, columns))
        # Some models take no `use_cache` argument, and a cache would grow each time that a block is run aside.
        for config in (getattr(module, "config", None) for module in self.model.modules()):
            if isinstance(config, PreTrainedConfig) and getattr(config, "use_cache", False):
                config.use_cache = False
        self.entry = self.model
        base = getattr(self.model, "base_model", None) if needed and not self._code.factory else None
        if base is not None and set(inputs) <= inspect.signature(base.forward).parameters.keys():
            inside = set(base.modules())
            self.entry = base if all(each in inside for each in map(self.module, needed) if each) else self.model
        self.blocks = list(_repeated_blocks(self.entry)) or [self.entry]
        self._paths: dict[nn.Module, str] = {module: path for path, module in self.model.named_modules()}
        if self.is_whole:
            return
        for path, module in self.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                source = self.sources.get(f"{path}.{name}".lstrip("."))
                setattr(module, name, self._placed(buffer if source is None else self.weights.read(source)))
        in_blocks = {module for block in self.blocks for module in block.modules()}
        outside = [module for module in self.entry.modules() if module not in in_blocks]
        self._load(outside)
        # An embedding is read once by each batch, and only in a few rows.
        embeddings = [each.weight for each in outside if isinstance(each, nn.Embedding) and not self.stand_ins]
        self._tables = [each for each in embeddings if each.nbytes > _LARGE_TABLE]
        self.release_pages()
        for block in self.blocks:
            self._unload(block)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context for calling any part of the model."""
        with blaming("The model's forward pass"), quick_attention(self.device, self.dtype), self._linears:
            yield

    def prepare_exact(self, device: str) -> None:
        """`prepare` for measuring: in float32, with all of its digits and no gradients."""
        self.prepare(device, torch.float32)
        if device == "cpu" and any(large_linears(self.model)):
            self._linears = FloatLinears()

    def multiply_in_integers(self, *, may_be_coarse: bool = False) -> None:
        """Trades the last digits of a prepared model's linear layers for speed, where a CPU gains by it."""
        if products := integer_products_for(self.device, self.dtype, may_be_coarse=may_be_coarse):
            self._linears = IntegerLinears(products)

    def whole(self) -> nn.Module:
        """The prepared model with all of its blocks loaded, and in 8 bits where `integer_products_for` has any."""
        products = integer_products_for(self.device, self.dtype, may_be_coarse=True)
        for part in (*self.blocks, self.model):
            if part in self.blocks and self.is_streamed(part):
                self._load(list(part.modules()))
            if products:
                narrow_to_int8(part, products)
        return self.model

    def release_pages(self) -> None:
        self._spill.put_away([table for table in self._tables if table.is_cpu])

    def pause_at(self, modules: Iterable[nn.Module]) -> None:
        """Makes a block of each of `modules` that is in none. Their weights stay in memory."""
        in_blocks = {module for block in self.blocks for module in block.modules()}
        outside = [module for module in dict.fromkeys(modules) if module not in in_blocks]
        self._pinned, self.blocks = self._pinned + outside, self.blocks + outside

    def twin(self) -> "StreamedModel":
        """A copy of a prepared model that streams separately. The two share memory until one's `data` is replaced."""
        shared: dict[int, Any] = {id(buffer): buffer for buffer in self.model.buffers()}
        shared |= {id(each): nn.Parameter(each.data, requires_grad=False) for each in self.model.parameters()}
        twin = copy.copy(self)
        with blaming("Copying the model"):
            parts = copy.deepcopy((self.model, self.entry, self.blocks, self._pinned, self._paths), shared)
        twin.model, twin.entry, twin.blocks, twin._pinned, twin._paths = parts
        twin._uploads = Uploads(self.device)
        return twin

    def path(self, module: nn.Module) -> str:
        return self._paths[module]

    def source_of(self, module: nn.Module, name: str) -> str | None:
        return self.sources.get(f"{self.path(module)}.{name}".lstrip("."))

    def sources_in(self, block: nn.Module) -> list[str]:
        """The source's tensors that holding a block reads, without any stack of experts."""
        modules = block.modules() if self.is_streamed(block) else ()
        names = (self.source_of(each, key) for each in modules for key, _ in each.named_parameters(recurse=False))
        return list(
            dict.fromkeys(name for name in names if name and name in self.weights.shapes and name not in self.stand_ins)
        )

    def module(self, path: str) -> nn.Module | None:
        try:
            return self.model.get_submodule(self._aliases.get(path, path))
        except AttributeError:
            return None

    def modules_of(self, paths: Mapping[str, str]) -> dict[str, nn.Module]:
        """`paths` with each value turned into its module, and without those that the model lacks."""
        return {name: module for name, path in paths.items() if (module := self.module(path)) is not None}

    @property
    def aliases(self) -> dict[str, nn.Module]:
        """The experts' modules, by their names in the source."""
        return {name: self.model.get_submodule(path) for name, path in self._aliases.items()}

    def is_streamed(self, block: nn.Module) -> bool:
        return not self.is_whole and block not in self._pinned

    def reload(self, names: Iterable[str]) -> None:
        """Reads those source tensors again, after what `weights` gives for them has changed."""
        self._uploads.forget(changed := set(names))
        for key, name in self.sources.items():
            # A head that was left out has no values.
            if name in changed and not (parameter := self.model.get_parameter(key)).is_meta:
                parameter.data = self._placed(self.weights.read(name))

    @contextlib.contextmanager
    def holding(self, block: nn.Module, following: nn.Module | None = None) -> Iterator[None]:
        """Loads a block. On a GPU, the one that is likely to be `following` is read and uploaded meanwhile."""
        self.resident, is_streamed = block, self.is_streamed(block)
        try:
            if self._uploads.is_on:
                later = self.sources_in(following) if is_streamed and following is not None else []
                sizes = {name: math.prod(self.weights.shapes[name]) * self.dtype.itemsize for name in later}
                self._uploads.start(self.sources_in(block), sizes, self._read)
            if is_streamed:
                self._load(list(block.modules()))
            yield
        finally:
            self.resident = None
            if is_streamed:
                self._unload(block)

    def release(self) -> None:
        """Frees the block that it holds. A pass that still needs it will wait for it to be loaded again."""
        if self.resident is not None and self.is_streamed(self.resident):
            self._unload(self.resident)
            self.resident = None

    def _match_tensors(self, is_strict: bool) -> None:
        state = self.model.state_dict(keep_vars=True)
        stored = {id(state[key]): name for key, name in self.sources.items() if key in state}
        unknown = [name for key, name in self.sources.items() if key not in state]
        # A tied parameter is stored under one of its names.
        tied = {key: stored[id(tensor)] for key, tensor in state.items() if id(tensor) in stored}
        self.sources = tied | {key: name for key, name in self.sources.items() if key in state}
        learned = (key for key, _ in self.model.named_parameters() if not (is_optional(key) or self._is_computed(key)))
        problems = {
            "needs": [key for key in (state if is_strict else learned) if key not in self.sources],
            "has no place for": unknown if is_strict else [],
            "has other shapes for": [k for k, name in self.sources.items() if self._shapes[name] != state[k].shape],
        }
        require_fit(type(self.model).__name__, self._checkpoint.name, problems)

    def _is_computed(self, key: str) -> bool:
        """Whether the model makes this table itself, as Marian does its sinusoids, so that no checkpoint holds it."""
        patterns = getattr(self.model, "_keys_to_ignore_on_load_missing", None) or ()
        return "embed_positions" in key and any(re.search(pattern, key) for pattern in patterns)

    def _placed(self, tensor: Tensor) -> Tensor:
        # In one step, the host would do the converting.
        return tensor.to(self.device).to(self.dtype if tensor.is_floating_point() else tensor.dtype)

    def _read(self, name: str) -> Tensor:
        return self._placed(self.weights.joined(name))

    def _load(self, modules: list[nn.Module]) -> None:
        loaded = dict(self.stand_ins)
        for module in modules:
            for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if (source := self.source_of(module, name)) is None:
                    setattr(module, name, nn.Parameter(self._placed(torch.zeros(empty.shape)), requires_grad=False))
                    if self._is_computed(f"{self.path(module)}.{name}"):
                        self.model._init_weights(module)  # type: ignore[operator]
                    continue
                if source not in loaded:
                    loaded[source] = nn.Parameter(self._uploads.take(source, self._read), requires_grad=False)
                setattr(module, name, loaded[source])

    def _unload(self, block: nn.Module) -> None:
        for module in block.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                dtype = self.dtype if parameter.is_floating_point() else parameter.dtype
                empty = torch.empty(parameter.shape, dtype=dtype, device="meta")
                setattr(module, name, nn.Parameter(empty, requires_grad=False))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the model's blocks: the entries of the outermost lists that repeat one kind of module."""
    weighted = [child for child in module.children() if any(True for _ in child.parameters())]
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, weighted))) < len(weighted):
        yield from weighted
    else:
        for child in weighted:
            yield from _repeated_blocks(child)


def compute_dtype(checkpoint: Checkpoint, device: str) -> torch.dtype:
    """bf16 for a bf16 model where the hardware is fast at it, and otherwise float32."""
    if max(checkpoint.tensors.values(), key=lambda tensor: tensor.size).dtype != "BF16":
        return torch.float32
    if device == "cpu":
        is_fast = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    else:
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if is_fast else torch.float32
