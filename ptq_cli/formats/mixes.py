"""The names of llama.cpp's mixes of types, each with the type that most of its tensors have."""

from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.schemes import scheme_key

_SIZES = {"Q2_K": "S", "Q3_K": "SML", "Q4_K": "SM", "Q5_K": "SM"}
MIXES = {scheme_key(f"{name}_{size}"): BLOCK_TYPES[name] for name, sizes in _SIZES.items() for size in sizes}


def gguf_name(key: str) -> str:
    """How llama.cpp spells a type or a mix."""
    return key.upper().replace("-", "_")
