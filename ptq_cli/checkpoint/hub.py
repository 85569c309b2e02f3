"""Downloads from the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

from ptq_cli.base.errors import InputError, MachineError, PtqError, message_of

# The same weights in other formats, which are not downloaded.
_OTHER_WEIGHTS = (
    *("*model*.bin", "*model*.bin.index.json", "*optimizer*", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.mlmodel", "*.mlpackage/*", "*.nemo"),
    *("openvino/*", "original/*.safetensors"),
)
# What a Trainer pushes beside the model.
_TRAINING_FILES = ("checkpoint-*/*", "last-checkpoint/*", "runs/*", "wandb/*")
# Mistral's own layout, and copies in other dtypes. They are needed only where there are no usual weights.
_SECOND_COPIES = ("consolidated*.safetensors*", *(f"*.{each}[.-]*safetensors" for each in ("fp16", "bf16", "fp32")))
_USUAL_WEIGHTS = ("model.safetensors", "adapter_model.safetensors", "model.safetensors.index.json")

_ID = re.compile(r"((?P<owner>\w[\w.-]*)/)?(?P<name>\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_FILE_IN_URL = re.compile(r"/resolve/[^/]+/([^?]+)")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_DATA_SUFFIXES = (".txt", ".md", ".jsonl", ".csv", ".tsv", ".parquet", ".npz", ".gz", ".zst", ".bz2")


def is_model_id(text: str) -> bool:
    """Whether `text`, which is no local path, reads as [owner/]name[@revision] rather than as a mistyped one."""
    return _ID.fullmatch(text) is not None and not text.endswith(_FILE_SUFFIXES) and len(text) < 256


def is_dataset_id(text: str) -> bool:
    """Whether `text` reads as owner/name[:subset[:split]]."""
    repository = text.partition(":")[0]
    return (
        is_model_id(repository) and "/" in repository and "@" not in text and not text.lower().endswith(_DATA_SUFFIXES)
    )


def id_of(source: str) -> str | None:
    """The Hub's id of a source that is one, or that lies in the Hub's cache."""
    if not os.path.exists(path := Path(source).expanduser()):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return source.partition("@")[0]
    cached = re.search(r"/models--([^/]+)/snapshots/", f"{path.absolute().as_posix()}/")
    return cached and cached[1].replace("--", "/")


def download_model(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = model_id.partition("@")
    unneeded = [*_OTHER_WEIGHTS, *_TRAINING_FILES]
    try:
        first = [*unneeded, *_SECOND_COPIES]
        folder = Path(snapshot_download(repository, revision=revision or None, ignore_patterns=first))
        # The folder's name is the commit, so that a push between two calls cannot mix two models.
        if not _has_usual_weights(folder):
            snapshot_download(repository, revision=folder.name, ignore_patterns=unneeded)
        if pickles := _needed_pickles(folder):
            snapshot_download(repository, revision=folder.name, allow_patterns=pickles)
        return folder
    except Exception as error:
        problem = download_error(model_id, error)
        if "/" not in repository and isinstance(problem, MachineError):  # more likely a mistyped folder
            problem = InputError(f"{model_id} does not exist here, and the Hub did not give it: {message_of(error)}.")
        raise problem from error


def _has_usual_weights(folder: Path) -> bool:
    *single, index = (folder / name for name in _USUAL_WEIGHTS)
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return all((folder / shard).exists() for shard in shards)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # its reader says what is wrong with it
        return any(path.exists() for path in single)


def _needed_pickles(folder: Path) -> list[str]:
    """Those that a runtime reads: the only weights of a module such as 2_Dense, and Qwen2.5-Omni's voices."""
    modules = (each for each in folder.glob("[1-9]*_*") if each.is_dir() and not each.name.endswith("_Pooling"))
    pickles = [f"{each.name}/pytorch_model.bin" for each in modules if not any(each.glob("*model.*"))]
    speaks = (config := folder / "config.json").is_file() and b'"qwen2_5_omni"' in config.read_bytes()
    return [*pickles, "spk_dict.pt"] if speaks else pickles


def download_error(repository: str, error: Exception) -> PtqError:
    """A failed download as InputError if the Hub refused it, and otherwise as MachineError."""
    cause: BaseException | None = error
    while cause is not None:
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        if (
            status == 404
            and "EntryNotFound" in type(cause).__name__
            and (file := _FILE_IN_URL.search(str(getattr(response, "url", ""))))
        ):
            return InputError(
                f"The Hub lists {unquote(file[1])} in {repository}, but does not serve it. Try another @revision."
            )
        if type(cause).__name__ == "RevisionNotFoundError":
            name, _, revision = repository.partition("@")
            return InputError(f"{name} has no branch, tag or commit {revision or 'main'!r}. Check the @revision.")
        if type(cause).__name__ == "GatedRepoError":
            return InputError(f"{repository} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
        if status in (401, 403, 404) or type(cause).__name__ == "HFValidationError":
            return InputError(
                f"{repository} is neither a local path nor a Hugging Face repository that you can read. "
                "Check the name; for a private or gated one, set HF_TOKEN."
            )
        cause = cause.__cause__
    return MachineError(f"{repository} is not a local path, and downloading it failed: {message_of(error)}.")
