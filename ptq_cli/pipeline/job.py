"""Everything that is settled before a weight is read, so that bad input shows before the slow part."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import Checkpoint, is_gguf
from ptq_cli.checkpoint.early_hashes import kept_hash
from ptq_cli.checkpoint.stamps import Stamp
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.mixes import MIXES, gguf_name, is_mix
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.gpu import GpuMemory, for_measuring
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources, Workload
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.model import MOST_WEIGHTS_FOR_WRITING, Recipe
from ptq_cli.release import resume
from ptq_cli.release.destination import Staging, check_destination
from ptq_cli.release.shipment import Shipment

if TYPE_CHECKING:
    from ptq_cli.calibration.data import CalibrationData

# Beyond a few Python threads the interpreter's lock is the limit, so further threads go to the kernel.
_MOST_AT_ONCE = 4
# On a GPU, one thread reads or writes while another computes.
_GPU_AT_ONCE = 3
_OWN_TO_A_WORKER: dict[str, set[str] | bool] = {
    "budget": {"sensitivity"},
    "calibration": {"data"},
    "gates": True,
    "gguf_template": True,
}


@dataclass(frozen=True)
class Job:
    source: Checkpoint
    """As it was opened. The plan has its own view of it."""
    plan: Plan
    code: ModelCode
    data: "CalibrationData | None"
    samples: dict[str, Any] | None
    """The calibration data's name, hashes and counts, as the manifest records them."""
    output: Path
    shard_bytes: int
    shipment: Shipment
    worker: Worker
    resources: Resources
    shortfall: str | None
    """A sentence on the disk or memory that this machine lacks."""

    def identity(self, versions: dict[str, str]) -> dict[str, str]:
        """A digest of each input that a tensor depends on, given what tells each of the source's files apart."""
        source, data = self.plan.source, [self.samples, self.data and self.data.key]
        with source.unchanged():  # or the journal would file old work under the new hashes
            inputs = resume.identity(self.plan, self.code, [source.name, versions], data, self.shard_bytes)
        return inputs | {"the kind of device": self.worker.backend.device.partition(":")[0]}


