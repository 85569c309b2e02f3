"""Reading a safetensors file without torch, and saying what is wrong with one that is not valid."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.base import limits
from ptq_cli.base.dtypes import DTYPES, LIMITS
from ptq_cli.base.errors import InputError
from ptq_cli.base.files import reading, release_pages, request_pages
from ptq_cli.checkpoint.stamps import Stamp
from ptq_cli.formats.layout import Slot

PICKLE_ADVICE = "ptq never unpickles, since a pickle can run code. Convert it to safetensors first."

_PIECE = 1 << 20
# What people get in place of any binary file.
NOT_FETCHED = (
    (b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the real file."),
    (b"\x1f\x8b", "a gzip archive. Unpack it first."),
    (b"<", "an HTML or XML page, perhaps from a failed download. Download it again."),
)
_SIGNATURES = (
    *NOT_FETCHED,
    (b"PK\x03\x04", f"a zip archive, such as a PyTorch pickle checkpoint. {PICKLE_ADVICE}"),
    *((bytes([0x80, protocol]), f"a pickle. {PICKLE_ADVICE}") for protocol in range(2, 6)),
    (b"GGUF", "a GGUF file. Give the model's safetensors checkpoint instead."),
    (b"\x89HDF", "an HDF5 (Keras) file. Convert it to safetensors first."),
    (b"\x93NUMPY", "a NumPy array. Convert it to safetensors first."),
    (b"{", "JSON text. Give the .safetensors file, its index or the model's folder."),
)


@dataclass(frozen=True)
class StoredTensor(Slot):
    name: str
    path: Path
    offset: int
    stamp: Stamp | None = field(default=None, kw_only=True)
    """The file's state when its header was read. A view of other tensors has none."""

    @property
    def place(self) -> tuple[Path, int]:
        return self.path, self.offset

    @property
    def is_row_major(self) -> bool:
        """Whether a few rows cost less to read than all."""
        return True

    def read(self, rows: slice | None = None) -> np.ndarray:
        if rows is None:
            return self.read_flat(0, self.size).reshape(self.shape)
        width = self.size // self.shape[0]
        return self.read_flat(rows.start * width, (rows.stop - rows.start) * width).reshape(-1, *self.shape[1:])

    def pieces(self) -> Iterator[np.ndarray]:
        """The flattened tensor, a few megabytes at a time."""
        for start in range(0, self.size, _PIECE):
            yield self.read_flat(start, min(_PIECE, self.size - start))

    def equals(self, other: "StoredTensor") -> bool:
        """Whether the two have the same dtype, shape and bits."""
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            ours.tobytes() == theirs.tobytes() for ours, theirs in zip(self.pieces(), other.pieces(), strict=True)
        )

    def read_flat(self, start: int, count: int) -> np.ndarray:
        dtype = DTYPES[self.dtype]
        data = np.empty(count * dtype.itemsize, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * dtype.itemsize)
                if file.readinto(data.data) != len(data):
                    raise InputError(f"{self.path} ends inside {self.name!r}; it changed while ptq was reading it.")
        finally:
            # After every read, so that no result, journal or cache ever holds values of two versions.
            if self.stamp:
                self.stamp.require_unchanged()
        return data.view(dtype)

    def read_ahead(self) -> None:
        """Has the system read it from the disk in the background. A view of other tensors does nothing."""
        if self.stamp:
            request_pages(self.path, self.offset, self.nbytes)

    def release_flat(self, start: int, count: int) -> None:
        """Drops these values from the page cache, since they will not be read again."""
        itemsize = DTYPES[self.dtype].itemsize
        release_pages(self.path, self.offset + start * itemsize, count * itemsize)


