"""A plan with its data, fitted to the memory and disk of this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.early_hashes import kept_hash
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES
from ptq_cli.checkpoint.stamps import Stamp
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.gpu import GpuMemory
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources, Workload
from ptq_cli.recipe.model import Recipe
from ptq_cli.release import resume
from ptq_cli.release.destination import Staging
from ptq_cli.release.shipment import Shipment
from ptq_cli.targets.registry import target_named

if TYPE_CHECKING:
    from ptq_cli.calibration.data import CalibrationData
    from ptq_cli.calibration.kept_tables import KeptTables
    from ptq_cli.calibration.original import KeptOriginals
    from ptq_cli.calibration.teacher import Teacher

# Beyond a few Python threads the interpreter's lock is the limit, so further threads go to the kernel.
_MOST_AT_ONCE = 4
# On a GPU, one thread reads or writes while another computes.
_GPU_AT_ONCE = 3


@dataclass(frozen=True)
class Delivery:
    """The arguments of `quantize` that say what is written, and change no tensor."""

    max_shard_size: int | None = None
    """Without it, a folder's shards have the usual size, and a file is not split."""
    card: bool = False
    base_model: str | None = None
    name: str | None = None
    include: Sequence[str] = ()
    force: bool = False
    dry_run: bool = False
    exports: bool = False
    """Whether the output is what `ptq export` would make of the release."""

    @property
    def shard_bytes(self) -> int:
        return DEFAULT_SHARD_BYTES if self.max_shard_size is None else self.max_shard_size

    def check(self, recipe: Recipe, is_file: bool) -> None:
        if self.include and is_file:
            raise InputError("--include adds files to a folder, and a GGUF file is one file. Remove it.")
        if self.exports and not target_named(recipe.target).needs_export:
            raise InputError("--export goes on to an ONNX or MLX folder. Give --target onnx or --target mlx too.")
        if self.shard_bytes < 1:
            raise InputError("The number of threads and the shard size must be at least 1.")


@dataclass(frozen=True)
class Shared:
    """What one size of a ladder leaves for the next."""

    teachers: "dict[str, Teacher]" = field(default_factory=dict)
    originals: "dict[str, KeptOriginals]" = field(default_factory=dict)
    tables: "dict[str, KeptTables]" = field(default_factory=dict)
    references: dict[str, Any] = field(default_factory=dict)
    """What the original predicts on the samples of the verdict."""
    is_last: bool = False
    """Whether no size is left to take anything."""


@dataclass(frozen=True)
class Request:
    """What the user has asked for, apart from the recipe."""

    source: Checkpoint
    """As it was opened. A plan has its own view of it."""
    output: Path | None
    code: ModelCode
    shipment: Shipment
    delivery: Delivery
    shared: Shared | None = None


@dataclass(frozen=True)
class Job:
    request: Request
    plan: Plan
    data: "CalibrationData | None"
    output: Path
    worker: Worker
    resources: Resources
    teacher: "Teacher | None" = None
    """The teacher pass, if a budget has already run it."""

    @cached_property
    def samples(self) -> dict[str, Any] | None:
        """The calibration data's name, hashes and counts, as the manifest records them."""
        return self.data.describe() if self.data else None

    def identity(self, versions: object) -> dict[str, str]:
        """A digest of each input that a tensor depends on, given what tells each of the source's files apart."""
        source, data = self.plan.source, [self.samples, self.data and self.data.key]
        data += [sha256(Path(matrix).expanduser())] if (matrix := self.plan.recipe.importance_matrix) else []
        with source.unchanged():  # or the journal would file old work under the new hashes
            inputs = resume.identity(self.plan, self.request.code, versions, data, self.request.delivery.shard_bytes)
        return inputs | {"the kind of device": self.worker.backend.device.partition(":")[0]}

    def shortfall(self) -> str | None:
        """A sentence on the disk or memory that any worker lacks. All must ask."""
        lack = self.resources.shortfall(Staging.towards(self.output).folder, self.worker.local_count)
        return self.worker.world.first_given(lack or (self.data.shortfall(self.worker) if self.data else None))


def fit_job(request: Request, plan: Plan, output: Path, worker: Worker, draft: Job | None = None) -> Job:
    """Reads the data, or takes that of a budget's `draft`, and checks that all workers were given the same."""
    world, device, data = worker.world, worker.backend.device, None
    at_once = max(count for count in range(1, _MOST_AT_ONCE + 1) if worker.threads % count == 0)
    load = Workload(device, at_once if device == "cpu" else _GPU_AT_ONCE, worker.activation_bytes, worker.count > 1)
    if plan.recipe.has_data:
        from ptq_cli.calibration.data import CalibrationData

        data = (
            replace(draft.data, plan=plan) if draft and draft.data else CalibrationData.read(plan, request.code, worker)
        )
        load = replace(load, tokens=data.replayed_tokens // worker.count, itemsize=data.dtype.itemsize)
        load = replace(load, writing_bytes=data.writing_host_bytes)
    writing = data.writing.nbytes if data and data.writing else 0
    gpu = GpuMemory.of(plan, load, data.batch_tokens if data else 0, writing)
    if lack := world.first_given(gpu.lack):
        return fit_job(request, plan, output, worker.on_cpu(lack))
    if not plan.is_draft:
        target_named(plan.recipe.target).try_out(plan, request.code, data.given.samples if data and data.given else [])
    resources = Resources.of(plan, request.shipment.nbytes, gpu.load, worker.max_memory)
    resources = replace(resources, gpu_memory_bytes=gpu.peak_bytes)
    teacher = draft.teacher if draft and _names(draft.plan) == _names(plan) else None
    job = Job(
        request, plan, data, output, replace(worker, activation_bytes=resources.activation_bytes), resources, teacher
    )
    others = {"the output": output.resolve().name, "--dry-run": request.delivery.dry_run}
    world.require_same(lambda: job.identity(_hashes_unless_shared(job)) | others)
    return job


def _names(plan: Plan) -> set[str]:
    return {layer.name for layer in plan.costed_layers}


def _hashes_unless_shared(job: Job) -> list[str]:
    """The hashes of the source's files, or none if all workers have the very same files open."""
    files = job.plan.source.files.values()
    states = job.worker.world.all_gather([Stamp.of(path).state for path in files])
    return [] if all(each == states[0] for each in states) else list(map(kept_hash, files))
