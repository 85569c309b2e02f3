"""What each tensor is in its model, and a guess at that from names and shapes alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import is_stack

Kind = Literal[
    "linear", "transposed linear", "convolution", "transposed convolution", "fused experts", "embedding",
    "head", "router", "norm", "bias", "integer", "dtype", "empty", "shared", "converted", "unused", "tower",
    "other", "token embedding", "token head", "uncalibrated",
]  # fmt: skip

TOKEN_TABLES: tuple[Kind, ...] = ("token embedding", "token head")
"""What an embedding and a head become in a plan that quantizes them. A tied pair counts as a head."""
OUTPUT_AXES: dict[Kind, int] = {"linear": 0, "transposed linear": 1, "convolution": 0, "transposed convolution": 1}
APART: tuple[Kind, ...] = (*TOKEN_TABLES, "uncalibrated")
"""The layers that no block's calibration sees. The last are rounded without data, as draft layers are."""
OUTPUT_AXES |= dict.fromkeys(APART, 0)
REASONS: dict[Kind, str] = {
    "embedding": "embedding",
    "head": "output head",
    "router": "expert router",
    "norm": "norm",
    "bias": "bias",
    "integer": "integer buffer",
    "dtype": "not fp32, fp16 or bf16",
    "empty": "empty tensor",
    "shared": "shared between layers",
    "converted": "transformers reshapes it on loading",
    "unused": "not loaded by the model's class",
    "tower": "vision or audio tower",
    "fused experts": "ignored",
    "other": "not a linear or convolution weight",
}

_EMBEDDING = re.compile(r"embed(?!der)|(^|[._])(emb|wte|wpe|shared|relative_attention_bias)([._]|$)", re.I)
_PROJECTION = re.compile(r"proj|linear|dense|fc\d*$|mlp", re.I)
_HEAD = re.compile(
    r"(.*\.)?((lm|v|value|reward|score|cls|classification|regression)_head|classifier|score|qa_outputs)(\..*)?"
    r"|(.*\.)?(embed_out|output_layer|vocab_projector|predictions\.decoder)"
    r"|(model\.|module\.)?(head(\..*)?|fc|output)"
)
_BLOCK = re.compile(r"(^|\.)(layers?|blocks?|h)\.\d+\.")
_ROUTER = re.compile(r"(.*\.)?(router(\.\w+)?|shared_expert_gate|(mlp|moe|\w+_moe|feed_forward|ffn)\.gate)")
_NORM = re.compile(r"norm|(^|[._])(ln|bn|gn)[\d_.]|(^|[._])(ln|bn|gn)$", re.I)
_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)")
_BASE_NAMES = {"model", "transformer", "backbone", "gpt_neox", "bert", "roberta", "deberta", "distilbert", "electra"}
_EXPERT = re.compile(r"(^|\.)experts\.")


@dataclass(frozen=True)
class Role:
    kind: Kind
    module: str
    """The name of its module once transformers has loaded the model."""


@dataclass(frozen=True)
class ModuleGraph:
    basis: Literal["family table", "meta device", "model factory", "names and shapes"]
    roles: dict[str, Role]
    unstored_linears: tuple[str, ...] = ("lm_head",)
    """Linear modules that a runtime builds with no weight of their own in the checkpoint."""
    tied: dict[str, str] = field(default_factory=dict)
    """Stored tensors that the model ties to another stored one."""
    unpackable: frozenset[str] = frozenset()
    """Modules that transformers fails to load when they have no `weight`."""
    base_prefix: str = ""
    """What a class with a head puts before the base model's module names."""
    stack_of: dict[str, str] = field(default_factory=dict)
    """For an expert's matrix, the 3-D tensor that holds it in the source."""
    unsplittable: frozenset[str] = frozenset()
    """Stacks of experts that transformers cannot load from separate matrices."""

    def has_unsplittable(self, names: Iterable[str]) -> bool:
        """Whether any of these matrices is an expert's that transformers would not load."""
        return any(self.stack_of.get(name) in self.unsplittable for name in names)


class ExpertPlace(NamedTuple):
    layer: str
    number: int
    leaf: str


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_expert(name: str) -> bool:
    return _EXPERT.search(name) is not None


