"""The job for a scheme that quantizes nothing, and only puts the model in a runtime's file."""

from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import file_size
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.file_names import projector_beside
from ptq_cli.pipeline.job import Request
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import staged_file
from ptq_cli.targets.registry import default_output, target_of


def write_floats(request: Request, recipe: Recipe, progress: Progress) -> dict[str, Any]:
    source, delivery = request.source, request.delivery
    output = request.output or default_output(source.name, str(recipe.scheme), recipe)
    if not (target := target_of(output)).writes_file:
        raise InputError(f"{str(recipe.scheme).upper()} is a GGUF file. Give an output that ends in .gguf.")
    if recipe.gates or recipe.budget or recipe.has_importance or delivery.card or delivery.base_model:
        raise InputError("A file of floats takes no data, budget, gate or card. Remove those, or list more schemes.")
    floats = target.floats(source, recipe, request.code)
    document = {"output": str(output), "dry_run": delivery.dry_run, "notes": floats.notes, "floats": recipe.scheme}
    if delivery.dry_run:
        return document | {"summary": {"bytes": floats.nbytes}, "load_with": []}
    with staged_file(output) as file, source.unchanged():
        floats.write(file, delivery.max_shard_size, progress)
        nbytes = sum(file_size(each) for each in file.parent.iterdir() if each != projector_beside(file))
    lines = target.loading_lines(output, str(output), request.code.trusts_remote)
    return document | {"summary": {"bytes": nbytes}, "load_with": lines}
