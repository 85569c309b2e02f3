"""The samples of a calibrated run, and what each of them is used for."""

from dataclasses import dataclass
from typing import Any

import torch

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.data.generate import SELF, check_generation, generated_dataset
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset, Request
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.models.architecture import whole_model
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import CalibrationKeys

FITTING_USES = ("fit", "held back")
TUNING_USES = ("tune", "check")

_HOLD_BACK_EVERY = 8
_POSITIONS_IN_AN_IMAGE = 256


@dataclass(frozen=True)
class CalibrationData:
    plan: Plan
    code: ModelCode
    request: Request
    dtype: torch.dtype
    """The dtype that the model computes in."""
    given: Dataset | None
    """The user's samples, or None where the model is to write its own text."""
    tokens: int
    """The positions in all samples: an estimate, for data that is no text."""
    generated: Dataset | None = None

    @classmethod
    def read(cls, plan: Plan, code: ModelCode, device: str) -> "CalibrationData":
        """Reads the recipe's data, and raises InputError if it or the model does not suit the plan."""
        keys = plan.recipe.calibration or CalibrationKeys()
        request = Request(keys.data or "", keys.samples, keys.seq_len, keys.seed, keys.column)
        stream = StreamedModel(plan.source, code, weights_of(plan.source))
        reader = Reader(stream.model, plan.source.folder, code.trusts_remote)
        # Probing for folds, and tuning, look at smaller differences than bf16 can show.
        dtype = torch.float32 if plan.rescalings or plan.recipe.tuning else compute_dtype(plan.source, device)
        if plan.attentions and not reader.is_causal:
            raise InputError("kv_cache needs a causal language model. Remove it from the recipe.")
        if missing := [each.name for each in plan.layers if each.is_static and not stream.module(each.role.module)]:
            raise unobserved_error(missing, "are no modules of their own in the model, so no hook sees their input")
        if request.data == SELF:
            check_generation(request, reader, device, dtype)
            given, count, tokens = None, keys.samples, keys.samples * reader.seq_len(keys.seq_len)
        else:
            given = load_dataset(request, reader)
            count, tokens = len(given.samples), sum(each.tokens or _POSITIONS_IN_AN_IMAGE for each in given.samples)
        if plan.recipe.tuning and not {FITTING_USES[0], *TUNING_USES} <= set(_uses(count, plan)):
            raise InputError(
                f"{count} samples are too few to divide among rounding, tuning and checking. Give more, or use realign."
            )
        return cls(plan, code, request, dtype, given, tokens)

    def describe(self, dataset: Dataset | None = None) -> dict[str, Any]:
        """The manifest's record of `dataset`, or by default as much as is known before any text is generated."""
        dataset = dataset or self.given
        return {**(dataset.describe() if dataset else {"data": SELF}), "seed": self.request.seed}

    def dataset(self, device: str, progress: Progress) -> Dataset:
        """The given samples, or those that the model writes, which takes a while."""
        if dataset := self.given or self.generated:
            return dataset
        source = self.plan.source
        model = whole_model(source, self.code, weights_of(source).state(), self.dtype).to(device)
        return generated_dataset(model, self.request, Reader(model, source.folder, self.code.trusts_remote), progress)

    def own_batches(self, dataset: Dataset, world: ProcessGroup) -> list[Batch]:
        """This worker's batches: a contiguous run of those for fitting, so observers merge in order, and for tuning."""
        keys = self.plan.recipe.calibration or CalibrationKeys()
        batches = dataset.batches(keys.batch_size, _uses(len(dataset.samples), self.plan))
        by_use = [[batch for batch in batches if batch.use in uses] for uses in (FITTING_USES, TUNING_USES)]
        own = (batch for alike in by_use for batch in alike[world.shard(len(alike))])
        return sorted(own, key=lambda batch: batch.number)


def unobserved_error(names: list[str], cause: str) -> InputError:
    return InputError(
        f"{listing(names)} {cause}. A static scale needs one; use --ignore, other data or a dynamic scheme."
    )


def _uses(count: int, plan: Plan) -> list[str]:
    """What each sample is for. Every use draws evenly from all of the data."""
    if not plan.is_sequential:
        return ["fit"] * count
    share = plan.recipe.tuning.share if plan.recipe.tuning else 0
    is_for_tuning = [int((index + 1) * share) > int(index * share) for index in range(count)]
    uses = [""] * count
    for tunes, (main, spare) in enumerate((FITTING_USES, TUNING_USES)):
        indices = [index for index in range(count) if is_for_tuning[index] == tunes]
        for rank, index in enumerate(indices):
            uses[index] = spare if rank % _HOLD_BACK_EVERY == min(len(indices), _HOLD_BACK_EVERY) // 2 > 0 else main
    return uses