def expert_place(name: str) -> ExpertPlace | None:
    match = re.fullmatch(r"((?:.*\.)?experts)\.(\d{1,6})\.(\w+)\.weight", name, re.S)
    return match and ExpertPlace(match[1], int(match[2]), match[3])


def is_named_like_a_head(module: str) -> bool:
    return _HEAD.fullmatch(module) is not None


def is_in_block(name: str) -> bool:
    return _BLOCK.search(name) is not None


def is_router(module: str, names: list[str]) -> bool:
    """Whether `module` routes tokens to experts. A `gate` with no experts beside it in `names` is a projection."""
    if not _ROUTER.fullmatch(module):
        return False
    beside = module.rpartition(".")[0] + ".experts."
    return not module.endswith(".gate") or any(name.startswith(beside) for name in names)


def evident_kind(tensor: StoredTensor) -> Kind | None:
    """The kind of a tensor that cannot be a layer's weight, whatever the model."""
    leaf = tensor.name.rpartition(".")[2]
    if tensor.dtype not in WEIGHT_DTYPES:
        return "integer" if tensor.dtype[0] in "IUB" else "dtype"
    if not tensor.size:
        return "empty"
    if leaf.endswith("bias") and len(tensor.shape) <= 2:
        return "bias"
    if len(tensor.shape) < 2:
        return "norm" if leaf in ("weight", "gamma") or _NORM.search(tensor.name) or "running" in leaf else "other"
    return "fused experts" if is_stack(tensor) else None


def guess_graph(tensors: dict[str, StoredTensor], ties_embeddings: bool, has_base_model: bool = False) -> ModuleGraph:
    """Guesses each role from names and shapes. With `has_base_model`, a layer outside the base model is a head."""
    names = list(tensors)
    bases = {name.partition(".")[0] for name in names if is_in_block(name)} if has_base_model else set()
    base = f"{bases.pop()}." if len(bases) == 1 and bases <= _BASE_NAMES else ""
    # A square layer cannot show its orientation, so GPT-2's follow their siblings.
    conv1d = [tensor for tensor in tensors.values() if _CONV1D.fullmatch(module_of(tensor.name))]
    uses_conv1d = any(_is_input_major(tensor, tensors) for tensor in conv1d if len(tensor.shape) == 2)

    def kind_of(tensor: StoredTensor) -> Kind:
        module = module_of(tensor.name)
        if not re.search(r"weight(_[ih]h(_l\d+(_reverse)?)?)?$", tensor.name):
            return "embedding" if _EMBEDDING.search(tensor.name) else "other"
        if _NORM.search(module.rpartition(".")[2]):
            return "norm"
        if is_named_like_a_head(module):
            return "head"
        if _EMBEDDING.search(module) and (len(tensor.shape) > 2 or not _PROJECTION.search(module)):
            return "embedding"
        if not module.startswith(base):
            return "head"
        if is_router(module, names):
            return "router"
        if len(tensor.shape) > 2:
            return "transposed convolution" if _is_input_major(tensor, tensors) else "convolution"
        transposed = _is_input_major(tensor, tensors) or (uses_conv1d and _CONV1D.fullmatch(module))
        return "transposed linear" if transposed else "linear"

    roles = {name: Role(evident_kind(t) or kind_of(t), module_of(name)) for name, t in tensors.items()}
    return ModuleGraph("names and shapes", roles, tied=tied_heads(tensors, roles) if ties_embeddings else {})


def tied_heads(tensors: dict[str, StoredTensor], roles: dict[str, Role]) -> dict[str, str]:
    head = tensors.get("lm_head.weight") or tensors.get("embed_out.weight")
    embeddings = (name for name, role in roles.items() if role.kind == "embedding")
    twin = next((name for name in embeddings if head and tensors[name].shape == head.shape), None)
    return {head.name: twin} if head and twin else {}


def _is_input_major(tensor: StoredTensor, tensors: dict[str, StoredTensor]) -> bool:
    first, second = tensor.shape[:2]
    module = module_of(tensor.name)
    if first != second and (bias := tensors.get(f"{module}.bias")) and bias.shape in ((first,), (second,)):
        return bias.shape == (second,)
    if len(tensor.shape) > 2:
        return re.search(r"deconv|conv_?tr", module, re.I) is not None
    return module.endswith(("c_attn", "c_fc")) and second > first
