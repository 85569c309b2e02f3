"""Moving tensors to disk: the activations of paused passes, past a memory budget, and what is needed much later."""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO

import torch
from torch import Tensor

from ptq_cli.base.errors import MachineError

_WORTH_SPILLING = 1 << 14


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class Spill:
    """Moves one forward pass's tensors to mapped files. They keep their identity, so the paused code is unaware."""

    def __init__(self, shared: Container[Tensor]) -> None:
        """`shared` are the model's own tensors, which other passes use too."""
        self._shared = shared
        self._maps: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
        self._moved: list[tuple[weakref.ref[Tensor], torch.device]] = []

    def put_away(self, arguments: object) -> None:
        """Spills the large tensors in `arguments`, and those that `bring_back` returned to a GPU."""
        returned = [tensor for reference, _ in self._moved if (tensor := reference()) is not None]
        self._moved = []
        for views in _by_storage((*returned, *tensors_in(arguments))):
            storage, device = views[0].untyped_storage(), views[0].device
            # A small part of a larger tensor would free nothing.
            is_small = not _WORTH_SPILLING <= storage.nbytes() <= 2 * sum(each.nbytes for each in views)
            if is_small or any(each in self._shared for each in views) or storage.data_ptr() in self._maps.values():
                continue
            self._moved += [(weakref.ref(each), device) for each in views if not each.is_cpu]
            _move(views, self._mapped)
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in list(self._maps):
                mapping.madvise(mmap.MADV_DONTNEED)

    def bring_back(self) -> None:
        """Returns spilled tensors to their GPU. On a CPU, the pages of a mapped file come back by themselves."""
        moved = {tensor: device for reference, device in self._moved if (tensor := reference()) is not None}
        for views in _by_storage(each for each in moved if each.is_cpu):
            _move(views, partial(Tensor.to, device=moved[views[0]]))

    def _mapped(self, tensor: Tensor) -> Tensor:
        with _spilling(), tempfile.TemporaryFile() as file:
            file.write(_bytes_of(tensor.cpu()))
            file.flush()
            mapping = mmap.mmap(file.fileno(), tensor.nbytes)
        mapped = torch.frombuffer(mapping, dtype=tensor.dtype)
        self._maps[mapping] = mapped.data_ptr()
        return mapped


def _by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, dict[Tensor, None]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype), {})[tensor] = None
    return [list(each) for each in groups.values()]


def _move(views: list[Tensor], copy: Callable[[Tensor], Tensor]) -> None:
    """Points views of one storage at a `copy` of it. They keep their strides, on which a result's last bits depend."""
    first = views[0].detach()
    moved = copy(first.as_strided([first.untyped_storage().nbytes() // first.itemsize], [1], 0))
    for view in views:
        view.data = moved.as_strided(view.shape, view.stride(), view.storage_offset())


@dataclass
class Allowance:
    """The bytes of a memory budget that are not in use."""

    left: int

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """A copy that counts against the budget for as long as it lives, or None if it does not fit."""
        if tensor.nbytes > self.left:
            return None
        self.add(-tensor.nbytes)
        weakref.finalize(copy := tensor.detach().clone(), self.add, tensor.nbytes)
        return copy

    def add(self, nbytes: int) -> None:
        self.left += nbytes


class Stored(ABC):
    @abstractmethod
    def load(self) -> Tensor:
        """A new tensor with the values that were stored, on the device that they came from."""

    def __reduce__(self) -> tuple[type["Stored"], tuple[Tensor]]:
        """A saved copy holds the values, and not their place in a temporary file."""
        return _Kept, (self.load(),)


class Scratch:
    """A file of tensors, by default a temporary one. It is closed when nothing refers to it or to any of them."""

    def __init__(self, on_gpu: Allowance | None = None, file: IO[bytes] | None = None) -> None:
        """A GPU's tensors stay there as far as `on_gpu` allows. On a CPU, the page cache does the same."""
        with _spilling():
            self.file, self._on_gpu = file or tempfile.TemporaryFile(), on_gpu  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def store(self, tensor: Tensor) -> Stored:
        if self._on_gpu and not tensor.is_cpu and (copy := self._on_gpu.copy_of(tensor)) is not None:
            return _Kept(copy)
        with _spilling():
            start = self.file.seek(0, os.SEEK_END)
            self.file.write(_bytes_of(tensor.detach().cpu().contiguous()))
            self.file.flush()
        return Written(self, start, tensor.shape, tensor.dtype, tensor.device)


@dataclass(frozen=True)
class _Kept(Stored):
    tensor: Tensor

    def load(self) -> Tensor:
        return self.tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Written(Stored):
    scratch: Scratch
    start: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def load(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.scratch.file.seek(self.start)
        self.scratch.file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor.to(self.device)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


@contextlib.contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Cannot spill activations to {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a larger disk, or raise --activation-memory."
        ) from error


def return_freed_memory() -> None:
    """Trims glibc's heap, which small long-lived objects fragment so that it grows by each large tensor it held."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def allow_many_files() -> None:
    """Raises the limit on open files, usually 1024, since each mapping holds a descriptor."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
