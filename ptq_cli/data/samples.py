"""Samples, and batches of them. Only samples of one shape share a batch, so there is never any padding."""

import hashlib
import inspect
import math
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Item = TypeVar("Item")

TOKENS_PER_BATCH = 1024
_OTHERS_PER_BATCH = 4
POSITIONS_IN_AN_IMAGE = 256
# In the place of one of full length. Each shape is a batch, which costs time however short it is.
_MOST_SHORT_SAMPLES = 32
_FRAMING_TOKENS = 2
TOKEN_KEYS = ("input_ids", "decoder_input_ids")


@dataclass(frozen=True)
class Request:
    data: str
    samples: int
    seq_len: int | None
    seed: int | None
    """None is for scoring: samples are evenly spaced, and plain text is cut into whole windows."""
    column: str | None = None
    spare: int = 0
    """How many further samples to hold back, as far as there are any."""
    needs_spare: bool = False
    """Whether to hold back up to a quarter of the input even if that leaves fewer than `samples`."""
    tokens: int | None = None
    """If given, the number of samples is whatever gives so many. `samples` of full length would."""
    others: int = 0
    """With `tokens`, the number of samples that are no text. Only running one would show its positions."""

    def count_for(self, lengths: Iterable[int] = ()) -> int:
        """How many samples to draw among some of these `lengths`, which are none or zero for what is no text."""
        if self.tokens is None:
            return self.samples
        mean = statistics.fmean(list(lengths) or [0])
        return min(math.ceil(self.tokens / mean), _MOST_SHORT_SAMPLES * self.samples) if mean else self.others

    def draw(self, items: Sequence[Item], count: int | None = None) -> list[Item]:
        """`count` of `items`, by default `samples`, from across all of them and in their order."""
        count = min(count or self.samples, len(items))
        if self.seed is None:
            return [items[i * len(items) // count] for i in range(count)]
        return [items[i] for i in sorted(random.Random(self.seed).sample(range(len(items)), count))]

    def draw_apart(self, items: Sequence[Item], lengths: Iterable[int] = ()) -> tuple[list[Item], list[Item]]:
        """What `draw` gives, and other items to hold back."""
        taken = self.draw(range(len(items)), self.count_for(lengths))
        rest = sorted(set(range(len(items))) - set(taken))
        spare = self.draw(rest, self.spare) if self.spare else []
        if self.needs_spare and (short := min(self.spare, len(items) // 4) - len(spare)) > 0:
            spare += self.draw(taken, short)
        return [items[i] for i in taken if i not in spare], [items[i] for i in spare]


@dataclass(frozen=True)
class Pictures:
    """Those of one sample, as their files. Their pixels can take 50 MB each, so they are made anew for each pass."""

    files: tuple[bytes, ...]
    encode: Callable[[tuple[bytes, ...]], dict[str, Tensor]]
    by_token: tuple[str, ...]
    """The keys of `encode`'s result that have a value for each token."""
    token_ids: tuple[int, ...]
    """Those that hold a picture's place."""
    lacks_caption: bool = False

    def inputs(self) -> dict[str, Tensor]:
        return {key: each for key, each in self.encode(self.files).items() if key not in self.by_token}


@dataclass(frozen=True)
class Truth:
    """What a row says that its task's measure needs, beyond a class."""

    query: str | None = None
    """For ranking, the query that a pair belongs to. For retrieval, the one that a text is or answers."""
    relevance: float | None = None
    is_query: bool = False
    completion: slice | None = None
    """The tokens that a prompt has to be continued with."""
    transcript: str | None = None
    word_starts: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Sample:
    """`inputs` are the model's keyword arguments, with no batch axis. `label` is a class, or a decoder's targets."""

    inputs: dict[str, Tensor]
    label: Tensor | None = None
    pictures: Pictures | None = None
    truth: Truth | None = None

    @property
    def is_labelled(self) -> bool:
        has_class = self.label is not None and self.label.ndim == 0 and self.label >= 0
        return bool(has_class or self.truth)

    @property
    def tokens(self) -> int:
        return sum(self.inputs[key].numel() for key in TOKEN_KEYS if key in self.inputs)


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    labels: Tensor | None
    size: int
    number: int = 0
    use: str = "fit"
    pictures: Pictures | None = None
    samples: Sequence[Sample] = ()

    @property
    def predicts_text(self) -> Tensor | None:
        """With pictures, the positions after the first of them whose logits are for a token of text."""
        if self.pictures is None:
            return None
        is_picture = torch.isin(self.inputs["input_ids"], torch.tensor(self.pictures.token_ids))
        # Tokens that only frame a picture or its tiles are no text either.
        is_near = nn.functional.max_pool1d(is_picture.float(), 2 * _FRAMING_TOKENS + 1, 1, _FRAMING_TOKENS) > 0
        return ~is_near & (is_picture.cumsum(dim=1) > 0)

    def run(self, model: nn.Module, device: str, dtype: torch.dtype) -> Any:
        # Copies, since a model may change its input in place.
        given = self.inputs | (self.pictures.inputs() if self.pictures else {})
        inputs = {k: t.to(device, dtype if t.is_floating_point() else None, copy=True) for k, t in given.items()}
        parameters = inspect.signature(model.forward).parameters
        if len(inputs) == 1 and not inputs.keys() <= parameters.keys():
            return model(*inputs.values())
        return model(**inputs, **({"use_cache": False} if "use_cache" in parameters else {}))


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]
    data_sha256: str | None
    """The hash of the input, before samples were drawn from it."""
    seq_len: int | None = None
    tokens_dropped: int = 0
    notes: list[str] = field(default_factory=list)
    is_text: bool = False
    held_back: list[Sample] = field(default_factory=list)
    """Further samples, which calibration does not see."""
    is_from_hub: bool = False
    split: str | None = None
    rows: int = 0
    """Of a table, those that were read."""
    rows_skipped: dict[str, int] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        rows = {"rows": self.rows, "rows_skipped": self.rows_skipped} if self.rows else {}
        pictures = sum(len(each.pictures.files) for each in self.samples if each.pictures)
        return {
            "data": self.name,
            "data_sha256": self.data_sha256,
            "samples_sha256": sha256_of(self.samples),
            "samples": len(self.samples),
            "seq_len": self.seq_len,
            "tokens_used": sum(sample.tokens for sample in self.samples),
            "tokens_dropped": self.tokens_dropped,
            **rows,
            **({"pictures": pictures} if pictures else {}),
            **({"split": self.split} if self.split else {}),
        }

    def batches(
        self, size: int | None = None, uses: Sequence[str] | None = None, factors: Mapping[str, int] | None = None
    ) -> list[Batch]:
        """The samples in batches of `size`. `uses` has one label for each sample, and a batch never mixes them.

        Without a `size`, the batches of a use are larger than usual by its entry in `factors`.
        """
        shapes: dict[tuple[str, object], list[Sample]] = {}
        # Those with pictures go first, since the first batch decides which block is next, and a tower has to be.
        batches: list[Batch] = []
        for sample, use in zip(self.samples, uses or ["fit"] * len(self.samples), strict=True):
            if sample.pictures:
                batches.append(_stack([sample], len(batches), use))
            else:
                shapes.setdefault((use, tuple((key, t.shape) for key, t in sample.inputs.items())), []).append(sample)
        for (use, _), alike in shapes.items():
            factor, tokens = (factors or {}).get(use, 1), alike[0].tokens
            step = size or (max(1, factor * TOKENS_PER_BATCH // tokens) if tokens else factor * _OTHERS_PER_BATCH)
            for start in range(0, len(alike), step):
                batches.append(_stack(alike[start : start + step], len(batches), use))
        return batches


def sha256_of(samples: list[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        for key, tensor in sample.inputs.items():
            digest.update(f"{key}{list(tensor.shape)}".encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        for file in sample.pictures.files if sample.pictures else ():
            digest.update(file)
    return digest.hexdigest()


def _stack(samples: list[Sample], number: int, use: str) -> Batch:
    inputs = {key: torch.stack([sample.inputs[key] for sample in samples]) for key in samples[0].inputs}
    labels = [sample.label for sample in samples if sample.label is not None]
    stacked = torch.stack(labels) if len(labels) == len(samples) else None
    return Batch(inputs, stacked, len(samples), number, use, samples[0].pictures, samples)
