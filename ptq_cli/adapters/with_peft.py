"""Having peft merge an adapter that ptq cannot apply as it reads. That takes the whole model in memory."""

import dataclasses
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import nn

from ptq_cli.adapters.config import LOAD_ADVICE, MERGE_ADVICE
from ptq_cli.base.arrays import to_torch
from ptq_cli.base.devices import free_memory
from ptq_cli.base.errors import InputError, MachineError, PtqError, first_line, is_device_failure, require_fit
from ptq_cli.base.scratch import Scratch
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, Checkpoint, read_checkpoint, read_json_object
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.models.architecture import is_optional, key_renamer, model_class, quietly, whole_model
from ptq_cli.models.code import ModelCode


def merged_by_peft(base: Checkpoint, folder: Path, tensors: dict[str, StoredTensor], cause: str) -> Checkpoint:
    """`base` with the adapter in `folder` merged into a temporary copy. `cause` is the feature that calls for it."""
    size, scratch = sum(tensor.nbytes for tensor in base.tensors.values()), Scratch()
    try:
        # Loading draws random numbers, which must touch neither the result nor the caller's generator.
        with quietly(), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            config = _read_config(folder)
            if size > (free := free_memory()):
                raise MachineError(
                    f"An adapter with {cause} is merged in memory. That takes {format_size(size)}, and "
                    f"{format_size(free)} is free. Merge it with peft on a larger machine, and give the saved model."
                )
            model, invented = _load(base)
            _merge(model, config, folder, tensors)
            _tie_what_is_equal(model, base.name)
            state = {key: tensor for key, tensor in model.state_dict().items() if key not in invented}
            _save(model, state, scratch.folder)
    except Exception as error:
        if isinstance(error, PtqError) or is_device_failure(error):
            raise
        raise InputError(
            f"peft cannot merge {folder} into {base.name} ({first_line(error)[:300]}). Check that this is its base. "
            f"If it is: {LOAD_ADVICE}"
        ) from error
    saved = read_checkpoint(scratch.folder, base.name, base.name)
    absorbed = {name: (each, "not in the model that peft merged") for name, each in base.tensors.items()}
    absorbed |= {name: (each, "part of the adapter, merged") for name, each in tensors.items()}
    note = f"The adapter has {cause}, so peft merged it in memory. Errors are measured against the merged model."
    return dataclasses.replace(
        base,
        tensors=saved.tensors,
        config=saved.config,
        absorbed={name: each for name, each in (base.absorbed | absorbed).items() if name not in saved.tensors},
        notes=(*base.notes, note),
        scratch=scratch,
    )


def _read_config(folder: Path) -> Any:
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    known = {field.name for field in dataclasses.fields(config)} | vars(config).keys()
    for key, value in read_json_object(folder / ADAPTER_CONFIG).items():
        if value and key not in known:  # peft would go on without it
            raise InputError(
                f"{folder / ADAPTER_CONFIG} sets {key}, which peft {peft.__version__} does not know. Upgrade peft."
            )
    config.megatron_config = None  # with it, peft imports whatever module the file names
    return config


def _load(base: Checkpoint) -> tuple[Any, set[str]]:
    """The model, and the keys of the optional tensors that the base lacks, which hold random values."""
    try:
        model_class(base, ModelCode())
    except InputError:
        raise InputError(f"transformers has no class for {base.name}, the adapter's base. {MERGE_ADVICE}") from None
    state = {name: to_torch(tensor.read()) for name, tensor in base.tensors.items()}
    model = whole_model(base, ModelCode(), state, max(state.values(), key=torch.numel).dtype)
    rename = key_renamer(model)
    return model, set(filter(is_optional, model.state_dict())) - {rename(name)[0] for name in base.tensors}


def _merge(model: Any, config: Any, folder: Path, tensors: dict[str, StoredTensor]) -> None:
    # An embedding model is trained without its base's head.
    outermost = {name.removeprefix("base_model.model.").partition(".")[0] for name in tensors}
    host = model.base_model if outermost <= dict(model.base_model.named_children()).keys() else model
    tuned = peft.PeftModel.from_pretrained(host, str(folder), config=config, torch_device="cpu")
    report = tuned.load_adapter(str(folder), "default", torch_device="cpu")  # only this call says what did not fit
    used = [tensor for name, tensor in tensors.items() if name not in report.unexpected_keys]
    # A tied layer's tensors may be saved twice.
    unused = [key for key in report.unexpected_keys if key not in tensors or not any(map(tensors[key].equals, used))]
    require_fit("The adapter's config", folder, {"has no place for": unused})
    _unshare(model)
    tuned.merge_and_unload()


def _unshare(model: nn.Module) -> None:
    """Gives tied and replicated layers their own weights. peft would add each one's update to all of them."""
    seen: set[int] = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.data_ptr() in seen:
                setattr(module, name, nn.Parameter(parameter.clone(), requires_grad=False))
            seen.add(parameter.data_ptr())


def _tie_what_is_equal(model: Any, name: str) -> None:
    ties, state = dict(model.all_tied_weights_keys), model.state_dict()
    parted = [pair for pair in ties.items() if not torch.equal(state[pair[0]], state[pair[1]])]
    if parted and (len(set(ties.values())) < len(ties) or model.config.is_encoder_decoder):
        raise InputError(
            f"The adapter makes {' and '.join(parted[0])} differ, and {name} cannot hold them apart. {LOAD_ADVICE}"
        )
    if ties:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = not parted
    if ties and not parted:
        model.tie_weights()


def _save(model: Any, state: dict[str, torch.Tensor], folder: Path) -> None:
    try:
        model.save_pretrained(folder, state_dict=state)
    except (OSError, SafetensorError) as error:
        raise MachineError(
            f"Cannot write the merged model to {folder} ({first_line(error)}). Set TMPDIR to a larger disk."
        ) from error
