"""`verify --run`: loading a release by the lines that ptq prints, and using it as its users do."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ptq_cli.base.errors import InputError, first_line, is_device_failure, listing
from ptq_cli.data.reader import Reader
from ptq_cli.models.architecture import from_folder, quietly
from ptq_cli.models.code import ModelCode
from ptq_cli.models.usage import encoder_class
from ptq_cli.release.load import load
from ptq_cli.targets.loading import loading_lines
from ptq_cli.verification.result import Check, judged

_TEXT = "The lighthouse keeper climbed the stairs and"
_NEW_TOKENS = 8
_COMPARED_VALUES = 4096
# Runtimes may round a dequantized weight to bf16 in another order than ptq does.
_TOLERANCE = 0.01


def use_check(folder: Path, has_manifest: bool, code: ModelCode) -> Check:
    """Loads and runs the model. The check fails if it raises, computes NaN or Inf, or has weights unlike ptq's."""
    has_encoders = importlib.util.find_spec("sentence_transformers") is not None
    note = "sentence-transformers is not installed, so the model was run in transformers."
    notes = [note] if encoder_class(folder) and not has_encoders else []
    lines = loading_lines(folder, str(folder), trusts_remote=code.trusts_remote, uses_encoder=has_encoders)
    is_ours = lines[0] == "import ptq_cli"

    def as_ptq_loads_it() -> nn.Module:
        return load(folder, code.call_factory() if code.factory else None, trust_remote_code=code.trusts_remote)

    with quietly(), torch.no_grad():
        model = None
        try:
            model = as_ptq_loads_it() if is_ours else _executed(lines)
            with _watching(model) as broken:
                outcome = _use(model, folder, code)
        except Exception as error:
            if is_device_failure(error):
                raise
            if has_manifest and (is_ours or (model is not None and not _is_usable(as_ptq_loads_it(), folder, code))):
                raise InputError(
                    f"--run does not know how to call this model ({first_line(error)}). "
                    "Measure it on your own inputs with `ptq eval`."
                ) from error
            return judged("run", [f"`{lines[1]}` gives no model that runs: {first_line(error)}."], "", notes)
        problems = [f"{name} computes NaN or Inf." for name in broken]
        if has_manifest and not is_ours:
            found = _excerpts(getattr(model, "transformers_model", model))
            del model
            problems += _differences(found, _excerpts(as_ptq_loads_it()))
    return judged("run", problems, outcome, notes)


def _executed(lines: list[str]) -> Any:
    variables: dict[str, Any] = {}
    exec("\n".join(lines), variables)  # they hold nothing from a file but identifiers and a quoted path
    return variables["model"]


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[list[str]]:
    """Yields a list that collects the linear layers whose output is not finite, since `generate` would hide it."""
    broken: list[str] = []
    names: dict[nn.Module, str] = {each: name for name, each in model.named_modules() if isinstance(each, nn.Linear)}

    def watch(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            broken.append(names[module])

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_hook(watch))
        yield broken


def _is_usable(model: nn.Module, folder: Path, code: ModelCode) -> bool:
    with contextlib.suppress(Exception):
        return bool(_use(model, folder, code))
    return False


def _use(model: Any, folder: Path, code: ModelCode) -> str:
    """Calls `predict`, `encode`, `generate` or the forward pass, and returns a sentence on the result."""
    if hasattr(model, "transformers_model"):
        if hasattr(model, "predict"):
            return f"`predict` gave scores of shape {list(model.predict([(_TEXT, _TEXT)]).shape)}."
        return f"`encode` gave embeddings of shape {list(model.encode([_TEXT]).shape)}."
    inputs = {
        key: tensor.to(model.dtype) if tensor.is_floating_point() else tensor
        for key, tensor in _inputs(Reader(model, folder, code.trusts_remote)).items()
    }
    if model.can_generate():
        tokens = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)
        return f"`generate` gave the tokens {tokens[0, -_NEW_TOKENS:].tolist()}."
    if model.config.is_encoder_decoder and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return f"The forward pass gave {listing(model(**inputs))}."


def _inputs(reader: Reader) -> dict[str, Tensor]:
    """The model's inputs for a sentence, a second of a tone or a picture of noise, by the folder's own preprocessor."""
    wanted = reader.model.main_input_name
    if wanted == "pixel_values":
        picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        return dict(reader.image_processor(picture, return_tensors="pt"))
    if wanted in ("input_features", "input_values"):
        extractor = from_folder(transformers.AutoFeatureExtractor, "feature extractor", reader.folder, False)
        tone = np.sin(np.linspace(0, 2 * np.pi * 440, extractor.sampling_rate, dtype=np.float32))
        return dict(extractor(tone, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
    ids = reader.tokenizer(_TEXT, return_tensors="pt").input_ids if reader.has_tokenizer else torch.arange(4, 12)[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _excerpts(model: Any) -> dict[str, Tensor]:
    """Evenly spaced values of each weight matrix, by name, so that two models need not be in memory at once."""
    prefix = f"{model.base_model_prefix}."
    return {
        name.removeprefix(prefix): weight.flatten()[:: weight.numel() // _COMPARED_VALUES | 1].float().clone()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.is_floating_point() and not name.startswith("pooler.")
    }


def _differences(found: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[str]:
    for name in expected:
        if name in found and not (found[name] - expected[name]).norm() <= _TOLERANCE * expected[name].norm():
            yield f"{name} is loaded with other values than the release holds."
