"""A task's own measures for the original and the result, each with an interval on the difference."""

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Sample, Truth
from ptq_cli.models.outputs import main_output
from ptq_cli.release.figures import figure

INSTALL = 'In ptq\'s folder, run: pip install ".[tasks]"'
_RESAMPLES, _CUT_OFF, _MOST_IN_ORDER = 500, 10, 2000


@dataclass(frozen=True)
class Measure:
    name: str
    rows: tuple[np.ndarray, np.ndarray]
    """What the original and the result did in each row, from which `of` gives the measure."""
    of: Callable[[np.ndarray], float] = lambda rows: float(rows.mean())
    is_error: bool = False

    def figures(self) -> dict[str, Any]:
        """The interval holds 95% of the differences when the rows are drawn again, alike for both models."""
        count, generator = len(self.rows[0]), np.random.default_rng(0)
        draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
        changes = [self.of(self.rows[1][each]) - self.of(self.rows[0][each]) for each in draws]
        original, result = map(self.of, self.rows)
        return {
            "name": self.name,
            "rows": count,
            "original": figure(original),
            "result": figure(result),
            "interval": list(map(figure, np.percentile(changes, [2.5, 97.5]))),
            "drop": figure(result - original if self.is_error else original - result),
        }


class TaskScores:
    """Keeps each model's answer to each sample that has a task. The first measure is the task's main one."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._answers: list[tuple[Sample, Any, Any]] = []
        self.notes: list[str] = []

    def add(self, batch: Batch, outputs: list[Any]) -> None:
        """Takes what both models returned, if they are no language models."""
        if all(hasattr(each, "logits") for each in outputs):
            logits = [main_output(each).float().cpu() for each in outputs]
            self.add_answers(batch.samples, *(x[..., 0] if x.shape[-1] == 1 else x.argmax(-1) for x in logits))

    def add_answers(self, samples: Sequence[Sample], original: Sequence[Any] | Tensor, result: Any) -> None:
        self._answers += zip(samples, original, result, strict=True)

    def figures(self) -> dict[str, Any]:
        try:
            found = [each.figures() for each in self._measures() if len(each.rows[0])]
        except ModuleNotFoundError as error:
            self.notes.append(f"The task's own measure needs {error.name}, which is not installed. {INSTALL}")
            return {}
        return {"scores": found} if found else {}

    def _measures(self) -> Iterator[Measure]:
        answers, reader = self._answers, self._reader
        truths = [(sample.truth, first, second) for sample, first, second in answers if sample.truth]
        if reader.is_tagger:
            yield from _entities(answers, reader.config.id2label)
        elif reader.is_reranker:
            yield from _reranking([(x.truth or Truth(), float(a), float(b)) for x, a, b in answers])
        elif said := [each for each in truths if each[0].transcript]:
            yield _word_errors(said, reader)
        elif any(each[0].is_query for each in truths):
            yield from _retrieval(truths)
        elif asked := [both for truth, *both in truths if truth.completion]:
            yield Measure("exact match", _by_model(asked))
        elif classed := [(x.label, a, b) for x, a, b in answers if x.is_labelled and not x.truth and not a.ndim]:
            labels, *choices = np.array(classed, np.int64).T
            yield Measure("accuracy", (choices[0] == labels, choices[1] == labels))
            f1 = importlib.import_module("sklearn.metrics").f1_score
            pairs = _by_model([[(label, a), (label, b)] for label, a, b in zip(labels, *choices, strict=True)])
            yield Measure("macro F1", pairs, lambda rows: float(f1(*rows.T, average="macro", zero_division=0)))


def _by_model(rows: Sequence[Sequence[Any]]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([row[0] for row in rows], float), np.array([row[1] for row in rows], float)


def _ratio(rows: np.ndarray) -> float:
    above, below = rows.sum(axis=0)
    return float(above / below) if below else 1.0


def _entities(answers: list[tuple[Sample, Any, Any]], names: dict[int, str]) -> Iterator[Measure]:
    """Without tags, the original's entities are taken for the truth."""
    entities = importlib.import_module("seqeval.metrics.sequence_labeling").get_entities
    tagged = [each for each in answers if (label := each[0].label) is not None and label.ndim and label.max() >= 0]
    has_spans, rows = any(name[:2] == "B-" for name in names.values()), []
    for sample, *both in tagged or answers:
        at = list(sample.truth.word_starts or ()) if sample.truth else slice(None)
        truth: Any = sample.label if tagged else both[0]
        tags = ([names[int(x)] for x in each[at]] for each in (truth, *both))
        wanted, *found = (set(entities(each) if has_spans else enumerate(each)) for each in tags)
        rows.append([(2 * len(wanted & each), len(wanted) + len(each)) for each in found])
    name = ("entity F1" if has_spans else "tag accuracy") + " against the original" * (not tagged)
    yield Measure(name, _by_model(rows), _ratio)


