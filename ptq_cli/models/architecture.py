"""Building the model that a checkpoint belongs to. Importing this module imports transformers."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ptq_cli.base.errors import InputError, first_line, listing
from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.code import ModelCode


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences the logs, warnings and progress bars of transformers and compressed-tensors, as ptq never prints."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


class UnknownModelError(InputError):
    """transformers has no class for a config. The message is half a sentence."""


def model_class(checkpoint: Checkpoint, code: ModelCode) -> tuple[Any, PreTrainedConfig]:
    """`class_for` the checkpoint's config, without any quantization_config."""
    settings = {key: value for key, value in (checkpoint.config or {}).items() if key != "quantization_config"}
    return class_for(settings, checkpoint, code)


def class_for(settings: dict[str, Any], checkpoint: Checkpoint, code: ModelCode) -> tuple[Any, PreTrainedConfig]:
    """The class that `settings` name, and their config. Raises InputError, with half a sentence, if there is none."""
    model_type, shipped = settings.get("model_type"), settings.get("auto_map")
    if isinstance(shipped, dict) and code.trusts_remote:
        cls = _shipped_class(shipped, settings, checkpoint)
        return cls, _read_config(cls.config_class, settings)
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        if shipped:
            raise UnknownModelError("its code ships with it, and runs only with --trust-remote-code")
        raise UnknownModelError(
            f"transformers has no model of type {model_type!r}" if model_type else "it names no model_type"
        )
    config = _read_config(transformers.CONFIG_MAPPING[model_type], settings)
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found, config
    mappings: Any = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING)
    if config.architectures or not any(type(config) in mapping for mapping in mappings):
        raise UnknownModelError(f"transformers has no class for {config.architectures or model_type}")
    return next(mapping[type(config)] for mapping in mappings if type(config) in mapping), config


def _read_config(config_class: type[PreTrainedConfig], settings: dict[str, Any]) -> PreTrainedConfig:
    """Parses `settings` through a file: only transformers' loader decodes all that it writes, such as infinities."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(settings), encoding="utf-8")
        try:
            return config_class.from_pretrained(folder)
        except Exception as error:
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise InputError(f"transformers rejects its config ({reason})") from error


def _shipped_class(auto_map: dict[str, str], settings: dict[str, Any], checkpoint: Checkpoint) -> Any:
    with blaming(f"The code of {checkpoint.name}"):
        models = [reference for auto, reference in auto_map.items() if auto.startswith("AutoModel")]
        named = [each for each in models if each.rpartition(".")[2] in settings.get("architectures", ())]
        return get_class_from_dynamic_module((named or models)[0], checkpoint.folder)


def text_config(config: PreTrainedConfig) -> Any:
    """The part of a config that describes the text which the model reads."""
    return config.get_text_config(encoder=True) if "text_encoder" in config.sub_configs else config.get_text_config()


def is_optional(key: str) -> bool:
    """Whether published models leave this parameter out: a bare encoder's pooler, or a mask used only in training."""
    return key.startswith("pooler.") or key.endswith(("masked_spec_embed", "mask_token"))


def empty_model(checkpoint: Checkpoint, code: ModelCode) -> nn.Module:
    """The model with its parameters on the meta device, or as a factory made it.

    Buffers are real, since a checkpoint does not hold those that a model computes. Raises InputError, with half
    a sentence, if transformers cannot build it.
    """
    if code.factory:
        return code.call_factory().eval()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with quietly():
            cls, config = model_class(checkpoint, code)
            with nn.modules.module.register_module_parameter_registration_hook(on_meta):
                model: nn.Module = cls(config)
        return model.eval()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"transformers cannot build it ({first_line(error)})") from error


def whole_model(checkpoint: Checkpoint, code: ModelCode, state: dict[str, Tensor], dtype: torch.dtype | None) -> Any:
    """The transformers model with the tensors of `state`, converted as transformers converts a checkpoint."""
    with quietly():
        try:
            cls, config = model_class(checkpoint, code)
        except InputError as error:
            raise InputError(f"Cannot build the model of {checkpoint.name}: {error}. Supply the module.") from None
        model, report = load_state(cls, config, state, dtype=dtype or "auto")
    if missing := sorted(key for key in report["missing_keys"] if not is_optional(key)):
        raise InputError(f"{cls.__name__} needs tensors that {checkpoint.name} lacks: {listing(missing)}.")
    return model


def load_state(cls: Any, config: PreTrainedConfig, state: dict[str, Tensor], **options: Any) -> Any:
    """The model and its loading report. A class's own `from_pretrained` is passed over, since it may fetch files."""
    load = vars(PreTrainedModel)["from_pretrained"].__func__
    return load(cls, None, config=config, state_dict=state, output_loading_info=True, **options)


def key_renamer(model: nn.Module) -> Callable[[str], tuple[str, bool]]:
    """A function from a checkpoint's tensor name to its `state_dict` key, and whether loading reshapes the tensor."""
    if not isinstance(model, PreTrainedModel):
        return lambda name: (name, False)
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    state = model.state_dict()

    def rename(name: str) -> tuple[str, bool]:
        renamed, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        return (name, False) if renamed not in state and name in state else (renamed, converter is not None)

    return rename


def from_folder(loader: Any, what: str, folder: Path, trusts_remote: bool, **options: Any) -> Any:
    """Calls `loader.from_pretrained(folder, **options)`. A failure is an InputError that names `what` was loaded."""
    try:
        with quietly():
            return loader.from_pretrained(folder, trust_remote_code=trusts_remote, **options)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].replace("trust_remote_code=True", "--trust-remote-code")
        raise InputError(f"Cannot load the {what} in {folder}: {reason}") from error
