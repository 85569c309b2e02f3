"""The names of llama.cpp's mixes of types, each with the type that most of its tensors have."""

from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.formats.schemes import scheme_key

WIDE_MIXES = {"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"}
"""Publishers' names for a mix with its embeddings and head in Q8_0."""

_SIZES = {"Q2_K": "S", "Q3_K": "SML", "Q4_K": "SM", "Q5_K": "SM"}
_USUAL = {f"{name}_{size}": name for name, sizes in _SIZES.items() for size in sizes}
_USUAL |= {name: name[:4] for name in WIDE_MIXES} | {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
MIXES = {scheme_key(name): BLOCK_TYPES[usual] for name, usual in _USUAL.items()}
# As a rule's scheme these are types. For a whole file, llama.cpp takes each for a mix.
SHORT_MIXES = {"q2-k": "Q2_K", "q3-k": "Q3_K_M", "q4-k": "Q4_K_M", "q5-k": "Q5_K_M"}
SHORT_MIXES |= {scheme_key(name): name for name in CODEBOOKS}

BY_SIZE: tuple[str, ...] = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K", "IQ3_XXS")
BY_SIZE += ("IQ3_XS", "IQ3_S", "Q3_K_S", "IQ3_M", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M")
BY_SIZE += ("Q4_1", "Q5_0", "Q5_K_S", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0")
"""llama.cpp's names for whole files, from the one that is usually the smallest."""

FLOATS = ("bf16", "f16")
"""The names of a GGUF file in which nothing is quantized."""
NEED_DATA = ("iq1-s", "iq1-m", "iq2-xxs", "iq2-xs", "iq2-s", "iq2-m", "iq3-xxs")
"""The names that llama.cpp refuses without an importance matrix."""
LADDER = "ladder"
# Each size, and the fewest weights of a model for which people find it worth having.
_RUNGS = {"IQ1_M": 60e9, "IQ2_XXS": 25e9, "IQ2_XS": 12e9, "IQ2_M": 1e9, "Q2_K": 6e9, "IQ3_XXS": 6e9, "IQ3_M": 1e9}
_RUNGS |= {"Q3_K_M": 0, "Q3_K_L": 6e9, "IQ4_XS": 0, "Q4_K_S": 1e9, "Q4_K_M": 0, "Q5_K_S": 6e9, "Q5_K_M": 0}
_RUNGS |= {"Q6_K": 0, "Q8_0": 0}


def usual_ladder(weights: int, is_f16: bool) -> list[str]:
    """The schemes that people publish for a model with so many weights."""
    return [scheme_key(name) for name, fewest in _RUNGS.items() if weights >= fewest] + [FLOATS[is_f16]]


def is_mix(scheme: str | None, target: str | None) -> bool:
    """Whether a recipe's scheme names a mix of types, which stands for the size of llama.cpp's file."""
    return scheme in MIXES or (scheme in SHORT_MIXES and target == "gguf")


def gguf_name(key: str) -> str:
    """How llama.cpp spells a type or a mix."""
    return key.upper().replace("-", "_")


def file_name(key: str) -> str:
    """What a scheme stands for as a whole GGUF file."""
    return SHORT_MIXES.get(key) or gguf_name(key)


def next_size_up(name: str) -> str | None:
    """The file to try when one of that name loses too much."""
    name = WIDE_MIXES.get(name, name)
    larger = BY_SIZE[BY_SIZE.index(name) + 1 :] if name in BY_SIZE else ()
    # These are about as large as a neighbour, and lose more.
    return next(
        (each for each in larger if each not in ("Q2_K_S", "Q2_K", "Q3_K_S", "Q4_0", "Q4_1", "Q5_0", "Q5_1")), None
    )
