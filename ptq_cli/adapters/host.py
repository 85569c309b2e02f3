"""The model in which an adapter was trained. An adapter names that model's modules, not a checkpoint's tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ptq_cli.adapters.config import AdapterConfig
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint, natural_order
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import FAMILIES

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|shared)\.weight")
_TASK_CLASSES = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
_HAS_TASK_HEAD = re.compile(r"\w+For\w*(Classification|QuestionAnswering|MultipleChoice|Segmentation|Detection|CTC)")


@dataclass(frozen=True)
class Parameter:
    """One of the model's parameters that `target_parameters` names."""

    key: str
    shape: tuple[int, ...]
    is_transposed: bool
    """It is [experts, inputs, outputs]."""
    sources: tuple[str, ...]
    """The base's tensors that it is loaded from: one, or each expert's matrices in the order of their rows.

    There are none where loading does more than to join or transpose them.
    """
    is_stored_transposed: bool


@dataclass(frozen=True)
class Host:
    key_of: Callable[[str], str]
    """The model's key for a tensor name of the base or of the adapter."""
    ties: dict[str, str]
    """From the key of each tied copy to that of its origin."""
    is_transposed: Callable[[str], bool]
    """Whether a linear layer's weight, by its key, is [inputs, outputs]."""
    new_class: str | None = None
    """Set where the adapter puts another head on the base."""
    keys: frozenset[str] = frozenset()
    """The keys of the model's state dict, if transformers was asked."""
    lacking: frozenset[str] = frozenset()
    """Those of `keys` that the base does not supply."""
    unused: frozenset[str] = frozenset()
    """The base's tensors that the new class has no place for."""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    """By the path of peft's wrapper. Those of one module are nested, with the first parameter's innermost."""

    def parameter(self, wrapper: str) -> Parameter | None:
        """The adapter may have been trained in the model without its head, where paths are one step shorter."""
        found = (each for path, each in self.parameters.items() if wrapper in (path, path.partition(".")[2]))
        return next(found, None)


def find_host(base: Checkpoint, adapter: AdapterConfig) -> Host:
    """The model that `adapter` was trained in. A plain LoRA on a known family imports no transformers."""
    config = base.config or {}
    new_class = _new_class(base, adapter)
    if new_class or adapter.target_parameters or ("model_type" in config and str(config["model_type"]) not in FAMILIES):
        try:
            return _ask_transformers(base, new_class, adapter)
        except InputError as error:
            if new_class:
                raise InputError(f"The adapter makes {base.name} a {new_class}, but {error}.") from None
    return _by_names(base, adapter)


def _new_class(base: Checkpoint, adapter: AdapterConfig) -> str | None:
    config = base.config or {}
    named, task = str(adapter.auto_mapping.get("base_model_class")), _TASK_CLASSES.get(adapter.task_type or "")
    present = str(config.get("architectures"))
    if task and task not in present:
        from transformers.models.auto import modeling_auto

        table = "MODEL_FOR" + re.sub("([A-Z])", r"_\1", task).upper() + "_MAPPING_NAMES"
        found: str | None = getattr(modeling_auto, table).get(str(config.get("model_type")))
        return found
    return named if config and _HAS_TASK_HEAD.fullmatch(named) and named not in present else None


def _by_names(base: Checkpoint, adapter: AdapterConfig) -> Host:
    config = base.config or {}
    family = FAMILIES.get(str(config.get("model_type")))

    def key_of(name: str) -> str:
        if family is None or name.startswith((f"{family.prefix}.", "lm_head.", "score.")):
            return name
        return f"{family.prefix}.{name}"

    def is_transposed(key: str) -> bool:
        return "transposed linear" in family.modules and ".h." in key if family else adapter.fan_in_fan_out

    embeddings = [key_of(name) for name in base.tensors if EMBEDDING.fullmatch(name)]
    is_tied = config.get("tie_word_embeddings", family is not None and family.ties_by_default)
    has_head = not _HAS_TASK_HEAD.search(str(config.get("architectures")))
    return Host(key_of, {"lm_head.weight": embeddings[0]} if is_tied and embeddings and has_head else {}, is_transposed)


def _ask_transformers(base: Checkpoint, new_class: str | None, adapter: AdapterConfig) -> Host:
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.pytorch_utils import Conv1D

    from ptq_cli.models.architecture import empty_model, key_renamer

    config = (base.config or {}) | ({"architectures": [new_class]} if new_class else {})
    model = empty_model(replace(base, config=config), ModelCode())
    rename, keys = key_renamer(model), frozenset(model.state_dict())
    loaded = {name: rename(name) for name in base.tensors}
    ties = dict(getattr(model, "all_tied_weights_keys", None) or {})
    transposed = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)}

    def key_of(name: str) -> str:
        """The state dict's key for `name`. A tensor that loading reshapes, such as an expert's, keeps its name."""
        key, is_reshaped = loaded.get(name) or rename(name)
        return name if is_reshaped else key

    sources: dict[str, list[str]] = {}
    for name, (key, _) in loaded.items():
        sources.setdefault(key, []).append(name)
    converters, parameters = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else [], {}
    for path, module in model.named_modules():
        own = {f"{path}.{name}": tuple(each.shape) for name, each in module.named_parameters(recurse=False)}
        for depth, key in enumerate(reversed(list(filter(adapter.targets_parameter, own)))):
            is_transposed = len(own[key]) == 3 and getattr(module, "is_transposed", False)
            names = sources.get(key, [])
            is_converted = any(loaded[name][1] for name in names)
            stored = _stored_as(key, own[key], names, base, converters) if is_converted else (tuple(names), False)
            parameters[path + ".base_layer" * depth] = Parameter(key, own[key], is_transposed, *stored)

    host = Host(key_of, ties, transposed.__contains__, keys=keys, parameters=parameters)
    if new_class is None:
        return host
    supplied = {key for key, _ in loaded.values()}
    unused = frozenset(name for name, (key, _) in loaded.items() if key not in keys)
    return replace(host, new_class=new_class, lacking=keys - supplied - ties.keys(), unused=unused)


def _stored_as(
    key: str, shape: tuple[int, ...], names: list[str], base: Checkpoint, converters: list[Any]
) -> tuple[tuple[str, ...], bool]:
    """A parameter's `sources` and `is_stored_transposed`, from the way in which transformers converts `names`."""
    for converter in converters:
        if not hasattr(converter, "operations") or not key.endswith(converter.target_patterns[0]):
            continue
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        if steps == [("Transpose", None)] and len(names) == 1:
            return (names[0],), not (converter.operations[0].check_dims and base.tensors[names[0]].shape == shape)
        if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            leaves = [pattern.rpartition("*")[2].rstrip("$") for pattern in converter.source_patterns]
            parts = [sorted((name for name in names if name.endswith(leaf)), key=natural_order) for leaf in leaves]
            if all(len(each) == shape[0] for each in parts):
                return tuple(name for expert in zip(*parts, strict=True) for name in expert), False
    return (), False
