"""What an ONNX or MLX model can hold. A release for one is in ptq's layout, until `ptq export` writes it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq_cli.base.errors import CheckError, InputError
from ptq_cli.base.files import file_size
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Layer, Plan, Weight
from ptq_cli.targets.target import AnyPath, Target
from ptq_cli.verification.gates import Examination, Findings
from ptq_cli.verification.result import judged, skipped


class GroupedIntegers(Target):
    needs_export = True
    group_sizes: tuple[int, ...]
    """Largest first. A multiple of one is stored with its scales repeated."""
    widths: tuple[int, ...]
    """The bits of a code. A narrower one is stored in the next."""
    what_works = "weight-only integers, such as w4a16"

    def stored_group(self, layer: Weight) -> int | None:
        """The group size in which the target holds a layer's scales, or None if it has none that does."""
        return next((size for size in self.fitting_groups(layer) if layer.shape[1] % size == 0), None)

    def fitting_groups(self, layer: Weight) -> list[int]:
        own = layer.scheme.block.columns
        return [size for size in self.group_sizes if own is None or own >= layer.shape[1] or own % size == 0]

    def objection_to(self, layer: Weight) -> str | None:
        """To a layer of plain integers."""
        return None

    def layer_objections(self, layers: Sequence[Weight]) -> Iterator[str]:
        for layer in layers:
            if not layer.scheme.element.evenly_spaced or layer.scheme.block_type:
                yield f"it has no {layer.scheme.label} ({layer.name})"
            elif problem := self.objection_to(layer):
                yield f"{problem} ({layer.name})"
            elif not self.stored_group(layer):
                yield f"its groups have {self.group_sizes[-1]} weights, or a multiple that divides a row ({layer.name})"

    def require(self, checkpoint: Checkpoint, layers: Sequence[Weight], has_cache: bool) -> None:
        """Raises InputError with the first thing that the target cannot hold."""
        if problem := "it has no scales for a cache" if has_cache else next(self.layer_objections(layers), None):
            advice = f"With --target {self.name} it takes {self.what_works}"
            raise InputError(f"{self.title} cannot hold this: {problem}. {advice}.")

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        self.require(plan.source, plan.layers, plan.recipe.kv_cache is not None)
        return plan

    # An exported folder, which has no manifest.

    measures_any = True
    gates_of_any = "--max-size and the gates on outputs"

    def weight_files(self, folder: Path) -> list[Path]:
        """None unless the folder is in this target's format."""
        raise NotImplementedError

    def locate(self, path: AnyPath, runtime: Target | None, ways: int | None, template: str | None) -> Path:
        if runtime or ways or template:
            raise InputError(f"This folder is for {self.title}. Remove --target, --tensor-parallel and any template.")
        return Path(path).expanduser()

    def findings(self, asked: Examination, runtime: Target | None) -> Findings:
        files, program = self.weight_files(asked.path), self.runtime(asked.path, asked.threads)
        assert program is not None
        try:
            program.load()
        except CheckError as error:
            return Findings([judged("files", [str(error)], "")])
        checks = [judged("files", [], f"{program.title} loads it."), skipped("hashes", "An export has no manifest.")]
        return Findings(checks, nbytes=sum(map(file_size, files)))

    def candidate(self, path: str, source: Checkpoint, code: ModelCode, template: str | None) -> None:
        return None

    def prefers(self, draft: Plan, layer: Layer) -> bool:
        return layer.scheme.element.bits in self.widths and layer.scheme.block.columns == self.stored_group(layer)
