"""The formats of `ptq export --to`. Adding one is a module in this folder and a row here.

`ptq --help` reads the table, so a format's module is imported only when it runs.
"""

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress


class Exporter(NamedTuple):
    module: str
    function: str
    """It takes a release's path, the output, a Progress and `options`, and returns the document."""
    help: str
    writes_file: bool = False
    options: tuple[str, ...] = ()


EXPORTERS = {
    "float": Exporter("to_float", "export_float", "the source's names, shapes and dtypes"),
    "gguf": Exporter("to_gguf", "export_gguf", "for llama.cpp", writes_file=True, options=("embeddings",)),
    "onnx": Exporter(
        "to_onnx",
        "export_onnx",
        "for ONNX Runtime",
        options=("embeddings", "unsigned", "model_factory", "data", "trust_remote_code"),
    ),
    "mlx": Exporter("to_mlx", "export_mlx", "for mlx-lm", options=("embeddings",)),
}


def export(path: str, to: str, output: Path, progress: Progress, **options: object) -> dict[str, Any]:
    """Writes the release at `path` in the format `to`, and returns what `ptq export --json` prints."""
    for option in options.keys() - EXPORTERS[to].options:
        takers = " or ".join(name for name, exporter in EXPORTERS.items() if option in exporter.options)
        raise InputError(f"--{option.replace('_', '-')} applies only to --to {takers}.")
    function = getattr(importlib.import_module(f"{__package__}.{EXPORTERS[to].module}"), EXPORTERS[to].function)
    return {"output": str(output), "to": to, **function(path, output, progress, **options)}
