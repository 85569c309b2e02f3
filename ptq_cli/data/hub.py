"""The files of a Hugging Face dataset. No loading script is ever run."""

from pathlib import Path, PurePosixPath

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.hub import download_error
from ptq_cli.data.samples import Request
from ptq_cli.data.tables import TABLE_SUFFIXES

_MOST_SHARDS = 2


def download_dataset(request: Request) -> list[Path]:
    """A few shards of the training split, or for scoring of the test or validation split."""
    import huggingface_hub

    repository, _, subset = request.data.partition(":")
    try:
        names = huggingface_hub.list_repo_files(repository, repo_type="dataset")
        return [
            Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset"))
            for name in request.draw(_shards(names, subset or None, request), _MOST_SHARDS)
        ]
    except InputError:
        raise
    except Exception as error:
        raise download_error(repository, error) from error


def _shards(names: list[str], subset: str | None, request: Request) -> list[str]:
    paths = [PurePosixPath(name) for name in sorted(names) if "dataset_info" not in name]
    paths = [path for path in paths if path.suffix in (*TABLE_SUFFIXES, ".txt")]
    for split in ("test", "valid") if request.seed is None else ("train",):
        if in_split := [path for path in paths if split in str(path)]:
            paths = in_split
            break
    subsets = sorted({path.parts[0] for path in paths if len(path.parts) > 1})
    if subset is not None:
        paths = [path for path in paths if subset in path.parts]
    if (subset is None and len(subsets) > 1) or (subset and subsets and not paths):
        raise InputError(f"{request.data} needs one of its subsets, as owner/name:subset: {listing(subsets, 8)}.")
    if not paths:
        raise InputError(f"{request.data} has no {listing(TABLE_SUFFIXES, 5)} or .txt files. Save a sample locally.")
    return [str(path) for path in paths if path.suffix == paths[0].suffix]