def _ranked(queries: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[Measure]:
    """Each query has its candidates' relevance, and their scores as [models, candidates]."""
    ndcg = importlib.import_module("sklearn.metrics").ndcg_score
    usable = [(grades.clip(0), scores) for grades, scores in queries if len(grades) > 1 and grades.max() > 0]
    gains = [[ndcg([grades], [each], k=_CUT_OFF) for each in scores] for grades, scores in usable]
    yield Measure(f"nDCG@{_CUT_OFF}", _by_model(gains))
    ranks = [[1 + (each > each[grades > 0].max()).sum() for each in scores] for grades, scores in usable]
    yield Measure("MRR", _by_model(1 / np.array(ranks, float)))


def _reranking(pairs: list[tuple[Truth, float, float]]) -> Iterator[Measure]:
    by_query = defaultdict(list)
    for truth, *scores in pairs:
        by_query[truth.query].append((truth.relevance or 0, *scores))
    queries = [np.array(rows).T for rows in by_query.values() if len(rows) > 1]
    yield from _ranked([(each[0], each[1:]) for each in queries]) if any(each[0].any() for each in queries) else ()
    rows = []
    for own in [each[1:] for each in queries] or [np.array([each[1:] for each in pairs]).T]:
        before, after = (np.sign(each[:, None] - each) for each in own[:, :_MOST_IN_ORDER])
        counts = zip((before * after > 0).sum(axis=1), (before != 0).sum(axis=1), strict=True)
        rows += [[(ordered, ordered), (kept, ordered)] for kept, ordered in counts]
    yield Measure("order against the original", _by_model(rows), _ratio)


def _retrieval(texts: list[tuple[Truth, Any, Any]]) -> Iterator[Measure]:
    """Each query looks among all passages of the data. One that several rows have counts once."""
    queries = {truth.query: torch.stack(both) for truth, *both in texts if truth.is_query}
    passages: dict[bytes, tuple[Tensor, dict[str | None, float]]] = {}
    for truth, *both in (each for each in texts if not each[0].is_query):
        grades = passages.setdefault(both[0].half().numpy().tobytes(), (torch.stack(both), {}))[1]
        grades[truth.query] = truth.relevance or 0
    corpus = torch.nn.functional.normalize(torch.stack([each for each, _ in passages.values()], dim=1), dim=2)
    yield from _ranked(
        [
            (np.array([own.get(query, 0) for _, own in passages.values()]), (corpus @ both[..., None])[..., 0].numpy())
            for query, both in queries.items()
        ]
    )


def _word_errors(said: list[tuple[Truth, Any, Any]], reader: Reader) -> Measure:
    """Case and punctuation do not count."""
    jiwer = importlib.import_module("jiwer")
    steps = jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveWhiteSpace(replace_by_space=True)
    plain = jiwer.Compose([*steps, jiwer.RemoveMultipleSpaces(), jiwer.Strip(), jiwer.ReduceToListOfListOfWords()])

    def errors(wanted: str | None, tokens: Tensor) -> tuple[int, int]:
        # CTC's blanks part repeated letters, so its tokenizer has to see them.
        heard = reader.transcriber.decode(tokens, skip_special_tokens=reader.is_encoder_decoder)
        found = jiwer.process_words(wanted, heard, plain, plain)
        wrong = found.substitutions + found.deletions
        return wrong + found.insertions, wrong + found.hits

    rows = [[errors(truth.transcript, each) for each in both] for truth, *both in said]
    return Measure("word error rate", _by_model(rows), _ratio, is_error=True)
