"""What a compressed-tensors `quantization_config` declares, whichever tool wrote it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ptq_cli.base.errors import InputError
from ptq_cli.base.validation import explain
from ptq_cli.formats.elements import E2M1, E4M3, ElementFormat, IntFormat
from ptq_cli.formats.scale_formats import E8m0Scales, Fp8Scales, ScaleFormat
from ptq_cli.formats.schemes import CHANNEL, FLOAT_SCALES, SCHEMES, TENSOR, Activations, Block, Scheme, ZeroPoints

# transformers would invent or misread experts that it cannot load. It checks this status, which servers never read.
SERVED_ONLY = "compressed for vLLM, SGLang or ptq_cli.load"
_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")


class _Keys(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, defer_build=True)


class Arguments(_Keys):
    num_bits: int = Field(8, ge=2, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    scale_dtype: str | None = None
    zp_dtype: str | None = None

    @property
    def element(self) -> ElementFormat:
        return IntFormat(self.num_bits) if self.type == "int" else E2M1 if self.num_bits == 4 else E4M3

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return Block(*self.block_structure)
        if self.strategy in ("group", "tensor_group", None) and self.group_size and self.group_size > 0:
            return Block(1, self.group_size)
        return CHANNEL if self.strategy in ("channel", "token") or self.group_size == -1 else TENSOR

    @property
    def storage(self) -> ScaleFormat:
        if self.strategy == "tensor_group":
            return Fp8Scales()
        return E8m0Scales() if "uint8" in str(self.scale_dtype) else FLOAT_SCALES


class InputArguments(Arguments):
    dynamic: bool | Literal["local"] = False


class Group(_Keys):
    targets: list[str]
    format: str | None = None
    weights: Arguments | None = None
    input_activations: InputArguments | None = None

    def scheme(self) -> Scheme | None:
        if (weights := self.weights) is None:
            return None
        inputs, activations = self.input_activations, None
        if inputs:
            # A scale that is computed at run time is stored no more for a tensor than for a token.
            block = CHANNEL if inputs.dynamic is True and inputs.block == TENSOR else inputs.block
            activations = Activations(inputs.element, block, inputs.storage, not inputs.symmetric)
        kind: ZeroPoints = "none" if weights.symmetric else "real" if "float" in str(weights.zp_dtype) else "integer"
        plain = activations and replace(activations, asymmetric=False)
        alike = (
            name
            for name, known in SCHEMES.items()
            if not known.block_type
            and (known.element, known.scale_format, known.activations) == (weights.element, weights.storage, plain)
        )
        unnamed = f"{'w' if weights.type == 'int' else 'fp'}{weights.num_bits}a{inputs.num_bits if inputs else 16}"
        return Scheme(next(alike, unnamed), weights.element, weights.block, weights.storage, kind, activations)


class Declared(_Keys):
    quant_method: Literal["compressed-tensors"]
    quantization_status: str | None = None
    format: str | None = None
    config_groups: dict[str, Group] = {}
    ignore: list[str] | None = None
    kv_cache_scheme: Arguments | None = None
    transform_config: dict[str, Any] | None = None

    @classmethod
    def of(cls, config: dict[str, Any] | None) -> "Declared":
        if not isinstance(section := (config or {}).get("quantization_config"), dict):
            raise InputError("config.json is missing, or has no quantization_config.")
        try:
            declared = cls.model_validate(section)
            for group in declared.config_groups.values():
                for target in (*group.targets, *(declared.ignore or ())):
                    re.compile(target[3:] if target.startswith("re:") else "")
        except ValidationError as error:
            raise InputError(f"In config.json, {explain(error, cls, ['quantization_config'])}") from None
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"config.json has a target that is no valid regex: {error}.") from None
        return declared

    def packs(self, group: Group) -> bool:
        return (group.format or self.format) in _PACKED

    @property
    def has_online_transforms(self) -> bool:
        return re.search(r"'location': '(input|output|k_cache|q_attn)'", str(self.transform_config)) is not None


class Targets:
    """Finds a module's group as compressed-tensors does: by exact name, then by regex, then by class."""

    def __init__(self, declared: Declared) -> None:
        self._groups = {target: group for group in declared.config_groups.values() for target in group.targets}
        self._ignored = set(declared.ignore or ())
        self._target_regexes = sorted(each for each in self._groups if each.startswith("re:"))
        self._ignore_regexes = sorted(each for each in self._ignored if each.startswith("re:"))

    def ignores(self, names: Sequence[str], kind: str | None) -> bool:
        return not self._ignored.isdisjoint([*names, kind]) or _first_match(self._ignore_regexes, names) is not None

    def group_of(self, names: Sequence[str], kind: str | None) -> Group | None:
        """The config group of a module with these names, whose class is called `kind`."""
        exact = next((name for name in names if name in self._groups), None)
        return self._groups.get(exact or _first_match(self._target_regexes, names) or kind or "")


def _first_match(patterns: list[str], names: Sequence[str]) -> str | None:
    return next((pattern for pattern in patterns if any(re.match(pattern[3:], name) for name in names)), None)
