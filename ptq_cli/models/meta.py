"""Finding the module graph of an unlisted model by building it on the meta device."""

import re
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import unstacked
from ptq_cli.models.architecture import empty_model, key_renamer, quietly
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import (
    OUTPUT_AXES,
    Kind,
    ModuleGraph,
    Role,
    evident_kind,
    is_expert,
    is_in_block,
    is_named_like_a_head,
    is_router,
    module_of,
)
from ptq_cli.models.matrices import CONVOLUTIONS
from ptq_cli.models.streamed import StreamedModel, weights_of

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def ask_transformers(checkpoint: Checkpoint, code: ModelCode) -> ModuleGraph:
    """The module graph of the model that transformers builds. Raises InputError, with half a sentence, if it can't."""
    model = empty_model(checkpoint, code)
    graph = _ask(model, checkpoint.tensors)
    unused = sum(checkpoint.tensors[name].size for name, role in graph.roles.items() if role.kind == "unused")
    if 2 * unused > sum(tensor.size for tensor in checkpoint.tensors.values()):
        raise InputError(f"most tensors are not {type(model).__name__}'s")
    return replace(
        graph,
        unsplittable=_unsplittable(model, checkpoint),
        unpackable=_needing_weight(model),
        base_prefix=getattr(model, "base_model_prefix", ""),
    )


def ask_factory(checkpoint: Checkpoint, code: ModelCode) -> ModuleGraph:
    model = StreamedModel(checkpoint, code, weights_of(checkpoint)).model  # which checks that the tensors fit
    return replace(_ask(model, checkpoint.tensors), basis="model factory", tied={})


def _ask(model: nn.Module, tensors: dict[str, StoredTensor]) -> ModuleGraph:
    state, rename = model.state_dict(), key_renamer(model)
    loaded = {name: rename(name) for name in tensors}
    keys = {key: name for name, (key, _) in loaded.items() if key in state}
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    unique = dict(model.named_parameters())
    copies = {key: p for key, p in model.named_parameters(remove_duplicate=False) if key not in unique}
    shared = {*ties, *ties.values(), *copies, *(key for key, p in unique.items() if p in set(copies.values()))}
    names = list(tensors)

    def role_of(tensor: StoredTensor) -> Role:
        key, is_reshaped = loaded[tensor.name]
        if (evident := evident_kind(tensor)) and (evident != "fused experts" or key in state):
            return Role(evident, module_of(key))
        if key not in state:
            return Role("unused", module_of(key))
        if is_reshaped or state[key].shape != tensor.shape:
            is_expert_matrix = is_expert(tensor.name) and tensor.name.endswith(".weight")
            return Role("linear" if is_expert_matrix else "converted", module_of(tensor.name))
        kind = "router" if is_router(module_of(tensor.name), names) else _kind(model, key)
        return Role("shared" if kind in OUTPUT_AXES and key in shared else kind, module_of(key))

    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    roles = {name: role_of(tensor) for name, tensor in tensors.items()}
    stored = {role.module for name, role in roles.items() if role.kind != "converted" and name.endswith(".weight")}
    return ModuleGraph(
        "meta device",
        roles,
        unstored_linears=tuple(name for name in linears if name not in stored),
        tied={keys[copy]: keys[origin] for copy, origin in ties.items() if copy in keys and origin in keys},
    )


def _kind(model: nn.Module, key: str) -> Kind:
    path, _, leaf = key.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if leaf != "weight" or isinstance(model.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention):
        return "other"
    if not isinstance(module, (nn.Linear, Conv1D, *CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS)):
        return "router" if re.search("router|gate", type(module).__name__, re.I) else "other"
    if _is_head(model, path, module):
        return "head"
    if isinstance(module, CONVOLUTIONS):
        return "embedding" if re.search(r"patch_embed|patch_embeddings", path) else "convolution"
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return "transposed convolution" if module.groups == 1 else "other"
    return "transposed linear" if isinstance(module, Conv1D) else "linear"


def _is_head(model: nn.Module, path: str, module: nn.Module) -> bool:
    if not isinstance(model, PreTrainedModel):
        return is_named_like_a_head(path)
    if model.base_model is not model and all(module is not inner for inner in model.base_model.modules()):
        # Some models keep a whole decoder beside the base model, and its layers are numbered.
        return not is_in_block(path)
    is_named_so = not is_in_block(path) and re.search(r"(^|\.)((lm|ctc)_head|classifier|score)($|\.)", path)
    return module is model.get_output_embeddings() or bool(is_named_so)


def _unsplittable(model: nn.Module, checkpoint: Checkpoint) -> frozenset[str]:
    state, rename = model.state_dict(), key_renamer(model)
    stacks, modules = unstacked(checkpoint, checkpoint.tensors).stacks, dict(model.named_modules())
    unloaded = (name for name, stack in stacks.items() if rename(stack.parts[0])[0] not in state)
    owners = {name: modules.get(rename(name)[0].rpartition(".")[0]) for name in unloaded}
    # For a quantized model, transformers replaces some modules of experts by a list of separate ones.
    patches: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    replaced = {name for name, patch in patches.items() if "compressed-tensors" in patch["quantization_methods"]}
    return frozenset(name for name, owner in owners.items() if type(owner).__name__ not in replaced)


def _needing_weight(model: nn.Module) -> frozenset[str]:
    """The linear layers that cannot be packed, since transformers' initialization reads their `weight` on loading."""
    paths = {module: path for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    weights = {module: module._parameters.pop("weight") for module in paths}

    def initialize(module: nn.Module, owner: Any) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        try:
            owner._init_weights(module)
        except Exception as error:
            lacking = error.obj if isinstance(error, AttributeError) and error.name == "weight" else None
            if lacking in weights:
                lacking._parameters["weight"] = weights.pop(lacking)
                return initialize(module, owner)
        for child in module.children():
            initialize(child, owner)
        return None

    with quietly():
        initialize(model, model)
    return frozenset(path for module, path in paths.items() if module not in weights)