def read_header(path: Path) -> dict[str, StoredTensor]:
    stamp = Stamp.of(path)
    with reading(path):
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            start = file.read(64)
            length = int.from_bytes(start[:8], "little")
            if start[8:9] != b"{":
                raise InputError(_diagnose(path, start))
            if length > (most := limits.HEADER_BYTES):
                raise InputError(f"{path} claims a header of {length:,} bytes, and the limit is {most:,}.")
            if 8 + length > size:
                raise InputError(_truncated(path, size, 8 + length))
            file.seek(8)
            text = file.read(length)
    if text.count(b'"data_offsets"') > limits.TENSORS:
        raise InputError(f"{path} lists more than {limits.TENSORS:,} tensors, which is the limit.")
    try:
        entries = json.loads(text, object_pairs_hook=_without_duplicates)
        entries.pop("__metadata__", None)
        tensors = {name: _parse_entry(stamp, name, entry, 8 + length) for name, entry in entries.items()}
        end = _end_of_data(tensors, 8 + length)
        if end < size:
            raise ValueError(f"{size - end:,} bytes follow the last tensor")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} has a damaged header ({error}). Download or save it again.") from error
    if end > size:
        raise InputError(_truncated(path, size, end))
    return tensors


def read_metadata(path: Path) -> dict[str, Any]:
    """The `__metadata__` of a file whose header is known to be valid."""
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a name appears twice")
    return mapping


def _parse_entry(stamp: Stamp, name: str, entry: object, data_start: int) -> StoredTensor:
    name.encode()  # JSON escapes can spell half a surrogate pair, which no output could hold
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 1 << 62 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise InputError(
                    f"{name!r} in {stamp.path} has dtype {dtype!r}, which ptq cannot read. "
                    "Give a checkpoint in fp32, fp16 or bf16."
                )
            if len(shape) > limits.TENSOR_AXES or math.prod(filter(None, shape)) >= 1 << 60:
                raise ValueError(f"{name!r} has more than {limits.TENSOR_AXES} axes, or an impossible size")
            tensor = StoredTensor(dtype, tuple(shape), name, stamp.path, data_start + begin, stamp=stamp)
            if tensor.nbytes != end - begin:
                raise ValueError(f"{name!r} has {end - begin} bytes for {dtype} of shape {shape}")
            return tensor
    raise ValueError(f"{name!r} lacks a valid dtype, shape or data_offsets")


def _end_of_data(tensors: dict[str, StoredTensor], position: int) -> int:
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != position:
            raise ValueError(f"{tensor.name!r} overlaps another tensor or leaves a gap")
        position += tensor.nbytes
    return position


def _truncated(path: Path, size: int, needed: int) -> str:
    return f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Download or copy it again."


def _diagnose(path: Path, start: bytes) -> str:
    if not start:
        return f"{path} is empty. Download or save it again."
    for signature, description in _SIGNATURES:
        if start.lstrip().startswith(signature):
            return f"{path} is not a safetensors file: it seems to be {description}"
    if start.isascii() and all(byte >= 32 or byte in b"\t\r\n" for byte in start):
        return f"{path} is not a safetensors file: it seems to be text. Give the model's weights instead."
    if len(start) <= 8:
        return f"{path} is truncated: it has only {len(start)} bytes. Download or copy it again."
    return f"{path} is not a safetensors file: it is binary data with no valid header. Check the path."


def read_finite(tensor: StoredTensor, rows: slice | None = None) -> np.ndarray:
    values = tensor.read(rows)
    require_finite(tensor, values)
    return values


def require_finite(tensor: StoredTensor, values: np.ndarray) -> None:
    """Raise if `values`, some or all of `tensor`, hold a NaN or an infinity."""
    if tensor.dtype not in LIMITS or not values.size:
        return
    # The bits of floats of one sign order like integers, and integer maxima vectorize for every dtype.
    width = values.dtype.itemsize
    sign = 1 << (8 * width - 1)
    largest = max(int(values.view(f"i{width}").max()), int(values.view(f"u{width}").max()) - sign)
    infinity = LIMITS[tensor.dtype].infinity_bits
    is_mask = "mask" in tensor.name.rpartition(".")[2]  # attention masks hold -inf on purpose
    if largest > infinity or (largest == infinity and not is_mask):
        raise InputError(
            f"{tensor.name!r} in {tensor.path} holds {'NaN' if largest > infinity else 'Inf'} values. "
            "The checkpoint is broken; export it again."
        )
