"""A transformers model from its config, with no weights. Importing this module imports transformers."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from logging import CRITICAL
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ptq_cli.errors import InputError


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The library never prints, and transformers would."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def model_class(settings: dict[str, Any]) -> tuple[Any, PreTrainedConfig]:
    """The class that a config.json names, among transformers' own. Code beside a model is never run."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers has no model of type {model_type!r}")
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found, config
    mappings: Any = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING)
    if config.architectures or not any(type(config) in mapping for mapping in mappings):
        raise InputError(f"transformers has no class for {config.architectures or model_type}")
    return next(mapping[type(config)] for mapping in mappings if type(config) in mapping), config


def empty_model(settings: dict[str, Any]) -> PreTrainedModel:
    """The model on the meta device. Raises InputError, with half a sentence, if it cannot be built."""
    try:
        with quietly(), torch.device("meta"):
            cls, config = model_class(settings)
            model: PreTrainedModel = cls(config)
            return model
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"transformers cannot build it ({type(error).__name__}: {reason})") from error


def key_renamer(model: PreTrainedModel) -> Callable[[str], tuple[str, bool]]:
    """From a checkpoint's tensor name to the model's, and whether loading reshapes that tensor."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    state = model.state_dict()

    def rename(name: str) -> tuple[str, bool]:
        renamed, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        return (name, False) if renamed not in state and name in state else (renamed, converter is not None)

    return rename
