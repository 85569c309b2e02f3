"""`--max-kl` with no scheme: quantizing at a few sizes, and keeping the smallest that passes."""

import math
import shutil
from collections.abc import Callable

from ptq_cli.base.errors import CheckError, InputError, listing
from ptq_cli.budget.search import SizeSearch
from ptq_cli.checkpoint.checkpoint import MANIFEST
from ptq_cli.pipeline.job import Job
from ptq_cli.pipeline.quality import Figures, with_quality
from ptq_cli.pipeline.write import write_release
from ptq_cli.release.assemble import write_manifest
from ptq_cli.release.destination import Staging
from ptq_cli.release.manifest import Manifest
from ptq_cli.verification.verdict import UNMEASURED_ADVICE


def write_smallest(
    search: SizeSearch, first: Job, plan: Callable[[float], Job], staging: Staging
) -> tuple[Job, Manifest | None, Figures | None]:
    """Leaves the smallest release that passes in `staging.new`. `first` is the job for the search's first size.

    Each size has a folder and a journal of its own, so a search that was cut short resumes. Raises CheckError if no
    size passes.
    """
    world, progress = first.worker.world, first.worker.progress
    results: dict[float, tuple[Job, Manifest | None, Figures | None]] = {}
    staging.journal.touch()  # which marks the work as worth keeping

    def attempt(bits: float) -> Staging:
        return Staging(staging.place, staging.folder / f"{bits:g}bpw")

    while (bits := search.next_size()) is not None:
        job, figures = plan(bits) if search.tried else first, None
        attempt(bits).new.mkdir(parents=True, exist_ok=True)
        if manifest := write_release(job, attempt(bits)):
            manifest, figures = with_quality(job, attempt(bits).new, manifest)
            if figures is None or "kl" not in figures:
                raise InputError("The model's outputs are not logits, so it has no KL. Give a scheme.")
            if unmeasured := listing(figures["unmeasured"]):
                raise CheckError(
                    f"The data never runs through {unmeasured}, so KL says nothing of them. {UNMEASURED_ADVICE}"
                )
        search.tried[bits] = world.broadcast(figures["kl"] if figures else math.inf)
        results[bits] = job, manifest, figures
        progress.warn(f"At {bits:g} bits per weight, KL is {search.tried[bits]:.4g}.")
    tries = ", ".join(f"{kl:.4g} at {bits:g}" for bits, kl in sorted(search.tried.items()))
    if (best := search.best) is None:
        nearest = min(search.tried, key=search.tried.__getitem__)
        raise CheckError(
            f"No scheme reaches a KL of {search.limit:g}. The best was {search.tried[nearest]:.4g}, at {nearest:g} "
            "bits per weight. Raise --max-kl, or keep the layers that `ptq eval --per-layer` blames with --ignore."
        )
    job, manifest, figures = results[best]
    if manifest:
        shutil.rmtree(staging.new)
        attempt(best).new.rename(staging.new)
        manifest = manifest.model_copy(update={"notes": [f"KL by bits per weight was {tries}.", *manifest.notes]})
        write_manifest(manifest, staging.new / MANIFEST)
    return job, manifest, figures
