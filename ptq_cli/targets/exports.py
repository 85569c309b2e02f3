"""The choices of `ptq export --to`, each a target's name. `ptq --help` reads the table, so it imports none of them."""

from typing import NamedTuple


class Export(NamedTuple):
    help: str
    options: tuple[str, ...] = ()


EXPORTS = {
    "float": Export("the source's names, shapes and dtypes"),
    "gguf": Export("for llama.cpp", ("embeddings",)),
    "onnx": Export("for ONNX Runtime", ("embeddings", "unsigned", "model_factory", "data", "trust_remote_code")),
    "mlx": Export("for mlx-lm", ("embeddings",)),
}