def plan_job(
    checkpoint: Checkpoint,
    output: str | os.PathLike[str] | None,
    recipe: Recipe,
    code: ModelCode,
    worker: Worker,
    shard_bytes: int,
    *,
    force: bool,
    dry_run: bool,
    include: Sequence[str] = (),
) -> Job:
    """Makes the plan, reads the data, and checks the destination and that all workers were given the same."""
    if shard_bytes < 1:
        raise InputError("The number of threads and the shard size must be at least 1.")
    shipment, asked, worker = Shipment.of(checkpoint, include), recipe, for_measuring(worker, checkpoint, recipe)
    world, device = worker.world, worker.backend.device
    recipe, notes = _sized_to(checkpoint, recipe)
    plan = None if recipe.budget or is_mix(recipe.scheme, recipe.target) else make_plan(checkpoint, recipe, code)
    folder = (
        _default_output(checkpoint.name, plan.recipe if plan else recipe)
        if output is None
        else Path(output).expanduser()
    )
    if recipe.gguf_template and not is_gguf(folder):
        raise InputError("A template is for a GGUF file. Give an output that ends in .gguf.")
    if world.is_leader:
        check_destination(folder, checkpoint, force)
    if recipe.gates and world.is_leader:
        from ptq_cli.verification.gates import check_gate_data

        check_gate_data(recipe.gates, checkpoint, code, holds_back=recipe.has_data)
    # Before any exchange that only some workers would make.
    world.require_same(lambda: {"the recipe": recipe.budget and recipe.model_dump(exclude=_OWN_TO_A_WORKER)})
    data = None
    if is_mix(recipe.scheme, recipe.target):
        from ptq_cli.budget.mixes import plan_mix

        plan = plan_mix(checkpoint, recipe, code, worker, folder, shard_bytes)
    elif plan is None:
        from ptq_cli.budget.run import plan_within_budget

        plan = plan_within_budget(checkpoint, recipe, code, worker, folder, shard_bytes)
    plan = replace(plan, notes=plan.notes + notes)
    at_once = max(count for count in range(1, _MOST_AT_ONCE + 1) if worker.threads % count == 0)
    load = Workload(device, at_once if device == "cpu" else _GPU_AT_ONCE, worker.activation_bytes, worker.count > 1)
    if plan.recipe.has_data:
        from ptq_cli.calibration.data import CalibrationData

        data = CalibrationData.read(plan, code, worker)
        load = replace(load, tokens=data.replayed_tokens // worker.count, itemsize=data.dtype.itemsize)
        load = replace(load, writing_bytes=data.writing_host_bytes)
    writing = data.writing.nbytes if data and data.writing else 0
    gpu = GpuMemory.of(plan, load, data.batch_tokens if data else 0, writing)
    if lack := world.first_given(gpu.lack):
        on_cpu = worker.on_cpu(lack)
        return plan_job(
            checkpoint, output, asked, code, on_cpu, shard_bytes, force=force, dry_run=dry_run, include=include
        )
    if recipe.target == "onnx":
        from ptq_cli.export.to_onnx import require_traceable

        require_traceable(plan.source, code, data.given.samples if data and data.given else [])
    others = {"the kind of device": device.partition(":")[0], "the output": folder.resolve().name, "--dry-run": dry_run}
    samples = data.describe() if data else None
    world.require_same(
        lambda: resume.identity(plan, code, _unless_shared(plan.source, world), samples, shard_bytes) | others
    )
    resources = Resources.of(plan, shipment.nbytes, gpu.load, worker.max_memory)
    resources = replace(resources, gpu_memory_bytes=gpu.peak_bytes)
    shortfall = resources.shortfall(Staging.towards(folder).folder, worker.local_count)
    shortfall = world.first_given(shortfall or (data.shortfall(worker) if data else None))
    worker = replace(worker, activation_bytes=resources.activation_bytes)
    return Job(checkpoint, plan, code, data, samples, folder, shard_bytes, shipment, worker, resources, shortfall)


def _sized_to(source: Checkpoint, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe with the defaults that follow from the model's size, and a note on each."""
    keys, weights = resolve(recipe).given().get("calibration", {}), sum(each.size for each in source.tensors.values())
    if keys.get("data") in (None, "self") or "self_written" in keys or weights <= MOST_WEIGHTS_FOR_WRITING:
        return recipe, []
    note = (
        f"No self-written text is mixed in, since writing holds all {weights / 1e9:.1f} B weights in memory. "
        "--self-written 0.5 asks for it."
    )
    keys = recipe.given()
    return Recipe(**keys | {"calibration": keys["calibration"] | {"self_written": 0}}), [note]


def _unless_shared(source: Checkpoint, world: ProcessGroup) -> list[str]:
    """The hashes of the source's files, or none if all workers have the very same files open."""
    states = world.all_gather([Stamp.of(path).state for path in source.files.values()])
    return [] if all(each == states[0] for each in states) else [kept_hash(path) for path in source.files.values()]


def completed(recipe: Recipe, output: str | os.PathLike[str] | None) -> Recipe:
    """The recipe with the target and the gate that its other keys, or the output's name, imply."""
    if recipe.budget and (limit := recipe.budget.max_kl):
        gates = recipe.given().get("gates", {})
        recipe = Recipe(**recipe.given() | {"gates": gates | {"max_kl": min(limit, gates.get("max_kl", limit))}})
    return _with_target(recipe, output)


def _with_target(recipe: Recipe, output: str | os.PathLike[str] | None) -> Recipe:
    """The recipe with GGUF as its target, if the output's name, the scheme or a template asks for that."""
    is_file = output is not None and is_gguf(output)
    if not (is_file or recipe.gguf_template or _is_gguf_name(recipe.scheme)):
        return recipe
    if recipe.target not in (None, "auto", "gguf", *(() if is_file or recipe.scheme in MIXES else ("ptq",))):
        raise InputError(f"{recipe.target} does not load GGUF files or their types. Remove the target.")
    return recipe if recipe.target == "ptq" else Recipe(**recipe.given() | {"target": "gguf"})


def _is_gguf_name(scheme: str | None) -> bool:
    return scheme is not None and (scheme in MIXES or named_scheme(scheme).block_type is not None)


def _default_output(name: str, recipe: Recipe) -> Path:
    label, budget = str(recipe.scheme), recipe.budget
    if budget and recipe.scheme is None:
        label = format_size(budget.fit).replace(" ", "") if budget.fit else f"{budget.bits_per_weight or 0:g}bpw"
        label = f"kl{budget.max_kl:g}" if budget.max_kl else label
    label = gguf_name(label) if _is_gguf_name(recipe.scheme) else label
    return Path(f"{name}-{label}{'.gguf' if recipe.target == 'gguf' else ''}")
