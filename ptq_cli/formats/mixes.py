"""The names of llama.cpp's mixes of types, each with the type that most of its tensors have."""

from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.schemes import scheme_key

_SIZES = {"Q2_K": "S", "Q3_K": "SML", "Q4_K": "SM", "Q5_K": "SM"}
MIXES = {scheme_key(f"{name}_{size}"): BLOCK_TYPES[name] for name, sizes in _SIZES.items() for size in sizes}
# As a rule's scheme these are types. For a whole file, llama.cpp takes each for a mix.
SHORT_MIXES = {"q2-k": "Q2_K", "q3-k": "Q3_K_M", "q4-k": "Q4_K_M", "q5-k": "Q5_K_M"}


def is_mix(scheme: str | None, target: str | None) -> bool:
    """Whether a recipe's scheme names a mix of K-quants, which stands for the size of llama.cpp's file."""
    return scheme in MIXES or (scheme in SHORT_MIXES and target == "gguf")


def gguf_name(key: str) -> str:
    """How llama.cpp spells a type or a mix."""
    return key.upper().replace("-", "_")
