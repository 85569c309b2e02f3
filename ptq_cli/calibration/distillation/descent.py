"""Adam on the student's factors, with the best state kept, and a file from which a killed run goes on."""

import contextlib
import math
import pickle
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import replace_file
from ptq_cli.base.user_code import blaming
from ptq_cli.calibration.distillation.student import Student
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.outputs import main_output, output_error
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.recipe.model import DistillationKeys

# In steps of the grid, over the root of the number of steps: how far noise alone may take a factor.
_SCALE_RATE, _NORM_RATE = 0.04, 0.02
_BATCHES_IN_A_STEP = 4
_WARM_UP_STEPS = 3
_CHECKS = 3
_DIVERGED = 2.0
_SECONDS_BETWEEN_SAVES = 60


@dataclass
class Outcome:
    """How far the descent has come. Losses are on the held-back samples."""

    before: float
    lowest: float
    best: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0
    best_step: int = 0
    batches: int = 0
    stopped: str | None = None
    """Why it ended early."""


@dataclass(frozen=True)
class Descent:
    student: Student
    teacher: StreamedModel
    is_kl: bool
    keys: DistillationKeys
    worker: Worker
    file: Path
    identity: str
    """A digest of all that the state in `file` depends on."""

    def run(self, training: Sequence[Batch], checking: Sequence[Batch]) -> Outcome:
        """Leaves the student's factors at their best. Every worker is given all batches, and takes its share."""
        student, world, shuffler = self.student, self.worker.world, random.Random(0)
        order = [batch for _ in range(self.keys.epochs) for batch in shuffler.sample(training, len(training))]
        rate = self.keys.learning_rate / math.sqrt(math.ceil(len(order) / _BATCHES_IN_A_STEP))
        peaks = [
            rate * each.step * (_NORM_RATE if n in student.norms else _SCALE_RATE) for n, each in student.tuned.items()
        ]
        groups = [{"params": [each.log_factors]} for each in student.tuned.values()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-30, fused=True)
        with student.learning():
            outcome, saved_at = (
                self._resumed(optimizer) or Outcome(loss := self._check(checking), loss),
                time.monotonic(),
            )
            self.worker.progress.start("Distilling", len(order) - outcome.batches)
            while outcome.batches < len(order) and not outcome.stopped:
                start, batches = outcome.batches, order[outcome.batches : outcome.batches + _BATCHES_IN_A_STEP]
                outcome.steps, outcome.batches = outcome.steps + 1, start + len(batches)
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(outcome.steps / _WARM_UP_STEPS, 1 - start / len(order))
                outcome.stopped = self._step(batches, optimizer)
                if is_due := outcome.batches * _CHECKS // len(order) > start * _CHECKS // len(order):
                    self._keep_if_best(outcome, self._check(checking))
                if world.is_leader and (is_due or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                    self._save(outcome, optimizer)
                    saved_at = time.monotonic()
                self.worker.progress.advance(len(batches))
        for name, each in student.tuned.items():
            each.log_factors.copy_(outcome.best.get(name, torch.zeros(())))
        return outcome

    def _loss(self, batch: Batch, learns: bool) -> float:
        def output_of(stream: StreamedModel) -> Tensor:
            with stream.running():
                return main_output(batch.run(stream.entry, stream.device, stream.dtype))

        self.worker.world.check()
        with torch.no_grad():
            wanted = output_of(self.teacher)
        with torch.set_grad_enabled(learns):
            found = output_of(self.student.stream)
        loss, gradient = output_error(wanted, found.detach(), self.is_kl)
        if found.requires_grad:
            with blaming("The model's backward pass"):
                found.backward(gradient)
        return loss

    def _step(self, batches: Sequence[Batch], optimizer: torch.optim.Optimizer) -> str | None:
        """One step on all workers' batches, or else the reason why none can be taken."""
        student, world, failure = self.student, self.worker.world, None
        try:
            for batch in batches[world.rank :: world.size]:
                self._loss(batch, learns=True)
        except InputError as error:
            failure = str(error).rstrip(".")
        if failure := world.first_given(failure):
            return failure
        for total in student.gradients.values():
            world.all_reduce(total)
        if not torch.stack([total.sum() for total in student.gradients.values()]).isfinite().all():
            return "Its gradients are not finite"
        for name, each in student.tuned.items():
            each.log_factors.grad = student.gradients[name].float()
            student.gradients[name].zero_()
        optimizer.step()
        student.install()
        return None

    def _check(self, batches: Sequence[Batch]) -> float:
        world = self.worker.world
        own = [self._loss(batch, learns=False) * batch.size for batch in batches[world.rank :: world.size]]
        return math.fsum(loss for each in world.all_gather(own) for loss in each) / sum(each.size for each in batches)

    def _keep_if_best(self, outcome: Outcome, loss: float) -> None:
        if loss < outcome.lowest:
            outcome.best, outcome.best_step, outcome.lowest = self._factors(), outcome.steps, loss
        elif not loss <= _DIVERGED * outcome.before:
            outcome.stopped = outcome.stopped or "It diverged. Lower distillation.learning_rate"

    def _factors(self) -> dict[str, Tensor]:
        return {name: each.log_factors.to("cpu", copy=True) for name, each in self.student.tuned.items()}

    def _save(self, outcome: Outcome, optimizer: torch.optim.Optimizer) -> None:
        torch.save([self.identity, asdict(outcome), self._factors(), optimizer.state_dict()], buffer := BytesIO())
        replace_file(self.file, buffer.getvalue())

    def _resumed(self, optimizer: torch.optim.Optimizer) -> Outcome | None:
        saved: Any = None
        with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            saved = torch.load(self.file, "cpu", weights_only=True) if self.worker.world.is_leader else None
        if not (saved := self.worker.world.broadcast(saved)) or saved[0] != self.identity:
            return None
        _, outcome, factors, state = saved
        for name, each in self.student.tuned.items():
            each.log_factors.copy_(factors[name])
        optimizer.load_state_dict(state)
        self.student.install()
        self.worker.progress.warn(f"Resuming: an earlier run has distilled for {outcome['steps']} steps.")
        return Outcome(**outcome)
