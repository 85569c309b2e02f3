"""One teacher pass for all sizes of a ladder, in this run and in later ones."""

import numpy as np

from ptq_cli.base.devices import torch_threads
from ptq_cli.calibration.kept_teacher import find_teacher, keep_teacher, teacher_key
from ptq_cli.calibration.teacher import Teacher, run_teacher
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.pipeline.job import Job


def shared_teacher(job: Job, source: EditedCheckpoint) -> Teacher | None:
    """The teacher pass for a job's layers, or None if calibration is to run its own. All workers must call it."""
    data, shared, worker = job.data, job.request.shared, job.worker
    is_alone = worker.world.size == 1  # each of several workers knows only its own batches
    if data is None or not job.plan.costed_layers or not (shared or is_alone):
        return job.teacher
    key = teacher_key(data)
    known = (shared and shared.teachers.get(key)) or (find_teacher(key, data.device) if is_alone else None)
    if known or shared is None:
        return job.teacher or known
    if (teacher := job.teacher) is None:
        with torch_threads(worker.threads), np.errstate(all="ignore"):
            batches = data.own_batches(data.shared_samples(worker).dataset, worker.world)
            teacher = run_teacher(data, source, batches, worker, costs_of=job.plan.costed_layers)
    shared.teachers[key] = teacher
    if is_alone:
        keep_teacher(key, teacher, worker.progress)
    return teacher
