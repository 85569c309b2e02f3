"""From what a user calls a model to its tensors and its config."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ptq_cli.base import limits
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.files import reading
from ptq_cli.checkpoint import hub
from ptq_cli.checkpoint.file_names import without_shard
from ptq_cli.checkpoint.header import PICKLE_ADVICE, StoredTensor, read_header
from ptq_cli.checkpoint.stamps import Stamp

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MANIFEST = "ptq_manifest.json"
RECIPE = "ptq_recipe.yaml"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_SHARD_NAME = re.compile(r".*-\d+-of-0*(?P<count>\d+)\.safetensors")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TORCH_WEIGHTS = "pytorch_model*.bin"
_CONFIG_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


@dataclass(frozen=True)
class Stack:
    """A source tensor of experts, which ptq handles as its `parts`: matrices whose rows, in order, make it up."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]
    is_transposed: bool

    def join(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        rows = np.concatenate([read(part) for part in self.parts])
        experts = rows.reshape(self.experts, -1, rows.shape[1])
        whole = np.ascontiguousarray(experts.swapaxes(1, 2)) if self.is_transposed else experts
        return whole if len(self.shape) == 3 else whole.reshape(-1, whole.shape[2])

    @property
    def experts(self) -> int:
        """A 2-D stack has its experts one below the other, each as one matrix."""
        return self.shape[0] if len(self.shape) == 3 else len(self.parts)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    tensors: dict[str, StoredTensor]
    weight_files: tuple[Path, ...]
    config: dict[str, Any] | None
    owns_folder: bool
    """False for a lone file, whose neighbours have nothing to do with it."""
    stacks: dict[str, Stack] = field(default_factory=dict)
    absorbed: dict[str, tuple[StoredTensor, str]] = field(default_factory=dict)
    """Tensors of the files that are not among `tensors`, such as FP8 scales, and what became of each."""
    files: dict[str, Path] = field(default_factory=dict)
    """The weight files and configs, by the names under which a manifest has their hashes."""
    stamps: tuple[Stamp, ...] = ()
    notes: tuple[str, ...] = ()
    """How `tensors` differ from what the files hold."""
    scratch: object = None
    """What keeps an adapter's temporary folders, `folder` among them, for as long as this reference lasts."""

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises InputError after the block, in place of any other error, if a file has changed since it was opened."""
        try:
            yield
        finally:
            for stamp in self.stamps:
                stamp.require_unchanged()


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Read the headers of a .safetensors file, a shard index, a model folder or a Hugging Face id."""
    return read_checkpoint(*locate(source), os.fspath(source))


def locate(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The local path of `source`, and the model's name if it had to be downloaded."""
    text = os.fspath(source)
    if not text:
        raise InputError("The path of the model is empty.")
    if os.path.exists(path := Path(text).expanduser()):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return path, None
    if not hub.is_model_id(text):
        raise InputError(
            f"{text} does not exist. Give a .safetensors file, a shard index, a model folder "
            "or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return hub.download_model(text), text.partition("@")[0].rpartition("/")[2]


def read_checkpoint(path: Path, name: str | None, given: str) -> Checkpoint:
    """Reads the headers at `path`, which errors call `given`."""
    entry = _entry_in_folder(path, given) if path.is_dir() else _entry_for_file(path)
    folder = entry.parent
    stamps = [Stamp.of(entry), Stamp.of(folder / CONFIG)]
    tensors = _read_shards(entry) if entry.name.endswith(".index.json") else read_header(entry)
    if not tensors:
        raise InputError(f"{entry} holds no tensors.")
    config = config_in(folder)
    owns_folder = config is not None or path.is_dir()
    weight_files = tuple(sorted({tensor.path for tensor in tensors.values()}))
    files = [*weight_files, *([folder / CONFIG] if config is not None else [])]
    return Checkpoint(
        name=name or (folder_name(folder) if owns_folder else entry.name.partition(".safetensors")[0]),
        folder=folder,
        tensors=dict(sorted(tensors.items(), key=lambda item: natural_order(item[0]))),
        weight_files=weight_files,
        config=config,
        owns_folder=owns_folder,
        files={file.relative_to(folder).as_posix(): file for file in files},
        stamps=tuple(dict.fromkeys([*stamps, *(tensor.stamp for tensor in tensors.values() if tensor.stamp)])),
    )


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """Whether the path names a GGUF file: by its suffix, as one need not exist yet, or by its first bytes."""
    place = Path(path).expanduser()
    if os.fspath(path).lower().endswith(".gguf"):
        return not os.path.isdir(place)  # noqa: PTH112 - Path's tests raise on a name that is too long
    if not os.path.isfile(place):  # noqa: PTH113
        return False
    with reading(place), place.open("rb") as file:
        return file.read(4) == b"GGUF"


def manifest_beside(file: Path) -> Path:
    return file.with_name(f"{without_shard(file).name}.{MANIFEST}")


def config_dtype(config: dict[str, Any] | None) -> str | None:
    return _CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype"))) if config else None


def natural_order(name: str) -> list[str]:
    """A sort key that puts layers.2 before layers.10."""
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def read_json_object(path: Path) -> dict[str, Any]:
    with reading(path):
        if path.stat().st_size > limits.JSON_BYTES or not path.is_file():
            raise InputError(f"{path} is not a regular file, or is over the limit of {limits.JSON_BYTES:,} bytes.")
        raw = path.read_bytes()
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def config_in(folder: Path) -> dict[str, Any] | None:
    return read_json_object(folder / CONFIG) if os.path.lexists(folder / CONFIG) else None


def folder_name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if in_hub_cache else folder.name or "model"


def _entry_in_folder(folder: Path, given: str) -> Path:
    for name in (WEIGHTS, INDEX):  # the order in which transformers looks
        if os.path.lexists(folder / name):
            return folder / name
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    found = [path for path in found if path.name != ADAPTER_WEIGHTS]
    if len(found) == 1 or (found and all(_SHARD_NAME.fullmatch(path.name) for path in found)):
        return _entry_for_file(found[0])
    if found:
        raise InputError(f"{given} holds several checkpoints ({listing(p.name for p in found)}). Name one.")
    if pickles := sorted(path.name for path in folder.glob("*") if path.suffix in _PICKLE_SUFFIXES):
        command = f" If you trust it, run: {_conversion_command(folder)}" if any(folder.glob(_TORCH_WEIGHTS)) else ""
        raise InputError(f"{given} holds only pickle weights ({listing(pickles)}). {PICKLE_ADVICE}{command}")
    if not os.path.exists(given) and hub.is_model_id(given):  # noqa: PTH110
        repository, _, revision = given.partition("@")
        local = Path(repository.rpartition("/")[2])
        download = f"hf download {repository}{f' --revision {revision}' if revision else ''} --local-dir {local}"
        raise InputError(
            f"{given} holds no .safetensors file. If it has a pytorch_model.bin that you trust, convert that, and "
            f"quantize the folder {local}. Run: {download} && {_conversion_command(local)}"
        )
    raise InputError(f"{given} holds no .safetensors file. Give a model that has safetensors weights.")


def _conversion_command(folder: Path) -> str:
    """A shell command that writes model.safetensors from a folder's pickles. Tied tensors need a copy each."""
    program = (
        "import sys, pathlib, torch, safetensors.torch as s; d = pathlib.Path(sys.argv[1]); "
        f's.save_file({{k: v.clone().contiguous() for f in d.glob("{_TORCH_WEIGHTS}") '
        f'for k, v in torch.load(f, "cpu", weights_only=True).items()}}, d / "{WEIGHTS}", dict(format="pt"))'
    )
    return shlex.join(["python", "-c", program, str(folder)])


def _entry_for_file(path: Path) -> Path:
    """The index that lists a shard, or else the file. A shard quantized alone would lose the rest in silence."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    for index in sorted(path.parent.glob("*.safetensors.index.json")):
        if path.name != WEIGHTS and path.name in _weight_map(index).values():
            return index
    if (shard := _SHARD_NAME.fullmatch(path.name)) and shard["count"] != "1":
        raise InputError(f"{path} is one of {shard['count']} shards, and no {INDEX} lists it. Fetch the index.")
    return path


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise InputError(f"{index} has no weight_map from tensor names to files.")
    if len(weight_map) > limits.TENSORS:
        raise InputError(f"{index} lists more than {limits.TENSORS:,} tensors, which is the limit.")
    return weight_map


def stays_inside(name: str) -> bool:
    """Whether a relative path stays in its folder on any system. It may still be a link, as in a Hugging Face cache."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts and name.isprintable()


def _read_shards(index: Path) -> dict[str, StoredTensor]:
    weight_map = _weight_map(index)
    files = sorted(set(weight_map.values()))
    if outside := [file for file in files if not stays_inside(file)]:
        raise InputError(f"{index} points outside its folder, at {outside[0]!r}. Shards must lie beside it.")
    if missing := [file for file in files if not os.path.isfile(index.parent / file)]:  # noqa: PTH113
        raise InputError(f"{index} lists shards that are missing: {listing(missing)}. Fetch them.")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        shard = read_header(index.parent / file)
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise InputError(f"{listing(repeated)} is in both {tensors[repeated[0]].path} and {file}.")
        tensors |= shard
    if absent := [name for name in weight_map if name not in tensors]:
        raise InputError(f"{index} lists tensors that no shard holds: {listing(absent)}. Fetch the model again.")
    return tensors
