"""The keys under which work is cached and resumed. Each covers the whole content of all that the work depends on."""

import contextlib
import hashlib
import inspect
import json
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ptq_cli.base.devices import has_amx
from ptq_cli.base.files import sha256
from ptq_cli.base.version import __version__
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.early_hashes import kept_hash
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import ModelCode


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def model_key(source: Checkpoint, code: ModelCode) -> str:
    """The weights, the config and the code that runs them. It reads every weight, once in a run."""
    with source.unchanged():
        return digest([sorted(map(kept_hash, source.files.values())), source.config, code_hashes(source, code)])


def arithmetic_key(worker: Worker) -> str:
    """What the last bits of running a model depend on."""
    import torch

    device = worker.backend.device
    cpu = [worker.backend.name, worker.threads, torch.cpu._is_vnni_supported(), has_amx()]
    processor = cpu if device == "cpu" else torch.cuda.get_device_name(device)
    return digest([__version__, torch.__version__, version("transformers"), processor])


def code_hashes(source: Checkpoint, code: ModelCode) -> list[str]:
    """Of the model's own Python files, and of a factory's file with the neighbours that it has imported."""
    files = set(source.folder.glob("*.py")) if code.trusts_remote and "auto_map" in (source.config or {}) else set()
    for own in files_of([code.factory]):
        files |= {own, *(path for path in own.parent.glob("*.py") if path.stem in sys.modules)}
    return sorted(map(sha256, files))


def files_of(functions: Iterable[Any]) -> list[Path]:
    files = []
    for function in functions:
        with contextlib.suppress(TypeError):  # it has no file
            files.append(Path(inspect.getfile(inspect.unwrap(function))))
    return [path for path in files if path.is_file()]
