"""Reading adapter_config.json, and refusing the adapters that no change of weights can stand for."""

import math
import re
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import read_json_object

T = TypeVar("T")

MERGE_ADVICE = "Merge it with peft's merge_and_unload(), and give the saved model."
LOAD_ADVICE = "Quantize its base, and load the adapter on top of that."

# They matter only in training, or the adapter's tensors show what they did.
_HARMLESS_KEYS = {
    *("peft_type", "peft_version", "inference_mode", "lora_dropout", "bias", "lora_bias", "init_lora_weights"),
    *("layers_to_transform", "layers_pattern", "exclude_modules", "megatron_core", "qalora_group_size"),
    *("runtime_config", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("merge_weights", "megatron_config"),
}
_UNMERGEABLE_KEYS = {
    "alora_invocation_tokens": f"applies only after certain tokens, so no weights equal it. {LOAD_ADVICE}",
    "arrow_config": f"routes each token to other adapters, so no weights equal it. {LOAD_ADVICE}",
}
_UNMERGEABLE_TYPES = re.compile("PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE|XLORA|POLY")
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# They changed the base by training data or by a random draw, neither of which any file records.
_UNREPEATABLE_INITS = re.compile("corda|astra|lora_ga|pissa_niter")
_KEYS_OF_EVERY_TYPE = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "modules_to_save")


class NeedsPeftError(Exception):
    """The adapter cannot be applied as the weights are read. The message names what it has that prevents it."""


class AdapterConfig(BaseModel):
    """The keys of peft's LoraConfig that decide what the merged model is, with peft's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] = {}
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    variant: str | None = None
    """No key of the file: the setting, if any, that makes the adapter more than a sum of low-rank products."""

    @field_validator("rank_pattern", "alpha_pattern", "target_modules")
    @classmethod
    def _compile_patterns(cls, value: Any) -> Any:
        try:
            for pattern in [value] if isinstance(value, str) else value if isinstance(value, dict) else ():
                re.compile(f"({pattern})")
        except re.error as error:
            raise ValueError(f"{error.pattern!r} is not a regular expression") from error
        return value

    @classmethod
    def read(cls, path: Path) -> Self:
        keys = {key: value for key, value in read_json_object(path).items() if value is not None}
        kind, init = keys.get("peft_type"), keys.get("init_lora_weights")
        if kind is None:
            raise InputError(f"{path} has no peft_type. Save the adapter again.")
        if _UNMERGEABLE_TYPES.search(str(kind)):
            raise InputError(f"{path} has peft_type {kind}, and no weights equal such an adapter. {LOAD_ADVICE}")
        if _UNREPEATABLE_INITS.match(str(init)):
            raise InputError(
                f"{path} has init_lora_weights {init!r}, so the adapter belongs to other weights than its base's. "
                "Save it with peft's path_initial_model_for_weight_conversion, which makes it a plain LoRA."
            )
        for key, reason in _UNMERGEABLE_KEYS.items():
            if keys.get(key):
                raise InputError(f"{path} sets {key}, which {reason}")
        known = cls.model_fields.keys() - {"variant"} | _HARMLESS_KEYS
        variants = [key for key in sorted(keys.keys() - known) if keys[key]]
        if kind != "LORA":
            keys, variants = {key: keys[key] for key in _KEYS_OF_EVERY_TYPE if key in keys}, [f"peft_type {kind}"]
        elif init not in _INITS_THAT_KEEP_THE_BASE:
            variants = [f"init_lora_weights {init}"]
        try:
            return cls.model_validate(keys | {"variant": next(iter(variants), None)})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{path} has a bad {first['loc'][0]} ({first['msg']}). Save the adapter again.") from None

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        """The factor of a module's low-rank product."""
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or re.fullmatch(self.target_modules, module) is not None
        return not self.target_modules or any(f".{module}".endswith(f".{each}") for each in self.target_modules)

    def targets_parameter(self, key: str) -> bool:
        return any(f".{key}".endswith(f".{each}") for each in self.target_parameters)

    def saves_a_copy(self, module: str) -> bool:
        """Whether peft trained a copy of this module, which shares its weights with no other."""
        return any(f"{each}." in f"{module}." for each in self.modules_to_save)


def _first_match(patterns: dict[str, T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
