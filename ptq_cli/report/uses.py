"""The part of a model card that says how to load the model, as paragraphs of Markdown."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from ptq_cli.base.text import printable
from ptq_cli.checkpoint.checkpoint import CONFIG, is_gguf, open_checkpoint, read_json_object
from ptq_cli.models.usage import architecture_of, encoder_class, loading_lines
from ptq_cli.release.contents import read_contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import Manifest
from ptq_cli.targets.serving.lookup import target_problems

_SERVERS = {"vllm": ("vLLM", "vllm serve"), "sglang": ("SGLang", "python -m sglang.launch_server --model-path")}
_PYTHON = "Python, with the folder's path or its id on the Hub:"


def release_uses(release: Path, name: str, manifest: Manifest, trusts_remote: bool) -> Iterator[str]:
    """A heading and loading lines for each runtime whose rules a release keeps. It will be called `name`."""
    if is_gguf(release):
        yield from _gguf_uses(name)
        return
    checkpoint, lines = open_checkpoint(release), loading_lines(release, name, trusts_remote=trusts_remote)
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
        yield from (_PYTHON, _fenced("python", lines))
    for title, command in (_SERVERS[each] for each in runtimes if each in _SERVERS):
        yield from (f"{title}:", _fenced("sh", [f"{command} {shlex.quote(name)}"]))


def export_uses(export: Path, name: str, to: str) -> Iterator[str]:
    """The same for what `ptq export` wrote in the format `to`."""
    if to == "gguf":
        yield from _gguf_uses(name)
    elif to == "mlx":
        yield from ("mlx-lm:", _fenced("sh", [f"mlx_lm.generate --model {shlex.quote(name)} --prompt Hello"]))
    elif to == "onnx":
        if encoder := encoder_class(export):
            call = f'model = sentence_transformers.{encoder}({name!r}, backend="onnx")'
            yield from ("sentence-transformers:", _fenced("python", ["import sentence_transformers", call]))
        graphs = sorted(export.glob("onnx/*.onnx"))
        lines = [f"{each.stem} = onnxruntime.InferenceSession({f'{name}/onnx/{each.name}'!r})" for each in graphs]
        yield from ("ONNX Runtime:", _fenced("python", ["import onnxruntime", *lines]))
    elif to == "float" and (export / CONFIG).exists():
        config = read_json_object(export / CONFIG)
        if (architecture_of(config) or "").isidentifier():
            yield from (_PYTHON, _fenced("python", loading_lines(export, name, trusts_remote="auto_map" in config)))


def _gguf_uses(name: str) -> Iterator[str]:
    yield from ("llama.cpp:", _fenced("sh", [f"llama-cli -m {shlex.quote(name)}"]))
    lines = [f"echo {shlex.quote(f'FROM ./{name}')} > Modelfile", "ollama create model && ollama run model"]
    yield from ("Ollama:", _fenced("sh", lines))


def _fenced(language: str, lines: list[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
