"""The files of one split of a Hugging Face dataset. No loading script is ever run."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ptq_cli.base.errors import InputError, MachineError, listing
from ptq_cli.checkpoint.hub import download_error
from ptq_cli.data.files import format_of
from ptq_cli.data.samples import Request
from ptq_cli.data.tables import TABLE_SUFFIXES

_TRAINING, _SCORING = ("train",), ("test", "val", "dev", "eval")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(_[a-z]+)*(?![a-z])")


@dataclass(frozen=True)
class Split:
    repository: str
    name: str | None
    shards: list[str]
    notes: list[str]

    def download(self, shard: str) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, shard, repo_type="dataset"))
        except Exception as error:
            raise download_error(self.repository, error) from error


def find_split(request: Request) -> Split:
    """The split that owner/name[:subset[:split]] names: by default one for training, or to score, one for testing."""
    repository, subset, wanted = [*request.data.split(":", 2), "", ""][:3]
    paths = [PurePosixPath(name) for name in sorted(_files(repository)) if "dataset_info" not in name]
    paths = [path for path in paths if format_of(path) in (*TABLE_SUFFIXES, ".txt")]
    if not paths:
        raise InputError(f"{request.data} has no {listing(TABLE_SUFFIXES, 5)} or .txt files. Save a sample locally.")
    paths = [path for path in paths if _split_of(path)] or paths
    subsets = sorted({path.parts[0] for path in paths if len(path.parts) > 1 and not _SPLIT.fullmatch(path.parts[0])})
    paths = [path for path in paths if subset in path.parts] if subset else paths
    if not paths or (len(subsets) > 1 and not subset):
        raise InputError(f"{request.data} needs one of its subsets, as owner/name:subset: {listing(subsets, 8)}.")
    splits, usual = sorted({_split_of(path) for path in paths}), _SCORING if request.seed is None else _TRAINING
    if wanted and wanted not in splits:
        raise InputError(f"{repository} has no split {wanted!r}. It has {listing(filter(None, splits), 8) or 'none'}.")
    name = wanted or min(splits, key=lambda each: _rank(each, usual))
    is_unfair = request.seed is None and not wanted and not name.startswith(usual)
    notes = [f"{repository} has no test or validation split, so this scores {name or 'all of it'}."] * is_unfair
    paths = [path for path in paths if _split_of(path) == name]
    return Split(
        repository, name or None, [str(path) for path in paths if format_of(path) == format_of(paths[0])], notes
    )


def _files(repository: str) -> list[str]:
    """The repository's files, or if the Hub is out of reach, those of them that are in the cache."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repository, repo_type="dataset")
    except Exception as error:
        if isinstance(problem := download_error(repository, error), MachineError) and (cached := _cached(repository)):
            return cached
        raise problem from error


def _cached(repository: str) -> list[str]:
    import huggingface_hub

    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except huggingface_hub.errors.CacheNotFound:
        return []
    ours = (each for each in repositories if (each.repo_type, each.repo_id) == ("dataset", repository))
    revisions = (each.refs["main"] for each in ours if "main" in each.refs)
    return [file.file_path.relative_to(each.snapshot_path).as_posix() for each in revisions for file in each.files]


def _split_of(path: PurePosixPath) -> str:
    return next((match[0] for part in reversed(path.parts) if (match := _SPLIT.search(part.lower()))), "")


def _rank(split: str, usual: tuple[str, ...]) -> tuple[int, bool, bool]:
    """Of train, train_sft and train_gen, the plain one comes first, and then the one for fine-tuning."""
    kind = next((rank for rank, start in enumerate(usual) if split.startswith(start)), len(usual))
    return kind, "_" in split, not split.endswith("_sft")
