"""A model card for the Hub: what ptq did and measured, above the source's own text."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from ptq_cli.base.errors import InputError, message_of
from ptq_cli.base.files import reading, replace_file, sha256
from ptq_cli.base.progress import Progress
from ptq_cli.base.text import decoded, printable
from ptq_cli.checkpoint import hub
from ptq_cli.checkpoint.checkpoint import MANIFEST, Checkpoint, is_gguf, open_checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.usage import architecture_of, loading_lines
from ptq_cli.release.assemble import write_manifest
from ptq_cli.release.contents import read_contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import FileRecord, Manifest
from ptq_cli.report import formats
from ptq_cli.report.documents import release_document
from ptq_cli.verification.runtimes import target_problems

_README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)
# These describe the source's scores and ancestry, which are not the result's.
_NOT_INHERITED = ("model-index", "base_model", "base_model_relation", "new_version")
# The source's weights in these formats are left behind.
_FORMAT_TAGS = ("onnx", "transformers.js", "openvino", "gguf", "mlx", "tf", "jax")
_SERVERS = {"vllm": ("vLLM", "vllm serve"), "sglang": ("SGLang", "python -m sglang.launch_server --model-path")}


@dataclass(frozen=True)
class Card:
    source_name: str
    base_model: str | None
    metadata: dict[str, Any]
    text: str
    """Those two are the source's."""

    @classmethod
    def of(cls, source: Checkpoint, given: str, base_model: str | None, progress: Progress) -> Self:
        """Reads the card of the source that the user has `given`. Raises InputError if it is malformed."""
        if base_model is not None and ("@" in base_model or not hub.is_model_id(base_model)):
            raise InputError(f"--base-model takes an id on the Hub, such as owner/name, and not {base_model!r}.")
        path, text = source.folder / _README, ""
        if source.owns_folder and path.exists():
            with reading(path):
                text = decoded(path.read_bytes(), path)
        front = _FRONT_MATTER.match(text)
        try:
            metadata = yaml.safe_load(front[1]) if front else None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"The metadata of {path} is not valid YAML ({message_of(error)}). Mend it.") from None
        if not isinstance(metadata, dict | None):
            raise InputError(f"The metadata of {path} should be keys with values. Mend it.")
        card = cls(source.name, base_model or hub.id_of(given), metadata or {}, text[front.end() if front else 0 :])
        if card.base_model is None:
            progress.warn("The card has no base_model, since the source is not from the Hub. --base-model names one.")
        if "license" not in card.metadata:
            progress.warn(
                "The source's card states no licence, so neither does the new one. Add it before you publish."
            )
        return card

    def write(self, release: Path, name: str, manifest: Manifest, code: ModelCode) -> Manifest:
        """Writes the card of a staged folder or GGUF file that will be called `name`. Returns its manifest."""
        metadata = {key: value for key, value in self.metadata.items() if key not in _NOT_INHERITED}
        metadata |= {"base_model": self.base_model} if self.base_model else {}
        tags = tags if isinstance(tags := metadata.get("tags") or [], list) else [tags]
        tags = [*(each for each in tags if each not in _FORMAT_TAGS), "quantized", "ptq", manifest.layout]
        metadata |= {"base_model_relation": "quantized", "tags": list(dict.fromkeys(map(str, tags)))}
        if manifest.layout != "compressed-tensors":
            metadata.pop("library_name", None)
        parts = [*self._description(name, manifest), "## Use", *_uses(release, name, manifest, code)]
        parts += (
            ["---", f"# The card of {formats.escaped(self.source_name)}", self.text.strip("\n")]
            if self.text.strip()
            else []
        )
        front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
        path = release.with_name(f"{release.name}.{_README}") if is_gguf(release) else release / _README
        replace_file(path, "\n\n".join([f"---\n{front}---", *parts]).encode() + b"\n")
        if is_gguf(release):
            return manifest
        files = manifest.files | {_README: FileRecord(sha256=sha256(path), bytes=path.stat().st_size)}
        write_manifest(
            manifest := manifest.model_copy(update={"files": dict(sorted(files.items()))}), release / MANIFEST
        )
        return manifest

    def _description(self, name: str, manifest: Manifest) -> Iterator[str]:
        document, source = release_document(manifest, None), formats.escaped(self.base_model or self.source_name)
        source = f"[{source}](https://huggingface.co/{self.base_model})" if self.base_model else source
        yield f"# {formats.escaped(name)}"
        yield f"This is {source}, quantized with ptq {manifest.ptq_version}."
        licence = self.metadata.get("license_name") or self.metadata.get("license")
        rows = {
            "Scheme": formats.schemes_line(document),
            "Method": document["recipe"]["method"],
            "Size": formats.totals_line(document["summary"]),
            "Calibration": manifest.calibration and formats.data_line(document["calibration"]).removeprefix("Data: "),
            "Quality": formats.quality_line(document["quality"]),
            "Licence": licence and f"{licence}, as the source's",
        }
        yield formats.table(("", ""), [(title, str(text)) for title, text in rows.items() if text])


def _uses(release: Path, name: str, manifest: Manifest, code: ModelCode) -> Iterator[str]:
    """A heading and loading lines for each runtime whose rules the release keeps."""
    if is_gguf(release):
        yield from ("llama.cpp:", _fenced("sh", [f"llama-cli -m {shlex.quote(name)}"]))
        yield from (
            "Ollama:",
            _fenced(
                "sh", [f"echo {shlex.quote(f'FROM ./{name}')} > Modelfile", "ollama create model && ollama run model"]
            ),
        )
        return
    checkpoint, lines = open_checkpoint(release), loading_lines(release, name, trusts_remote=code.trusts_remote)
    runtimes = ["transformers"]
    if manifest.layout == "compressed-tensors":
        declared = Declared.of(checkpoint.config)
        contents = read_contents(checkpoint, declared)
        is_generative = re.search(
            "CausalLM|LMHeadModel|ConditionalGeneration", architecture_of(checkpoint.config) or ""
        )
        runtimes += _SERVERS if is_generative else []
        runtimes = [each for each in runtimes if not any(target_problems(each, declared, contents))]
    if "transformers" in runtimes:
        yield from ("Python, with the folder's path or its id on the Hub:", _fenced("python", lines))
    for title, command in (_SERVERS[each] for each in runtimes if each in _SERVERS):
        yield from (f"{title}:", _fenced("sh", [f"{command} {shlex.quote(name)}"]))


def _fenced(language: str, lines: list[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
