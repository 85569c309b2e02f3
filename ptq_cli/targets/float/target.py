"""How users load a float checkpoint. It is only an export, and no recipe's target."""

from collections.abc import Iterator
from pathlib import Path

from ptq_cli.checkpoint.checkpoint import CONFIG, read_json_object
from ptq_cli.models.usage import architecture_of
from ptq_cli.report.card import Use
from ptq_cli.targets.target import Target


class Float(Target):
    name, title = "float", "float tensors"

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        config = read_json_object(place / CONFIG) if (place / CONFIG).exists() else {}
        if (architecture_of(config) or "").isidentifier():
            yield from super().uses(place, name, "auto_map" in config)


TARGET = Float()
