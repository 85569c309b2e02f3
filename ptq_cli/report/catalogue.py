"""The document of `ptq methods`."""

from typing import Any

from ptq_cli.base.errors import InputError, suggest
from ptq_cli.formats.mixes import FLOATS, LADDER, MIXES, SHORT_MIXES, WIDE_MIXES, gguf_name
from ptq_cli.formats.schemes import SCHEMES, Scheme, named_scheme, scheme_key
from ptq_cli.recipe.files import shipped, shipped_name
from ptq_cli.scales.registry import STRATEGIES, describe_strategy


def catalogue() -> dict[str, Any]:
    files = shipped().items()
    return {
        "methods": {name: file.description for name, file in files if file.is_method},
        "schemes": _schemes(),
        "presets": {name: file.description for name, file in files if not file.is_method},
        "strategies": {name: describe_strategy(name)[0] for name in STRATEGIES},
    }


def entry(name: str) -> dict[str, Any]:
    """The YAML of one method, preset, scheme or strategy."""
    key = shipped_name(name)
    if file := shipped().get(key):
        return {"name": key, "kind": "method" if file.is_method else "preset", "yaml": file.text}
    if name in STRATEGIES:
        description, options = describe_strategy(name)
        keys = "".join(f"  {option}: {value}\n" for option, value in options.items())
        return {"name": name, "kind": "strategy", "yaml": f"# {description}\nscales:\n  strategy: {name}\n{keys}"}
    if key in (*_schemes(), "int8", "int4"):
        description = _schemes().get(key) or _describe(named_scheme(key))
        return {"name": key, "kind": "scheme", "yaml": f"# {description}\nscheme: {key}\n"}
    raise InputError(f"There is nothing called {name!r}. {suggest(key, [*shipped(), *_schemes(), *STRATEGIES])}")


def _schemes() -> dict[str, str]:
    mixes = {name: f"A GGUF file no larger than llama.cpp's {gguf_name(name)}." for name in MIXES}
    mixes |= {scheme_key(name): f"{usual}, with its embeddings and head in Q8_0." for name, usual in WIDE_MIXES.items()}
    for name, mix in SHORT_MIXES.items():
        mixes[name] = f"{_describe(SCHEMES[name])} For a whole file, llama.cpp's mix {mix}."
    mixes |= {name: f"A GGUF file with the weights as they are, in {gguf_name(name)}." for name in FLOATS}
    mixes[LADDER] = "The usual GGUF files for a model of this size, in one folder."
    return {name: _describe(scheme) for name, scheme in SCHEMES.items()} | mixes


def _describe(scheme: Scheme) -> str:
    if kind := scheme.block_type:
        return f"GGUF's {kind.name}: {kind.bits_per_weight:.3g} bits per weight, in blocks of {kind.size}."
    block = scheme.block
    extents = {"group": f"group of {block.columns}", "tile": f"{block.label} tile"}
    extent = extents.get(block.granularity, block.granularity)
    if scheme.is_weight_only_integer and block.granularity == "group":
        extent = "group of 128, 64 or 32"
    text = f"{scheme.element.name} weights per {extent}{scheme.scale_format.description}"
    if inputs := scheme.activations:
        text += f"; {'calibrated' if inputs.needs_calibration else 'dynamic'} {inputs.element.name} activations"
    return text + "."
