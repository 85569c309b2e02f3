"""The files of one split of a Hugging Face dataset. No loading script is ever run."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from fsspec.utils import glob_translate

from ptq_cli.base.errors import InputError, MachineError, listing
from ptq_cli.base.files import sha256
from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.hub import download_error
from ptq_cli.data.samples import Dataset, Request
from ptq_cli.data.splits import SHARD_SUFFIXES, Splits, choose_split, is_split_name, shards_among, splits_by_name

_CARD = "README.md"


def find_split(request: Request) -> tuple[Dataset, Path, Iterator[Path]]:
    """The split that owner/name[:subset[:split]] names: by default one for training, or to score, one for testing.

    Returns it without samples, its first file, and all its files, which are downloaded as they are asked for.
    """
    repository, subset, wanted = [*request.data.split(":", 2), "", ""][:3]
    if not (paths := shards_among(files := _files(repository))):
        raise InputError(f"{request.data} has no {listing(SHARD_SUFFIXES, 6)} files. Save a sample locally.")
    with blaming(f"Reading the `configs` in the card of {repository}"):
        configs = _configs(_download(repository, _CARD)) if _CARD in files else {}
        # A folder's name still serves beside a card's own subsets.
        is_declared = configs and (subset in configs or not any(subset in path.parts for path in paths))
        splits = _declared(configs, subset, paths, request) if is_declared else _by_folder(subset, paths, request)
    name, shards, notes = choose_split(splits, wanted, request.seed is None, repository)
    first = _download(repository, shards[0])
    named = Dataset(request.data, [], sha256(first), notes=notes, is_from_hub=True, split=name or None)
    return named, first, map(partial(_download, repository), shards)


def _download(repository: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:
        raise download_error(repository, error) from error


def _configs(card: Path) -> dict[str, dict[str, Any]]:
    """The subsets that a card declares, by name."""
    metadata = huggingface_hub.metadata_load(card) or {}
    return {str(each["config_name"]): each for each in metadata.get("configs") or () if isinstance(each, dict)}


def _declared(configs: dict[str, dict[str, Any]], subset: str, paths: list[PurePosixPath], request: Request) -> Splits:
    marked = [name for name, each in configs.items() if each.get("default")]
    if (name := subset or next(iter(marked or (configs if len(configs) == 1 else ["default"])))) not in configs:
        raise _needs_subset(request, list(configs))
    folder, entries = configs[name].get("data_dir") or "", configs[name].get("data_files")

    def matching(patterns: str | list[str]) -> list[PurePosixPath]:
        whole = [posixpath.join(folder, each) for each in ([patterns] if isinstance(patterns, str) else patterns)]
        regex = re.compile("|".join(glob_translate(posixpath.normpath(each)) for each in whole))  # as `datasets` does
        return [path for path in paths if regex.match(str(path))]

    if entries is None:
        splits = splits_by_name(matching("**"))
    elif isinstance(entries, dict):
        splits = {str(split): matching(patterns) for split, patterns in entries.items()}
    elif isinstance(entries, list) and all(isinstance(each, dict) for each in entries):
        splits = {str(each["split"]): matching(each["path"]) for each in entries}
    else:
        splits = {"train": matching(entries)}
    if not (splits := {split: own for split, own in splits.items() if own}):
        raise InputError(f"The subset {name!r} of {request.data} has no files that ptq reads. Save a sample locally.")
    return splits


def _by_folder(subset: str, paths: list[PurePosixPath], request: Request) -> Splits:
    paths = sorted(path for own in splits_by_name(paths).values() for path in own)
    subsets = sorted({path.parts[0] for path in paths if len(path.parts) > 1 and not is_split_name(path.parts[0])})
    paths = [path for path in paths if subset in path.parts] if subset else paths
    if not paths or (len(subsets) > 1 and not subset):
        raise _needs_subset(request, subsets)
    return splits_by_name(paths)


def _needs_subset(request: Request, subsets: list[str]) -> InputError:
    return InputError(f"{request.data} needs one of its subsets, as owner/name:subset: {listing(subsets, 8)}.")


def _files(repository: str) -> list[str]:
    """The repository's files, or if the Hub is out of reach, those of them that are in the cache."""
    try:
        return huggingface_hub.list_repo_files(repository, repo_type="dataset")
    except Exception as error:
        if isinstance(problem := download_error(repository, error), MachineError) and (cached := _cached(repository)):
            return cached
        raise problem from error


def _cached(repository: str) -> list[str]:
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except huggingface_hub.errors.CacheNotFound:
        return []
    ours = (each for each in repositories if (each.repo_type, each.repo_id) == ("dataset", repository))
    revisions = (each.refs["main"] for each in ours if "main" in each.refs)
    return [file.file_path.relative_to(each.snapshot_path).as_posix() for each in revisions for file in each.files]
