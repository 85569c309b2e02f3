"""The formats of `ptq export --to`. Adding one is a module in this folder and a row here.

`ptq --help` reads the table, so a format's module is imported only when it runs.
"""

import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ptq_cli.base.errors import InputError


class Exporter(NamedTuple):
    module: str
    function: str
    """It takes a release's path, an empty folder or a file's path, a Progress and `options`, and returns the document.

    It writes only the weights and the config. One that writes a file also takes the model's `name`.
    """
    help: str
    writes_file: bool = False
    options: tuple[str, ...] = ()


EXPORTERS = {
    "float": Exporter("float.target", "export_float", "the source's names, shapes and dtypes"),
    "gguf": Exporter("gguf.export", "export_gguf", "for llama.cpp", writes_file=True, options=("embeddings",)),
    "onnx": Exporter(
        "onnx.export",
        "export_onnx",
        "for ONNX Runtime",
        options=("embeddings", "unsigned", "model_factory", "data", "trust_remote_code"),
    ),
    "mlx": Exporter("mlx.export", "export_mlx", "for mlx-lm", options=("embeddings",)),
}


def exporter(to: str, options: Iterable[str]) -> Callable[..., dict[str, Any]]:
    """The function that writes the format `to`. Raises InputError if it does not take those options."""
    for option in set(options) - set(EXPORTERS[to].options):
        takers = " or ".join(name for name, each in EXPORTERS.items() if option in each.options)
        raise InputError(f"--{option.replace('_', '-')} applies only to --to {takers}.")
    module = importlib.import_module(f"{__package__}.{EXPORTERS[to].module}")
    function: Callable[..., dict[str, Any]] = getattr(module, EXPORTERS[to].function)
    return function
