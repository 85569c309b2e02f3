"""Writing a release as a folder of ONNX graphs, laid out as sentence-transformers and optimum expect."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.checkpoint.shards import write_json
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request, Sample
from ptq_cli.models.architecture import empty_model, quietly
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.usage import encoder_class
from ptq_cli.release.config import plain_config
from ptq_cli.release.load import holding
from ptq_cli.release.reader import Release
from ptq_cli.targets.integers.matrix import embedding_bits
from ptq_cli.targets.onnx.check import Expected
from ptq_cli.targets.onnx.graphs import Graph, embedding_graph, graphs_of
from ptq_cli.targets.onnx.target import TARGET
from ptq_cli.targets.onnx.trace import traced, write_graph
from ptq_cli.targets.onnx.weights import OnnxWeights, onnx_weights

_EXAMPLES = 8


def export(
    release: Release,
    output: Path,
    progress: Progress,
    embeddings: str = "int8",
    unsigned: bool = True,
    model_factory: Factory | None = None,
    data: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Writes `output`/onnx/, with the release's own codes, once ONNX Runtime has given the release's outputs."""
    table_bits = embedding_bits(embeddings, "onnx")
    checkpoint, code = release.checkpoint, ModelCode.of(model_factory, trust_remote_code)
    TARGET.require(checkpoint, release.layers, bool(release.manifest.kv_cache))
    if not code.factory and "model_type" not in (checkpoint.config or {}):
        raise InputError(f"{checkpoint.name} has no config.json of transformers. Give --model-factory FILE.py:NAME.")
    if data is not None and not code.factory:
        raise InputError("--data shows the inputs of a --model-factory model. ptq knows those of this one.")
    for warning in _speed_warnings(release):
        progress.warn(warning)
    model = _with_plain_attention(holding(release, code.call_factory() if code.factory else None, torch.float32, code))
    reader = Reader(model, checkpoint.folder, code.trusts_remote)
    samples = load_dataset(Request(data, _EXAMPLES, None, 0), reader).samples if data else []
    weights = onnx_weights(release, model, table_bits, unsigned)
    graphs = _graphs(reader, checkpoint.folder, samples)
    advice = " --signed needs VNNI on x86: leave it out." * (release.quantizes_activations and not unsigned)
    (output / "onnx").mkdir()
    progress.start("Exporting", len(graphs))
    files = {}
    for graph in graphs:
        expected, file = Expected.of(model, release, graph), output / "onnx" / graph.file
        if floats := write_graph(model, graph, weights, list(expected.outputs), file):
            progress.warn(f"{listing(floats)} stay in float in {graph.file}: the model reads their values itself.")
        files[f"onnx/{graph.file}"] = {"sqnr_db": expected.check(file, graph, advice)}
        progress.advance(1)
    if config := plain_config(checkpoint.config):
        write_json(output / CONFIG, config)
    return {"bytes": sum(each.stat().st_size for each in (output / "onnx").iterdir()), "graphs": files}


def write_float_graphs(model: nn.Module, folder: Path, output: Path) -> None:
    """The graphs of the float model whose files are in `folder`, to compare speeds with."""
    (output / "onnx").mkdir()
    for graph in _graphs(Reader(_with_plain_attention(model), folder, False), folder, []):
        with torch.no_grad():
            outputs = list(graph.run(model, graph.checked))
        write_graph(model, graph, OnnxWeights(), outputs, output / "onnx" / graph.file)


def require_traceable(source: Checkpoint, code: ModelCode, samples: list[Sample]) -> None:
    """Traces the model without its weights, and raises InputError if that fails. One from a factory needs `samples`."""
    try:
        model = _with_plain_attention(empty_model(source, code))
    except InputError as error:
        raise InputError(f"--target onnx needs the model's code, but {error}. Give --model-factory.") from None
    model = model if code.factory else model.to("meta", torch.float32)
    if samples or not code.factory:
        for graph in _graphs(Reader(model, source.folder, code.trusts_remote), source.folder, samples):
            traced(model, graph, OnnxWeights())


def _graphs(reader: Reader, folder: Path, samples: list[Sample]) -> list[Graph]:
    embeds = reader.config is not None and encoder_class(folder) == "SentenceTransformer"
    return [embedding_graph(reader)] if embeds else graphs_of(reader, samples)


def _with_plain_attention(model: nn.Module) -> nn.Module:
    """torch's fused attention traces to more operators, which guard against rows that are all masked."""
    if choose := getattr(model, "set_attn_implementation", None):
        with quietly():
            choose("eager")
    return model


def _speed_warnings(release: Release) -> list[str]:
    inputs = [(layer, scheme) for layer in release.layers if (scheme := layer.scheme.activations)]
    is_per_token = any(not (scheme.needs_calibration or scheme.spans_batch) for _, scheme in inputs)
    lacks_ranges = any("convolution" in each.role.kind and scheme.needs_calibration for each, scheme in inputs)
    if is_per_token or (lacks_ranges and not release.manifest.output_ranges):
        return ["ONNX Runtime has no fused operators for this release's activations. Quantize with --target onnx."]
    return []
