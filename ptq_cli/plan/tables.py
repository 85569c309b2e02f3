"""Planning for the tables with a row for each token: the embeddings and the head."""

from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.graph import Kind, ModuleGraph


def equal_ties(source: Checkpoint, graph: ModuleGraph) -> dict[str, str]:
    """Each tied tensor that equals its original, with the original's name. It reads both."""
    return {copy: name for copy, name in graph.tied.items() if source.tensors[copy].equals(source.tensors[name])}


def with_kinds(graph: ModuleGraph, kinds: dict[str, Kind]) -> ModuleGraph:
    return replace(graph, roles=graph.roles | {name: replace(graph.roles[name], kind=kinds[name]) for name in kinds})


def with_head_quantized(source: Checkpoint, graph: ModuleGraph) -> ModuleGraph:
    """The graph in which a language model's head is a layer. Raises InputError unless it has one of its own."""
    by_kind = {kind: [n for n, role in graph.roles.items() if role.kind == kind] for kind in ("head", "embedding")}
    vocabularies = {source.tensors[name].shape[0] for name in by_kind["embedding"]}
    shapes = {name: source.tensors[name].shape for name in by_kind["head"] if name not in graph.tied}
    if not (heads := [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] in vocabularies]):
        raise InputError(
            f"{source.name} has no language-model head of its own to quantize. Runtimes cannot load a tied one "
            "quantized, except from GGUF. Remove --quantize-head."
        )
    modules = {graph.roles[name].module for name in heads}
    unstored = tuple(module for module in graph.unstored_linears if module not in modules)
    return with_kinds(replace(graph, unstored_linears=unstored), dict.fromkeys(heads, "token head"))
