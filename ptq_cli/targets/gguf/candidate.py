"""A GGUF file as weights for its source's architecture, which is what `ptq eval` measures."""

from torch.utils.hooks import RemovableHandle

from ptq_cli.base.arrays import to_torch
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.evaluation.candidates import Candidate
from ptq_cli.evaluation.tables import Table
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, Weights
from ptq_cli.targets.gguf.pair import GgufPair
from ptq_cli.targets.gguf.release import open_gguf


def gguf_candidate(path: str, source: Checkpoint, code: ModelCode, template: str | None) -> Candidate:
    release = open_gguf(path)
    release.require_intact()
    pair = GgufPair(release.file, source, code, template)
    pair.require_readable()
    source = pair.source
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    weights = Weights(shapes, lambda name: to_torch(pair.weight(name)), source.stacks)

    def finish(stream: StreamedModel) -> list[RemovableHandle]:
        if pair.is_untied:
            head = stream.model.get_output_embeddings()  # type: ignore[operator]
            head.weight = Table.of(lambda: to_torch(pair.head()), head.weight.shape, stream.device)
        return []

    layers = {name: pair.graph.roles[name].module for name in pair.quantized}
    return Candidate(source, source, weights, release.manifest, layers, finish)
