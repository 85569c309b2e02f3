"""vLLM's and SGLang's own code for matching modules with a config, as the judge of what ptq wrote.

Their packages need a GPU to import, so single definitions are run from the sources that .ci/runtimes unpacks.
"""

import __future__

import ast
import dataclasses
import functools
import os
import re
import types
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "build" / "runtimes"
needs_runtimes = pytest.mark.skipif(
    not SOURCES.exists() and os.environ.get("CI") != "true", reason="needs the sources that .ci/runtimes unpacks"
)

_ROOTS = {"vllm": SOURCES / "vllm/model_executor", "sglang": SOURCES / "sglang/srt"}
_MATCHING = "layers/quantization/compressed_tensors/utils.py"
_CONFIG = "layers/quantization/compressed_tensors/compressed_tensors.py"
# For each file, the classes and constants that are needed beside its functions.
_FILES = {
    "vllm": {"layers/quantization/utils/config_utils.py": (), "models/utils.py": ("WeightsMapper",)},
    "sglang": {
        "layers/quantization/utils.py": ("_FALLBACK_FUSED_SHARDS",),
        "model_loader/auto_loader.py": ("WeightsMapper",),
        "layers/quantization/compressed_tensors/schemes/compressed_tensors_wNa16.py": (
            "MARLIN_TILE_N",
            "MARLIN_GEMM_THREAD_K",
            "MARLIN_GEMM_THREAD_N",
        ),
    },
}


@functools.cache
def _statements(runtime, file):
    return ast.parse((_ROOTS[runtime] / file).read_text()).body


def _name(node):
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    return getattr(node, "name", None) or getattr(targets[0], "id", None)


def _run(statements, scope):
    exec(compile(ast.Module(statements, []), "runtime", "exec", __future__.annotations.compiler_flag), scope)


def _members(runtime, file, name):
    return next(node for node in _statements(runtime, file) if _name(node) == name).body


@functools.cache
def definitions(runtime):
    """The runtime's functions by name, the methods of its config class among them."""
    scope = {"__name__": __name__, "re": re, "MappingProxyType": types.MappingProxyType}
    scope |= {name: getattr(dataclasses, name) for name in ("dataclass", "field", "replace")}
    for file, needed in (_FILES[runtime] | {_MATCHING: (), _CONFIG: ()}).items():
        for node in _statements(runtime, file):
            is_plain_function = isinstance(node, ast.FunctionDef) and not node.decorator_list
            if _name(node) in needed or (is_plain_function and not _has_computed_defaults(node)):
                _run([node], scope)
    methods = ("get_scheme_dict", "apply_vllm_mapper", "apply_weight_name_mapper")
    _run([node for node in _members(runtime, _CONFIG, "CompressedTensorsConfig") if _name(node) in methods], scope)
    return scope


def _has_computed_defaults(function):
    defaults = [each for each in (*function.args.defaults, *function.args.kw_defaults) if each]
    return any(isinstance(each, (ast.Name, ast.Attribute)) for each in defaults)


@functools.cache
def class_attribute(runtime, model_class, attribute):
    """From a class given as `file:Class`. None if the class itself does not set it."""
    file, name = model_class.split(":")
    scope = dict(definitions(runtime))
    inner = name.replace("ForCausalLM", "Model")  # whose attribute it may take over
    if inner != name and inner in map(_name, _statements(runtime, f"models/{file}.py")):
        scope[inner] = types.SimpleNamespace(**{attribute: class_attribute(runtime, f"{file}:{inner}", attribute)})
    _run([node for node in _members(runtime, f"models/{file}.py", name) if _name(node) == attribute], scope)
    return scope.get(attribute)


class ColumnParallelLinear:
    """The runtimes look only at the name of a module's class."""


def bits_found(runtime, model_class, section, modules):
    """The bits of the weights that the runtime would build for each module; None for float."""
    code = definitions(runtime)
    config = types.SimpleNamespace(
        target_scheme_map={name: group for group in section["config_groups"].values() for name in group["targets"]},
        ignore=section["ignore"],
        packed_modules_mapping=class_attribute(runtime, model_class, "packed_modules_mapping") or {},
        sparsity_scheme_map={},
        sparsity_ignore_list=[],
        kv_cache_scheme=None,
    )
    config._loaded_scheme_key = lambda target: config.target_scheme_map[target]["weights"]
    if mapper := class_attribute(runtime, model_class, f"hf_to_{runtime}_mapper"):
        if runtime == "vllm":
            code["apply_vllm_mapper"](config, mapper.get_rename_mapper())
        else:
            code["apply_weight_name_mapper"](config, mapper)
    groups = {name: code["get_scheme_dict"](config, ColumnParallelLinear(), name) for name in modules}
    return {name: group and group["weights"]["num_bits"] for name, group in groups.items()}
