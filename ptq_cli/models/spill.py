"""Moving the activations of paused forward passes to disk, past a memory budget."""

import contextlib
import ctypes
import mmap
import sys
import tempfile
import weakref
from collections.abc import Container, Iterator, Mapping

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
    """The tensors of one forward pass. A spilled one keeps its identity, so the paused code notices nothing."""

    def __init__(self, shared: Container[Tensor]) -> None:
        """`shared` are the model's own tensors, which other passes use too."""
        self._shared = shared
        self._maps: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
        self._moved: list[tuple[weakref.ref[Tensor], torch.device]] = []

    def put_away(self, arguments: object) -> None:
        homes = [(reference(), device) for reference, device in self._moved]
        returned = [tensor for tensor, _ in homes if tensor is not None]
        self._moved = []
        for tensor in (*returned, *tensors_in(arguments)):
            # An expanded tensor is larger than its storage, and copying it would cost memory.
            is_small = not _WORTH_SPILLING <= tensor.nbytes <= tensor.untyped_storage().nbytes()
            if is_small or tensor in self._shared or tensor.data_ptr() in self._maps.values():
                continue
            if not tensor.is_cpu:
                self._moved.append((weakref.ref(tensor), tensor.device))
            tensor.data = self._mapped(tensor)
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in list(self._maps):
                mapping.madvise(mmap.MADV_DONTNEED)

    def bring_back(self) -> None:
        """Pages of a mapped file come back by themselves, but not onto a GPU."""
        for reference, device in self._moved:
            if (tensor := reference()) is not None:
                tensor.data = tensor.data.to(device)

    def _mapped(self, tensor: Tensor) -> Tensor:
        try:
            with tempfile.TemporaryFile() as file:
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                file.flush()
                mapping = mmap.mmap(file.fileno(), tensor.nbytes)
        except OSError as error:
            raise MachineError(
                f"Cannot spill activations to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or raise --activation-memory."
            ) from error
        mapped = torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)
        self._maps[mapping] = mapped.data_ptr()
        return mapped


def return_freed_memory() -> None:
    """Small long-lived objects fragment glibc's heap, which would otherwise grow by each large tensor it ever held."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def allow_many_files() -> None:
    """Each mapping holds a descriptor, and the usual soft limit is 1024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
