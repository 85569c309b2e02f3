"""Keeping one teacher pass in the cache, for the other sizes of a ladder and for any that are added later."""

import contextlib
import io
import os
import pickle
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.errors import MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.calibration.statistics.gradients import OutputCosts
from ptq_cli.calibration.statistics.tables import TableStatistics
from ptq_cli.calibration.teacher import Teacher
from ptq_cli.models.rounded_storage import StoredHessian
from ptq_cli.models.spill import Scratch, Stored, Written
from ptq_cli.plan.plan import Layer
from ptq_cli.release.keys import digest, model_key

# Unpickling anything else could run code.
_CLASSES = {each.__name__: each for each in (Teacher, OutputCosts, StoredHessian, TableStatistics)}
_TRAILER = 8


def teacher_key(data: CalibrationData, costed: Iterable[Layer]) -> str:
    """A digest of all that the costs of some of a plan's layers depend on."""
    plan = data.plan
    layers, rotations = sorted(each.name for each in costed), [each.space for each in plan.rotations]
    return digest(
        [
            model_key(plan.source, data.code),
            data.key,
            data.batching,
            data.arithmetic,
            str(data.dtype),
            layers,
            rotations,
        ]
    )


def find_teacher(key: str, device: str) -> Teacher | None:
    with contextlib.suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
        scratch = Scratch(file=_path(key).open("rb"))
        scratch.file.seek(-_TRAILER, os.SEEK_END)
        scratch.file.seek(int.from_bytes(scratch.file.read()))
        teacher: Teacher = _Reader(scratch, device).load()
        return teacher
    return None


def keep_teachers(by_key: Mapping[str, Teacher], progress: Progress) -> None:
    """A pass and any parts of it. Output Hessians can be as large as the model, so they replace all earlier ones."""
    paths = list(map(_path, by_key))
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        for old in cache_folder().glob("teacher-*") if any(each.costs for each in by_key.values()) else paths:
            old.unlink(missing_ok=True)
        for path, teacher in zip(paths, by_key.values(), strict=True):
            _write(path, teacher)
        size = format_size(paths[0].stat().st_size)
        progress.tell(f"The original model's pass is kept in {paths[0]} ({size}), for later sizes.")
    except (OSError, MachineError) as error:
        progress.warn(f"Cannot keep the original model's pass in {paths[0]}: {getattr(error, 'strerror', error)}.")


def _write(path: Path, teacher: Teacher) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="teacher-") as file, tempfile.TemporaryFile() as index:
        _Writer(index, file).dump(replace(teacher, sensitivities={}))
        index.seek(0)
        file.write(index.read() + file.tell().to_bytes(_TRAILER))
        file.flush()
        os.fsync(file.fileno())
        path.hardlink_to(file.name)


def _path(key: str) -> Path:
    return cache_folder() / f"teacher-{key[:24]}.bin"


class _Writer(pickle.Pickler):
    """Leaves tensors out of the `index`, and writes them to `file` one at a time."""

    def __init__(self, index: IO[bytes], file: IO[bytes]) -> None:
        super().__init__(index)
        self._file = file

    def reducer_override(self, value: object) -> Any:
        return (
            (StoredHessian, (value.correlations, value.roots)) if isinstance(value, StoredHessian) else NotImplemented
        )

    def persistent_id(self, value: object) -> object:
        if isinstance(value, StoredHessian) or not isinstance(value, Stored | torch.Tensor):
            return None
        tensor, start = value.load() if isinstance(value, Stored) else value, self._file.tell()
        self._file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return start, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), isinstance(value, Stored)


class _Reader(pickle.Unpickler):
    def __init__(self, scratch: Scratch, device: str) -> None:
        super().__init__(io.BytesIO(scratch.file.read()))
        self._scratch, self._device = scratch, torch.device(device)

    def find_class(self, module: str, name: str) -> type:
        if name not in _CLASSES:
            raise pickle.UnpicklingError(name)
        return _CLASSES[name]

    def persistent_load(self, place: Any) -> Stored | torch.Tensor:
        start, shape, dtype, waits = place
        stored = Written(self._scratch, start, torch.Size(shape), getattr(torch, dtype), self._device)
        return stored if waits else stored.load()
