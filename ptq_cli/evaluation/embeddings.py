"""How far an embedding model's vectors moved, and whether each kept its nearest neighbours."""

from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.base.errors import InputError
from ptq_cli.data.reader import Reader
from ptq_cli.models.outputs import main_output
from ptq_cli.models.pooling import Embedder
from ptq_cli.release.figures import figure

_NEIGHBOURS, _SAMPLES_PER_NEIGHBOUR = 10, 4
_QUERIES_AT_ONCE = 1024


class EmbeddingChanges:
    """Has no figures for a model that is not sentence-transformers'."""

    def __init__(self, reader: Reader) -> None:
        self._pairs: list[Tensor] = []
        self.notes: list[str] = []
        try:
            self._embedder = Embedder.of(reader.folder)
        except InputError as error:
            self._embedder, self.notes = None, [f"Only hidden states were compared, not embeddings. {error}"]

    def add(self, outputs: list[Any]) -> Tensor | None:
        """Takes what the original and the quantized model returned for a batch, and gives both embeddings."""
        if self._embedder and all(hasattr(each, "last_hidden_state") for each in outputs):
            self._pairs.append(torch.stack([self._embedder(main_output(each)).cpu() for each in outputs]))
            return self._pairs[-1]
        return None

    def figures(self) -> dict[str, Any]:
        if not self._pairs:
            return {}
        original, quantized = nn.functional.normalize(torch.cat(self._pairs, dim=1).double(), dim=-1)
        cosines, count = (original * quantized).sum(dim=1), min(_NEIGHBOURS, len(original) // _SAMPLES_PER_NEIGHBOUR)
        before, after = (_nearest(each, count) for each in (original, quantized))
        stayed = (before[:, :, None] == after[:, None]).any(dim=2).double()
        return {
            "embedding_cosine": round(float(cosines.mean()), 8),
            "embedding_cosine_min": round(float(cosines.min()), 8),
            "neighbours": count,
            "neighbour_agreement": figure(float(stayed.mean())) if count else None,
        }


def _nearest(embeddings: Tensor, count: int) -> Tensor:
    """The indices of each embedding's `count` nearest others."""
    found = []
    for start in range(0, len(embeddings), _QUERIES_AT_ONCE):
        similarities = embeddings[start : start + _QUERIES_AT_ONCE] @ embeddings.T
        similarities.diagonal(start).fill_(-torch.inf)
        found.append(similarities.topk(count).indices)
    return torch.cat(found)
