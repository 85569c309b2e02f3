"""The samples of a calibrated run, and what each of them is used for."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ptq_cli.base.devices import free_memory, gpu_memory
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.calibration.drawing import FEWEST_HELD_BACK, draw_samples
from ptq_cli.calibration.generate import SELF, SelfGeneratedSamples
from ptq_cli.data.captions import with_captions
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import POSITIONS_IN_AN_IMAGE, TOKENS_PER_BATCH, Batch, Dataset, Request, Sample, sha256_of
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import LIBRARY_BYTES
from ptq_cli.recipe.model import CalibrationKeys
from ptq_cli.release.keys import arithmetic_key, digest, model_key
from ptq_cli.release.manifest import Basis, CalibrationRecord

FITTING_USES = ("fit", "held back")
TUNING_USES = ("tune", "check")

_HOLD_BACK_EVERY = 8
_MOST_FOR_CHECKING = 12
# A verdict needs less certainty than a gate does.
_PICTURES_FOR_A_VERDICT = 8
_TOKENS_FOR_A_VERDICT, _SHARE_FOR_A_VERDICT = (2048, 8192), 0.125
# The usual batch leaves a large GPU waiting for Python, and for its Hessians to be read and written.
_GPU_BYTES_PER_BATCH, _MOST_BATCHES_IN_ONE = 10_000_000_000, 8
_SEED_FOR_HELD_BACK = 1 << 20
# Where the data has too few samples to give distillation fresh ones.
_LEAST_FOR_DISTILLING = 0.25
# Many short samples are written in fewer steps than a few long ones.
_LONGEST_MIXED_IN = 256
_NOT_MIXED = "No self-written text is mixed in"


@dataclass(frozen=True)
class Samples:
    """All that calibration runs on, with its record for the manifest."""

    dataset: Dataset
    record: CalibrationRecord


@dataclass(frozen=True)
class CalibrationData:
    plan: Plan
    code: ModelCode
    request: Request
    dtype: torch.dtype
    """The dtype that the model computes in."""
    given: Dataset | None
    """The user's samples, or None where the model is to write them all."""
    writing: SelfGeneratedSamples | None
    reader: Reader
    arithmetic: str
    """The key of what the last bits of running the model depend on."""
    device: str
    batch_factor: int = 1
    """How many times the usual size the batches for fitting are."""

    @classmethod
    def read(cls, plan: Plan, code: ModelCode, worker: Worker) -> "CalibrationData":
        """Reads the data, and raises InputError if it or the model does not suit the plan. All workers call it."""
        keys, device = plan.recipe.calibration or CalibrationKeys(), worker.backend.device
        stream = StreamedModel(plan.source, code, weights_of(plan.source))
        reader = Reader(stream.model, plan.source.folder, code.trusts_remote, plan.source)
        dtype = torch.float32 if needs_float32(plan) else compute_dtype(plan.source, device)
        if plan.attentions and not reader.is_causal:
            raise InputError("kv_cache needs a causal language model. Remove it from the recipe.")
        if missing := [each.name for each in plan.layers if each.is_static and not stream.module(each.role.module)]:
            raise unobserved_error(missing, "are no modules of their own in the model, so no hook sees their input")
        request, given = draw_samples(plan, reader)
        data = cls(plan, code, request, dtype, given, None, reader, arithmetic_key(worker), device)
        if given and request.spare and request.needs_spare and not given.held_back:
            raise InputError(f"{given.name} is too small to hold samples back for the gates. Give more, or --data.")
        if given is None:
            if not reader.is_causal:
                raise InputError("--calib self needs a causal language model. Give this one a file of data.")
            data = data._with_writing(reader, request.samples, reader.seq_len(request.seq_len), device)
        elif keys.self_written and given.is_text and reader.is_causal:
            seq_len = min(max(sample.tokens for sample in given.samples), _LONGEST_MIXED_IN)
            data = data._with_writing(reader, math.ceil(keys.self_written * data.tokens / seq_len), seq_len, device)
        count = len(given.samples) if given else request.samples
        if data._spare_share and not {FITTING_USES[0], *TUNING_USES} <= set(data._uses(count)):
            raise InputError(
                f"{count} samples are too few to divide among rounding, distilling and checking. Give more."
            )
        factor = min(*worker.world.all_gather(gpu_memory(device) // _GPU_BYTES_PER_BATCH), _MOST_BATCHES_IN_ONE)
        return replace(data, batch_factor=max(factor, 1))

    def _with_writing(self, reader: Reader, count: int, seq_len: int, device: str) -> "CalibrationData":
        dtype = compute_dtype(self.plan.source, device)
        return replace(
            self, writing=SelfGeneratedSamples(reader, count, seq_len, self.request.seed or 0, dtype, device)
        )

    @property
    def writing_host_bytes(self) -> int:
        """The host's memory while the model writes text."""
        return self.writing.nbytes if self.writing and self.writing.device == "cpu" else 0

    def shortfall(self, worker: Worker) -> str | None:
        """A sentence on the memory that writing text lacks, unless the text is already in the cache."""
        if (writing := self.writing) is None or not worker.world.is_leader:
            return None
        rooms = [(self.writing_host_bytes, free_memory(), "is free")]
        if worker.max_memory:
            rooms.append((self.writing_host_bytes + LIBRARY_BYTES, worker.max_memory, "is the limit of --max-memory"))
        lacks = [
            f"{format_size(needed)}, and {format_size(room)} {what}" for needed, room, what in rooms if room < needed
        ]
        if not lacks or writing.is_cached(self._writer_key):
            return None
        way_out = "Pass --self-written 0 to go without" if self.given else "Give --calib a text file in place of self"
        return f"Writing calibration text holds the whole model in memory: it needs {lacks[0]}. {way_out}."

    @property
    def is_language_model(self) -> bool:
        return self.reader.is_language_model

    @property
    def tokens(self) -> int:
        """The positions in all samples: an estimate, for data that is no text."""
        given = sum(each.tokens or POSITIONS_IN_AN_IMAGE for each in self.given.samples) if self.given else 0
        return given + (self.writing.tokens if self.writing else 0)

    @property
    def batch_tokens(self) -> int:
        """The positions in the largest batch."""
        given = [each.tokens or POSITIONS_IN_AN_IMAGE for each in self.given.samples] if self.given else []
        longest = max([*given, self.writing.seq_len if self.writing else 0])
        size = (self.plan.recipe.calibration or CalibrationKeys()).batch_size
        usual = self.batch_factor * TOKENS_PER_BATCH
        return min(size * longest if size else max(longest, usual), self.tokens)

    @property
    def replayed_tokens(self) -> int:
        """Those that go through the model block by block, which distillation's own samples do not."""
        return round(self.tokens * (1 - self._spare_share))

    @property
    def judged_tokens(self) -> int:
        """About how many the verdict takes: not so many that it is much of a short run."""
        fewest, most = _TOKENS_FOR_A_VERDICT
        return min(max(int(_SHARE_FOR_A_VERDICT * self.tokens), fewest), most)

    @property
    def _spare_share(self) -> float:
        """The share of the samples that is kept from rounding, for distillation."""
        recipe, count = self.plan.recipe, len(self.given.samples) if self.given else self.request.samples
        if recipe.distillation is None:
            return 0
        return max(1 - self.request.samples / (1 + recipe.distillation.fresh) / count, _LEAST_FOR_DISTILLING)

    def describe(self) -> dict[str, Any]:
        """As much of the manifest's record as is known before any text is written."""
        record: dict[str, Any] = self.given.describe() if self.given else {"data": SELF}
        record["seed"] = self.request.seed
        if self.given and self.writing:
            record["self_written"] = {"samples": self.writing.count, "tokens": self.writing.tokens}
        return record

    @property
    def key(self) -> str:
        """A digest of all samples: those that are given, and what the model is asked to write."""
        return digest([self.given and sha256_of(self.given.samples), self.writing and self.writing.batches])

    @property
    def given_key(self) -> str:
        """The same without any self-written text that is only mixed in."""
        return sha256_of(self.given.samples) if self.given else self.key

    @property
    def batching(self) -> list[object]:
        """All that decides which samples share a batch."""
        size = (self.plan.recipe.calibration or CalibrationKeys()).batch_size
        return [size, self.batch_factor, self._spare_share, self._holds_back]

    @property
    def _holds_back(self) -> bool:
        """Only feedback needs samples apart. Any other teacher pass has the same batches, so that one serves both."""
        return self.plan.is_sequential or bool(self.plan.costed_layers)

    def samples(self, progress: Progress) -> Samples:
        """The given samples, then those that the model writes, which takes a while."""
        record, given = self.describe(), self.given
        if given is None:
            written = self._written(progress)
            dataset = Dataset(SELF, written, None, written[0].tokens)
            return Samples(dataset, CalibrationRecord(**record | dataset.describe()))
        dataset = replace(given, samples=with_captions(given.samples, self.reader, self.device, progress))
        if self.writing:
            try:
                written = self._written(progress)
            except InputError as error:
                del record["self_written"]
                dataset = replace(dataset, notes=[*dataset.notes, f"{_NOT_MIXED}: {error}"])
            else:
                record["self_written"]["samples_sha256"] = sha256_of(written)
                dataset = replace(dataset, samples=dataset.samples + written)
        return Samples(dataset, CalibrationRecord(**record))

    def for_judging(self, progress: Progress) -> tuple[Dataset, Basis]:
        """Samples that calibration has not seen, or where the data has none to spare, some that it has."""
        if self.given is None:
            assert self.writing is not None
            wanted = max(self.judged_tokens // self.writing.seq_len, FEWEST_HELD_BACK)
            count = self.request.spare if self.request.needs_spare else min(self.request.spare, wanted)
            writing = replace(self.writing, count=count, seed=self.writing.seed + _SEED_FOR_HELD_BACK)
            name, samples = SELF, replace(self, writing=writing)._written(progress)
        else:
            name, samples = (
                self.given.name,
                self.given.held_back or self.request.draw(self.given.samples, self.request.spare),
            )
        if not self.request.needs_spare:
            count = len(samples) * self.judged_tokens // max(sum(each.tokens for each in samples), 1)
            count = min(count, _PICTURES_FOR_A_VERDICT) if all(each.pictures for each in samples) else count
            seen, samples = [x for x in samples if x.pictures], self.request.draw(samples, max(count, FEWEST_HELD_BACK))
            samples += [] if any(each.pictures for each in samples) else seen[:1]
        is_held_back = self.given is None or self.given.held_back
        return Dataset(name, samples, None), "held-back samples" if is_held_back else "calibration samples"

    def first_sample(self) -> str | None:
        """The first given sample as the model will see it: its text with the special tokens, or its tensors' shapes."""
        if self.given is None:
            return None
        inputs = self.given.samples[0].inputs
        if self.given.is_text:
            return str(self.reader.tokenizer.decode(inputs["input_ids"], clean_up_tokenization_spaces=False))
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())

    def shared_samples(self, worker: Worker) -> Samples:
        """`samples` for every worker, of whom only the leader writes."""
        if not (self.writing or self._lacks_captions):
            return self.samples(worker.progress)
        own = self.samples(worker.progress) if worker.world.is_leader else None
        samples = worker.world.first_given(own)
        assert samples is not None
        return samples

    @property
    def _lacks_captions(self) -> bool:
        return self.given is not None and any(x.pictures and x.pictures.lacks_caption for x in self.given.samples)

    def _written(self, progress: Progress) -> list[Sample]:
        source, writing = self.plan.source, self.writing
        assert writing is not None

        def load_model() -> Any:
            stream = StreamedModel(source, self.code, weights_of(source))
            stream.prepare(writing.device, writing.dtype)
            return stream.whole()

        return writing.samples(load_model, self._writer_key, progress)

    @property
    def _writer_key(self) -> str:
        return model_key(self.plan.source, self.code) + self.arithmetic

    def _uses(self, count: int) -> list[str]:
        return _uses(count, self._spare_share, self._holds_back)

    def batches(self, dataset: Dataset) -> list[Batch]:
        keys = self.plan.recipe.calibration or CalibrationKeys()
        factors = dict.fromkeys(FITTING_USES, self.batch_factor)
        return dataset.batches(keys.batch_size, self._uses(len(dataset.samples)), factors)

    def own_batches(self, dataset: Dataset, world: ProcessGroup) -> list[Batch]:
        """This worker's batches: a contiguous run of those for fitting, so that observers merge in order."""
        fitting = [batch for batch in self.batches(dataset) if batch.use in FITTING_USES]
        return fitting[world.shard(len(fitting))]


def needs_float32(plan: Plan) -> bool:
    """Probing for folds looks at smaller differences than a narrower type can show."""
    return bool(plan.rescalings)


def unobserved_error(names: list[str], cause: str) -> InputError:
    return InputError(
        f"{listing(names)} {cause}. A static scale needs one; use --ignore, other data or a dynamic scheme."
    )


def _uses(count: int, share: float, holds_back: bool) -> list[str]:
    """What each sample is for, if a `share` is kept from rounding. Every use draws evenly from all of the data."""
    is_spare = [int((index + 1) * share) > int(index * share) for index in range(count)]
    uses = [""] * count
    for spare, (main, aside) in enumerate((FITTING_USES, TUNING_USES)):
        indices = [index for index in range(count) if is_spare[index] == spare]
        every = max(_HOLD_BACK_EVERY, len(indices) // _MOST_FOR_CHECKING if spare else 0)
        for rank, index in enumerate(indices):
            is_held_back = rank % every == min(len(indices), every) // 2 > 0 and (spare or holds_back)
            uses[index] = aside if is_held_back else main
    return uses
