"""Finding out what a checkpoint's tensors are, and refusing the checkpoints that ptq cannot take."""

import re

from ptq_cli.errors import InputError, listing
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.families import known_anatomy
from ptq_cli.plan.roles import Anatomy, guess_anatomy
from ptq_cli.source.checkpoint import Checkpoint

_QUANTIZED_NAME = re.compile(
    r"(^|\.)(weight_packed|weight_scale(_inv|_2)?|qweight|qzeros|SCB|weight\.absmax|\w+_proj_(blocks|scales))$"
)


def find_anatomy(checkpoint: Checkpoint, code: ModelCode, notes: list[str]) -> Anatomy:
    _refuse_quantized(checkpoint)
    anatomy = roles_in(checkpoint, code, notes)
    if fused := [name for name, role in anatomy.roles.items() if role.kind == "fused experts"]:
        raise InputError(
            f"{checkpoint.name} stores its experts as fused 3-D tensors ({listing(fused)}), which ptq cannot "
            "quantize. Give a checkpoint with one matrix per expert."
        )
    return anatomy


def roles_in(checkpoint: Checkpoint, code: ModelCode, notes: list[str]) -> Anatomy:
    """From names, shapes and the config. No tensor is read."""
    config = checkpoint.config or {}
    if code.factory:
        from ptq_cli.plan.meta import ask_factory

        return ask_factory(checkpoint, code)
    if not code.trusts_remote and (anatomy := known_anatomy(config, checkpoint.tensors)):
        return anatomy
    if "model_type" in config:
        from ptq_cli.plan.meta import ask_transformers

        try:
            return ask_transformers(checkpoint, code)
        except InputError as error:
            notes.append(f"Layers are told apart by name and shape, because {error}.")
    return guess_anatomy(checkpoint.tensors, ties_embeddings=config.get("tie_word_embeddings") is True)


def _refuse_quantized(checkpoint: Checkpoint) -> None:
    config = checkpoint.config or {}
    inner = config.get("text_config")
    sections = (config, inner if isinstance(inner, dict) else {})
    keys = ("quantization_config", "compression_config", "quantization")
    signs = [f"config.json has {key}" for section in sections for key in keys if section.get(key)]
    for name, tensor in checkpoint.tensors.items():
        is_coded_matrix = tensor.dtype.startswith(("F8", "I", "U")) and len(tensor.shape) > 1
        if _QUANTIZED_NAME.search(name) or (is_coded_matrix and name.endswith("weight")):
            signs.append(f"it holds {name} as {tensor.dtype}")
    if signs:
        raise InputError(
            f"{checkpoint.name} is already quantized: {' and '.join(signs[:2])}. Give its fp32, fp16 or bf16 original."
        )
