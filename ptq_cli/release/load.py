"""A release as a torch module that computes with the dequantized weights."""

import os

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.errors import require_fit
from ptq_cli.models.code import ModelCode
from ptq_cli.release.reader import Release, open_release
from ptq_cli.release.simulate import attach_quantizers


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> nn.Module:
    """Open a folder that ptq wrote, in any layout, as a module in eval mode.

    The weights go into `model` if one is given, and otherwise into the transformers model that config.json
    names. Hooks quantize its activations and its cache wherever the release does. With neither a model nor a
    config, the result only holds the tensors, for its `state_dict()`. `dtype` defaults to the source's, or to
    that of `model`.
    """
    release = open_release(path)
    runs = model is not None or "model_type" in (release.checkpoint.config or {})
    model = holding(release, model, dtype, ModelCode(trusts_remote=trust_remote_code))
    if runs:
        # A module that is filled a second time must lose the first release's hooks.
        for handle in vars(model).pop("_ptq_hooks", ()):
            handle.remove()
        vars(model)["_ptq_hooks"] = attach_quantizers(model, release)
    return model


def holding(release: Release, model: nn.Module | None, dtype: torch.dtype | None, code: ModelCode) -> nn.Module:
    """`load`, without the hooks."""
    release.require_intact()
    wide = "F32" if dtype in (torch.float32, torch.float64) or model is not None else None
    state = {name: to_torch(release.weight(name, wide)) for name in release.slots}
    if model is not None:
        _fill(model if dtype is None else model.to(dtype), state, release)
    elif "model_type" in (release.checkpoint.config or {}):
        model = _transformers_model(release, state, dtype, code)
    else:
        return (_holder(state) if dtype is None else _holder(state).to(dtype)).eval()
    return model.eval()


def _fill(model: nn.Module, state: dict[str, Tensor], release: Release) -> None:
    own = model.state_dict(keep_vars=True)
    filled = {id(own[name]) for name in state if name in own}
    problems = {
        "lacks": [name for name in state if name not in own],
        "also needs": [name for name in own if id(own[name]) not in filled],
        "has other shapes for": [name for name in state if name in own and own[name].shape != state[name].shape],
    }
    require_fit("The model", release.checkpoint.folder, problems)
    model.load_state_dict(state, strict=False)


def _transformers_model(
    release: Release, state: dict[str, Tensor], dtype: torch.dtype | None, code: ModelCode
) -> nn.Module:
    from ptq_cli.models.architecture import quietly, whole_model  # a user's own module needs no transformers

    model, folder = whole_model(release.checkpoint, code, state, dtype), release.checkpoint.folder
    if model.can_generate() and (folder / "generation_config.json").is_file():
        with quietly():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    assert isinstance(model, nn.Module)
    return model


def _holder(state: dict[str, Tensor]) -> nn.Module:
    """A module with no forward pass, whose `state_dict()` is `state`."""
    root = nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            # Not add_module, which refuses names such as "keys" or "train".
            module = module._modules.setdefault(part, nn.Module()) or module
        module._buffers[leaf] = tensor
    return root
