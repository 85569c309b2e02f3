"""Downloads from the Hugging Face Hub."""

import re
from pathlib import Path

from ptq_cli.base.errors import InputError, MachineError, PtqError, message_of

# The same weights in other formats, which are neither downloaded nor carried over.
OTHER_WEIGHTS = (
    *("*model*.bin", "*model*.bin.index.json", "*optimizer*", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.mlmodel", "*.mlpackage/*", "*.nemo"),
    *("openvino/*", "original/*.safetensors"),
)

_ID = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_DATA_SUFFIXES = (".txt", ".md", ".jsonl", ".csv", ".tsv", ".parquet", ".npz")


def is_model_id(text: str) -> bool:
    """Whether `text`, which is no local path, reads as owner/name[@revision] rather than as a mistyped one."""
    return _ID.fullmatch(text) is not None and not text.endswith(_FILE_SUFFIXES) and len(text) < 256


def is_dataset_id(text: str) -> bool:
    """Whether `text` reads as owner/name[:subset]."""
    return is_model_id(text.partition(":")[0]) and "@" not in text and not text.lower().endswith(_DATA_SUFFIXES)


def download_model(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = model_id.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, ignore_patterns=list(OTHER_WEIGHTS)))
    except Exception as error:
        raise download_error(model_id, error) from error


def download_error(repository: str, error: Exception) -> PtqError:
    """A failed download as InputError if the Hub refused it, and otherwise as MachineError."""
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or type(cause).__name__ == "HFValidationError":
            return InputError(
                f"{repository} is neither a local path nor a Hugging Face repository that you can read. "
                "Check the name; for a private or gated one, set HF_TOKEN."
            )
        cause = cause.__cause__
    return MachineError(f"{repository} is not a local path, and downloading it failed: {message_of(error)}.")
