"""The names of the files that go with NAME.gguf, by llama.cpp's conventions."""

import glob
import re
from pathlib import Path

_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.S | re.I)


def shard_of(file: Path, number: int, count: int) -> Path:
    """It counts from 1. A lone shard is the file itself."""
    return file.with_name(f"{file.stem}-{number:05}-of-{count:05}{file.suffix}") if count > 1 else file


def without_shard(file: Path) -> Path:
    """The name that stands for all shards of the one given."""
    return file.with_name(match[1] + match[2]) if (match := _SHARD.fullmatch(file.name)) else file


def shards_beside(file: Path) -> list[Path]:
    found = file.parent.glob(f"{glob.escape(file.stem)}-*")
    return sorted(each for each in found if each != file and without_shard(each) == file)


def first_file(file: Path) -> Path:
    """What a runtime is given: the file itself, or its first shard if that is all there is."""
    return file if file.exists() else next(iter(shards_beside(file)), file)


def projector_beside(file: Path) -> Path:
    return file.with_name(f"mmproj-{without_shard(file).name}")


def is_importance_matrix(data: str) -> bool:
    """Whether `--calib` names llama.cpp's importance matrix, in GGUF or in the older form."""
    name = Path(data).name.lower()
    return name.endswith((".gguf", ".gguf_file", ".imatrix")) or (name.endswith(".dat") and "imatrix" in name)
