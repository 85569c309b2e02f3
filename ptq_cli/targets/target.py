"""What a target answers, beyond the `Rules` of planning. The answers here are those of a folder of safetensors."""

import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.rules import Rules
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.contents import Contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.report.card import HubFormat, Use
from ptq_cli.report.compared import Compared, compared_release
from ptq_cli.report.formats import Document
from ptq_cli.report.inspection import Inspector
from ptq_cli.targets.checks import folder_findings, release_folder
from ptq_cli.targets.loading import loading_lines
from ptq_cli.verification.gates import Examination, Findings
from ptq_cli.verification.result import Check
from ptq_cli.verification.structure import ParsedRelease

if TYPE_CHECKING:
    from ptq_cli.budget.allocate import Allocator
    from ptq_cli.data.samples import Sample
    from ptq_cli.evaluation.candidates import Candidate
    from ptq_cli.evaluation.runtime import Runtime

AnyPath = str | os.PathLike[str]


class Inspected(Protocol):
    name: str

    def document(self, tensor: str | None, filter: str | None) -> Document: ...

    def channel_ranges(self, name: str) -> np.ndarray: ...


class Floats(Protocol):
    """A model that is about to go into a target's file with nothing quantized."""

    @property
    def notes(self) -> list[str]: ...

    @property
    def nbytes(self) -> int: ...

    def write(self, path: Path, shard_bytes: int | None, progress: Progress) -> None: ...


class Target(Rules):
    title = "ptq"

    # How its artifact is written.

    loads_folders = False
    """Whether its runtime loads a release's folder as it is."""
    needs_export = False
    """Whether its runtime loads only what `ptq export` makes of that folder."""

    def leaves_open(self, recipe: Recipe) -> bool:
        """Whether the recipe gives a size, for which the layers' schemes have to be chosen."""
        return recipe.budget is not None

    def plan(self, source: Checkpoint, recipe: Recipe, code: ModelCode, shard_bytes: int) -> "Plan | Allocator":
        if not recipe.budget:
            return make_plan(source, recipe, code, self)
        from ptq_cli.budget.allocate import Allocator  # its solver is slow to load

        return Allocator.of(source, recipe, code, shard_bytes, self)

    def try_out(self, plan: Plan, code: ModelCode, samples: "list[Sample]") -> None:
        """Raises InputError, before the slow part, for what only running the model shows."""

    def write_file(self, plan: Plan, folder: Path, file: Path, shard_bytes: int | None, progress: Progress) -> Manifest:
        """If it `writes_file`: that file and its manifest, from the `folder` that was written for `plan`."""
        raise NotImplementedError

    def floats(self, source: Checkpoint, recipe: Recipe, code: ModelCode) -> Floats:
        """If it `writes_file`: the model in the float type that the recipe's scheme names."""
        raise NotImplementedError

    def exporter(self) -> Callable[..., Document]:
        """The function `export` in its folder, which is imported only now since it may need torch or an extra.

        It takes a Release, an empty folder or a file's path, a Progress and its options, and returns the document.
        It writes only the weights and the config. One that writes a file also takes the model's `name`.
        """
        export: Callable[..., Document] = importlib.import_module(f"{__package__}.{self.name}.export").export
        return export

    # How it is read back, whoever wrote it.

    measures_any = False
    """Whether `ptq eval` takes an artifact that has no manifest."""
    gates_of_any = "--max-size, --min-coverage, and --min-sqnr with --against"

    def locate(self, path: AnyPath, runtime: "Target | None", ways: int | None, template: str | None) -> Path:
        """The artifact that `verify` is given. Raises InputError if it is none, or if the flags do not suit it."""
        if template or (runtime and runtime.writes_file):
            raise InputError(f"{os.fspath(path)} is no GGUF file. `ptq export --to gguf` makes one.")
        return release_folder(path)

    def findings(self, asked: Examination, runtime: "Target | None") -> Findings:
        return folder_findings(asked, runtime)

    def folder_objections(self, declared: Declared, contents: Contents) -> Iterator[str]:
        """If it `loads_folders`: why it would not load this one as it is stored."""
        return self.objections(contents.layers, contents.graph)

    def loader_checks(self, found: ParsedRelease, code: ModelCode) -> Iterator[Check]:
        """Those that its runtime's own loader can make."""
        yield from ()

    def inspector(self, path: AnyPath) -> Inspected:
        return Inspector(path)

    def compared(self, path: AnyPath) -> Compared:
        return compared_release(path)

    def runtime(self, path: Path, threads: int) -> "Runtime | None":
        """Its own program with the artifact at `path`, or None where ptq's simulation is to run that."""
        return None

    absent_note: str | None = None
    """What to say if it has a program of its own, and `runtime` found none."""

    def candidate(self, path: str, source: Checkpoint, code: ModelCode, template: str | None) -> "Candidate | None":
        """The artifact's weights for ptq's simulation, or None if only its runtime can read them."""
        from ptq_cli.evaluation.candidates import candidate_of

        if template:
            raise InputError("--gguf-template is for a GGUF file.")
        (release := open_release(path)).require_intact()
        return candidate_of(release, source)

    # How a user loads it.

    serve_command: str | None = None
    hub_format = HubFormat(None, loaders=None)

    def loading_lines(self, place: Path, name: str, trusts_remote: bool) -> list[str]:
        """For the artifact at `place`, which its user will know as `name`."""
        return loading_lines(place, name, trusts_remote=trusts_remote)

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        """The same for its card, if the runtime can load it."""
        title = "Python, with the folder's path or its id on the Hub"
        yield Use(title, "python", self.loading_lines(place, name, trusts_remote))

    def uses_in_ladder(self, folder: Path, name: str, projector: str | None, trusts_remote: bool) -> Iterator[Use]:
        """The same for one of several artifacts in a `folder`, which may share a file with their vision tower."""
        yield Use(
            "Python, once that folder is downloaded", "python", self.loading_lines(folder / name, name, trusts_remote)
        )
