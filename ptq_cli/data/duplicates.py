"""Keeping what calibration has seen out of the samples that judge it."""

from dataclasses import replace

from ptq_cli.data.samples import Dataset, Sample, sha256_of

_RUN = 8
# Of a sample's runs of tokens. A shared system prompt is no reason to drop it.
_LEAST_NEW = 0.2


def without_duplicates(dataset: Dataset) -> Dataset:
    """The dataset less the held-back samples that repeat a drawn one, or nearly do."""
    seen = {run for each in dataset.samples for run in _runs(each)} if dataset.held_back else set()
    new = [each for each in dataset.held_back if len((own := _runs(each)) - seen) > _LEAST_NEW * len(own)]
    return replace(dataset, held_back=new)


def _runs(sample: Sample) -> set[object]:
    if sample.pictures or "input_ids" not in sample.inputs:
        return {sha256_of([sample])}
    tokens = sample.inputs["input_ids"].flatten().tolist()
    return {tuple(tokens[start : start + _RUN]) for start in range(max(len(tokens) - _RUN, 0) + 1)}
