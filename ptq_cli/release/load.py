"""A release as a torch module that computes with the dequantized weights."""

import os

import torch
from torch import Tensor, nn

from ptq_cli.arrays import to_torch
from ptq_cli.errors import InputError, listing
from ptq_cli.release.reader import Release, open_release


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, dtype: torch.dtype | None = None
) -> nn.Module:
    """Open a folder that ptq wrote, in any layout, as a module in eval mode.

    The weights go into `model` if one is given, and otherwise into the transformers model that config.json
    names. With neither, the result only holds the tensors, for its `state_dict()`. `dtype` defaults to the
    source's, or to that of `model`.
    """
    release = open_release(path)
    release.require_intact()
    config = release.checkpoint.config or {}
    wide = "F32" if dtype in (torch.float32, torch.float64) or model is not None else None
    state = {name: to_torch(release.weight(name, wide)) for name in release.manifest.tensors}
    if model is not None:
        _fill(model if dtype is None else model.to(dtype), state, release)
    elif "model_type" in config:
        model = _transformers_model(release, state, dtype)
    else:
        model = _holder(state) if dtype is None else _holder(state).to(dtype)
    return model.eval()


def _fill(model: nn.Module, state: dict[str, Tensor], release: Release) -> None:
    own = model.state_dict(keep_vars=True)
    filled = {id(own[name]) for name in state if name in own}
    problems = {
        "lacks": [name for name in state if name not in own],
        "also needs": [name for name in own if id(own[name]) not in filled],
        "has other shapes for": [name for name in state if name in own and own[name].shape != state[name].shape],
    }
    if any(problems.values()):
        details = "; it ".join(f"{verb} {listing(names)}" for verb, names in problems.items() if names)
        raise InputError(f"The model does not fit {release.checkpoint.folder}: it {details}.")
    model.load_state_dict(state, strict=False)


def _transformers_model(release: Release, state: dict[str, Tensor], dtype: torch.dtype | None) -> nn.Module:
    from ptq_cli.architecture import model_class, quietly

    folder = release.checkpoint.folder
    with quietly():
        try:
            cls, config = model_class(release.checkpoint.config or {})
        except InputError as error:
            raise InputError(f"Cannot build the model of {folder}: {error}. Pass your own as `model`.") from None
        model, report = cls.from_pretrained(
            None, config=config, state_dict=state, dtype=dtype or "auto", output_loading_info=True
        )
        if model.can_generate() and (folder / "generation_config.json").is_file():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{cls.__name__} needs tensors that {folder} lacks: {listing(missing)}.")
    assert isinstance(model, nn.Module)
    return model


def _holder(state: dict[str, Tensor]) -> nn.Module:
    root = nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            # Not add_module, which refuses names such as "keys" or "train".
            module = module._modules.setdefault(part, nn.Module()) or module
        module._buffers[leaf] = tensor
    return root
