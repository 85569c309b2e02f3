"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from ptq_cli.base.sizes import parse_size

Release = Annotated[str, Argument(metavar="DIR", help="A folder that `ptq quantize` wrote.")]
ReleaseOrGguf = Annotated[str, Argument(metavar="DIR", help="A folder or an export of ptq's, or any GGUF file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier result, with its manifest and card.")]
Include = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Also copy these files: a path, a glob or re:REGEX. Repeatable."),
]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="What the card and a GGUF file call the model.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="CPU threads. Default: all cores.")]
Plugins = Annotated[
    list[Path] | None, Option(metavar="FILE.py", help="Run a file that registers strategies or losses. Repeatable.")
]
Samples = Annotated[int | None, Option(min=1, metavar="N", help="How many. Default: all labelled rows, or 128.")]
SeqLen = Annotated[int | None, Option(min=2, metavar="N", help="Tokens in one. Default: 1024, or the model's limit.")]
Column = Annotated[str | None, Option(metavar="NAME", help="The column of a table that holds text or messages.")]
ModelFactory = Annotated[str | None, Option(metavar="FILE.py:NAME", help="A function that builds your nn.Module.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the code that ships with the model.")]
ActivationMemory = Annotated[
    str | None,
    Option(metavar="SIZE", help="Activations past this wait on disk. By default 4GB, or 40% of a GPU's free memory."),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
TensorParallel = Annotated[int | None, Option(min=1, metavar="N", help="It has to split over this many GPUs.")]
GgufTemplate = Annotated[
    str | None, Option(metavar="FLOAT.gguf", help="llama.cpp's conversion of the source, for a family that ptq lacks.")
]
MinSqnr = Annotated[float | None, Option(metavar="DB", help="Gate: every layer's weights over their error.")]
MaxPerplexityIncrease = Annotated[str | None, Option(metavar="PERCENT", help="Gate: measured as KL is.")]
MinCosine = Annotated[float | None, Option(metavar="X", help="Gate: between the two models' embeddings, on average.")]
MinNeighbourAgreement = Annotated[
    str | None, Option(metavar="SHARE", help="Gate: of each embedding's nearest neighbours that stay so.")
]
MaxSize = Annotated[str | None, Option(metavar="SIZE", help="Gate: of the weight files.")]
MinCoverage = Annotated[
    str | None, Option(metavar="SHARE", help="Gate: of all weights that are quantized, as 0.9 or 90%.")
]
NoFallbacks = Annotated[bool | None, Option("--no-fallbacks", help="Gate: no layer took a fallback.")]
GATES: tuple[str, ...] = ("min_sqnr", "max_kl", "max_perplexity_increase", "max_size", "min_coverage", "no_fallbacks")
GATES += ("min_cosine", "min_neighbour_agreement", "max_score_drop")
MaxScoreDrop = Annotated[str | None, Option(metavar="POINTS", help="Gate: of the task's measure, as 0.01 or 1%.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write the checks as JUnit XML.")]
Markdown = Annotated[Path | None, Option(metavar="FILE", help="Write them for a job summary or a model card.")]


def run_plugins(paths: list[Path] | None) -> None:
    from ptq_cli.base.user_code import run_file

    for path in paths or ():
        run_file(path)


def given(context: Context, *names: str) -> dict[str, Any]:
    """The values of those of a command's parameters that the command line sets."""
    values = {name: context.params[name] for name in names}
    return {name: value for name, value in values.items() if value is not None and value != ()}


def model_arguments(context: Context) -> dict[str, Any]:
    """The flags that say how to build and run a model, as `evaluate` and `verify` take them."""
    sizes = {name: parse_size(text) for name, text in given(context, "activation_memory").items()}
    return given(context, "model_factory", "trust_remote_code", "device", "threads") | sizes
