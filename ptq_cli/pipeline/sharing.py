"""What the sizes of a ladder do once: the teacher pass, the embeddings and the head, and the original's blocks."""

import shutil
import tempfile

import numpy as np

from ptq_cli.base.devices import torch_threads
from ptq_cli.calibration.kept_tables import KeptTables
from ptq_cli.calibration.kept_teacher import find_teacher, keep_teachers, teacher_key
from ptq_cli.calibration.original import KeptOriginals
from ptq_cli.calibration.teacher import Teacher, run_teacher
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.pipeline.job import Job
from ptq_cli.plan.resources import originals_disk_bytes
from ptq_cli.release.keys import digest

# Of the disk that the run leaves free. Later sizes need room too.
_SHARE_FOR_ORIGINALS = 0.25


def known_teacher(job: Job) -> Teacher | None:
    """The pass that an earlier size has left for a job's layers, in this run or in the cache."""
    data, shared = job.data, job.request.shared
    assert data is not None
    key = teacher_key(data, job.plan.costed_layers)
    # Each of several workers knows only its own batches.
    return (shared and shared.teachers.get(key)) or (
        find_teacher(key, data.device) if job.worker.world.size == 1 else None
    )


def shared_teacher(job: Job, source: EditedCheckpoint) -> Teacher | None:
    """The teacher pass for a job's layers, or None if calibration is to run its own. All workers must call it."""
    data, shared, worker = job.data, job.request.shared, job.worker
    if data is None or not job.plan.costed_layers:
        return job.teacher
    if (known := known_teacher(job)) or shared is None:
        return job.teacher or known
    if (teacher := job.teacher) is None:
        with torch_threads(worker.threads), np.errstate(all="ignore"):
            batches = data.own_batches(data.shared_samples(worker).dataset, worker.world)
            teacher = run_teacher(data, source, batches, worker, costs_of=job.plan.costed_layers)
    # A size that skips feedback needs only this part.
    of_tables = {teacher_key(data, job.plan.tables): Teacher(teacher.name, tables=teacher.tables)}
    learnt = {teacher_key(data, job.plan.costed_layers): teacher} | (of_tables if teacher.tables else {})
    shared.teachers.update(learnt)
    if worker.world.size == 1:
        keep_teachers(learnt, worker.progress)
    return teacher


def shared_tables(job: Job) -> KeptTables | None:
    if not (job.data and (shared := job.request.shared) and job.plan.tables):
        return None
    return shared.tables.setdefault(teacher_key(job.data, job.plan.tables), KeptTables())


def shared_originals(job: Job, is_resumed: bool) -> KeptOriginals | None:
    """The original's activations from an earlier size, or a place for them if a later one can use them."""
    plan, data, shared, needs = job.plan, job.data, job.request.shared, job.resources
    # Rescaling changes the original too, and a GPU runs it faster than a disk gives it back.
    if not (data and shared and plan.needs_original) or plan.rescalings or data.device != "cpu":
        return None
    corrected = [each.settings.rounding.method.corrects for each in plan.block_layers]
    key = digest([teacher_key(data, plan.block_layers), corrected])
    if (kept := shared.originals.get(key)) and kept.is_whole:
        return kept
    shared.originals.clear()
    room = shutil.disk_usage(tempfile.gettempdir()).free - needs.disk_bytes - needs.temporary_disk_bytes
    fits = originals_disk_bytes(plan, data.replayed_tokens, data.dtype.itemsize) <= _SHARE_FOR_ORIGINALS * room
    if shared.is_last or is_resumed or job.worker.world.size > 1 or not fits:
        return None
    return shared.originals.setdefault(key, KeptOriginals())
