"""How a GGUF file is written, read back and run."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.file_names import first_file, projector_beside, without_shard
from ptq_cli.formats.mixes import is_mix
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.manifest import Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.report.card import HubFormat, Use
from ptq_cli.report.compared import Compared
from ptq_cli.targets.gguf.checks import file_findings
from ptq_cli.targets.gguf.export import write_with_manifest
from ptq_cli.targets.gguf.float_file import FloatFile
from ptq_cli.targets.gguf.inspection import GgufInspector
from ptq_cli.targets.gguf.planning import GgufRules, layout_of
from ptq_cli.targets.gguf.release import open_gguf
from ptq_cli.targets.target import AnyPath, Target
from ptq_cli.verification.gates import Examination, Findings

if TYPE_CHECKING:
    from ptq_cli.budget.allocate import Allocator
    from ptq_cli.evaluation.candidates import Candidate
    from ptq_cli.evaluation.runtime import Runtime


class Gguf(GgufRules):
    title = "GGUF"
    hub_format = HubFormat("gguf")
    measures_any = True
    gates_of_any = "no --no-fallbacks, and --min-sqnr with --against"

    def leaves_open(self, recipe: Recipe) -> bool:
        return is_mix(recipe.scheme, self.name) or super().leaves_open(recipe)

    def plan(self, source: Checkpoint, recipe: Recipe, code: ModelCode, shard_bytes: int) -> "Plan | Allocator":
        if not is_mix(recipe.scheme, self.name):
            return super().plan(source, recipe, code, shard_bytes)
        from ptq_cli.targets.gguf.mixes import plan_mix  # a budget's solver is slow to load

        return plan_mix(source, recipe, code, shard_bytes, self)

    def write_file(self, plan: Plan, folder: Path, file: Path, shard_bytes: int | None, progress: Progress) -> Manifest:
        return write_with_manifest(open_release(folder), layout_of(plan), file, shard_bytes, progress)

    def floats(self, source: Checkpoint, recipe: Recipe, code: ModelCode) -> FloatFile:
        return FloatFile.of(source, recipe, code)

    def locate(self, path: AnyPath, runtime: Target | None, ways: int | None, template: str | None) -> Path:
        if runtime not in (None, self) or ways:
            raise InputError("A GGUF file is for llama.cpp. Remove --target and --tensor-parallel.")
        return first_file(Path(path).expanduser())

    def findings(self, asked: Examination, runtime: Target | None) -> Findings:
        return file_findings(asked)

    def inspector(self, path: AnyPath) -> GgufInspector:
        return GgufInspector(open_gguf(path))

    def compared(self, path: AnyPath) -> Compared:
        return self.inspector(path).compared()

    def candidate(self, path: str, source: Checkpoint, code: ModelCode, template: str | None) -> "Candidate":
        from ptq_cli.targets.gguf.candidate import gguf_candidate

        return gguf_candidate(path, source, code, template)

    absent_note = (
        "llama.cpp is not installed, so ptq's simulation of the file's weights ran. "
        "To install it, run: conda install -c conda-forge llama.cpp"
    )

    def runtime(self, path: Path, threads: int) -> "Runtime | None":
        from ptq_cli.targets.gguf.runtime import PROGRAM, LlamaCpp

        return LlamaCpp(first_file(path).absolute(), threads) if shutil.which(PROGRAM) else None

    def loading_lines(self, place: Path, name: str, trusts_remote: bool) -> list[str]:
        shown = Path(name).with_name(first_file(place).name)
        sees = ["--mmproj", projector_beside(shown), "--image", "photo.jpg"] * projector_beside(place).exists()
        return [shlex.join(map(str, ["llama-cli", "-m", shown, *sees]))]

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        yield Use("llama.cpp", "sh", self.loading_lines(place, name, trusts_remote))
        lines = [f"echo {shlex.quote(f'FROM ./{name}')} > Modelfile", "ollama create model && ollama run model"]
        yield from [Use("Ollama", "sh", lines)] if place.exists() else ()  # it reads no shards

    def uses_in_ladder(self, folder: Path, name: str, projector: str | None, trusts_remote: bool) -> Iterator[Use]:
        whole = without_shard(Path(name)).name
        yield from self.uses(folder / whole, whole, trusts_remote)
        if projector:
            command = ["llama-cli", "-m", name, "--mmproj", projector, "--image", "photo.jpg"]
            yield Use("llama.cpp, with a picture", "sh", [shlex.join(command)])


TARGET = Gguf()
