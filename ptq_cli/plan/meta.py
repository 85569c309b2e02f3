"""Asking transformers, on the meta device, what the tensors of an unfamiliar model are."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ptq_cli.architecture import empty_model, key_renamer, quietly
from ptq_cli.errors import InputError
from ptq_cli.plan.roles import OUTPUT_AXES, Anatomy, Kind, Role, evident_kind, is_expert, is_router, module_of
from ptq_cli.source.header import StoredTensor

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def ask_transformers(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Anatomy:
    """Raises InputError, with half a sentence, where transformers cannot say."""
    model = empty_model(config)
    state, rename = model.state_dict(), key_renamer(model)
    loaded = {name: rename(name) for name in tensors}
    keys = {key: name for name, (key, _) in loaded.items() if key in state}
    if 2 * sum(tensors[name].size for name, (key, _) in loaded.items() if key in state) < sum(
        tensor.size for tensor in tensors.values()
    ):
        raise InputError(f"most tensors are not {type(model).__name__}'s")
    ties = model.all_tied_weights_keys or {}
    shared, names = {*ties, *ties.values()}, list(tensors)

    def role_of(tensor: StoredTensor) -> Role:
        key, is_reshaped = loaded[tensor.name]
        if kind := evident_kind(tensor):
            return Role(kind, module_of(key))
        if key not in state:
            return Role("unused", module_of(key))
        if is_reshaped or state[key].shape != tensor.shape:
            is_expert_matrix = is_expert(tensor.name) and tensor.name.endswith(".weight")
            return Role("linear" if is_expert_matrix else "converted", module_of(tensor.name))
        kind = "router" if is_router(module_of(tensor.name), names) else _kind(model, key)
        return Role("shared" if kind in OUTPUT_AXES and key in shared else kind, module_of(key))

    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return Anatomy(
        "meta device",
        {name: role_of(tensor) for name, tensor in tensors.items()},
        unstored_linears=tuple(name for name in linears if f"{name}.weight" not in keys),
        tied={keys[copy]: keys[origin] for copy, origin in ties.items() if copy in keys and origin in keys},
        loads_packed=_survives_without_weights(model),
    )


def _kind(model: PreTrainedModel, key: str) -> Kind:
    path, _, leaf = key.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if leaf != "weight" or isinstance(model.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention):
        return "other"
    if not isinstance(module, (nn.Linear, Conv1D, *_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS)):
        return "router" if re.search("router|gate", type(module).__name__, re.I) else "other"
    if _is_head(model, path, module):
        return "head"
    if isinstance(module, _CONVOLUTIONS):
        return "embedding" if re.search(r"patch_embed|patch_embeddings", path) else "convolution"
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return "transposed convolution" if module.groups == 1 else "other"
    return "transposed linear" if isinstance(module, Conv1D) else "linear"


def _is_head(model: PreTrainedModel, path: str, module: nn.Module) -> bool:
    if model.base_model is not model and all(module is not inner for inner in model.base_model.modules()):
        # Some models keep a whole decoder beside the base model, and its layers are numbered.
        return re.search(r"(layers?|blocks?|h)\.\d+\.", path) is None
    return module is model.get_output_embeddings() or path.rpartition(".")[2] in ("lm_head", "classifier")


def _survives_without_weights(model: PreTrainedModel) -> bool:
    """A packed layer has no `weight`, and some models' initialization reaches for their children's."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            del module.weight
    try:
        with quietly():
            for module in model.modules():
                if not isinstance(module, nn.Linear):
                    model._init_weights(module)
    except Exception as error:
        return not (isinstance(error, AttributeError) and "'weight'" in str(error))
    return True
