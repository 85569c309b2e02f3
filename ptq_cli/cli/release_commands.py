"""The commands that check releases: `verify` and `diff`."""

import math
from functools import partial
from typing import Annotated

from typer import Argument, Option

import ptq_cli
from ptq_cli.base.sizes import parse_size
from ptq_cli.cli import options
from ptq_cli.cli.progress import reporting


def verify(
    path: Annotated[str, Argument(metavar="DIR", help="A release, or another tool's compressed-tensors folder.")],
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="Measure errors from the files, against this.")
    ] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Check for transformers, vllm or sglang.")] = None,
    run: Annotated[bool, Option("--run", help="Load it and use it: generate, encode or a forward pass.")] = False,
    tensor_parallel: options.TensorParallel = None,
    min_sqnr: Annotated[float | None, Option(metavar="DB", help="Gate: for every quantized layer.")] = None,
    max_kl: Annotated[float | None, Option(metavar="NATS", help="Gate: needs --against and --data.")] = None,
    max_perplexity_increase: Annotated[str | None, Option(metavar="PERCENT", help="Gate: needs the same.")] = None,
    max_size: Annotated[str | None, Option(metavar="SIZE", help="Gate: of the weight files.")] = None,
    min_coverage: Annotated[
        str | None, Option(metavar="SHARE", help="Gate: of all weights that are quantized, as 0.9 or 90%.")
    ] = None,
    no_fallbacks: Annotated[bool, Option("--no-fallbacks", help="Gate: no layer took a fallback.")] = False,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Take a recipe's gates and target; flags override.")
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Other data than the calibration's.")] = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    column: options.Column = None,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = "4GB",
    device: options.Device = "auto",
    threads: options.Threads = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Check a release: hashes, structure, a runtime's rules and gates."""
    from ptq_cli.cli.checks import Reports, show_checks

    recipe = ptq_cli.Recipe.load(config) if config is not None else ptq_cli.Recipe()
    gates = recipe.given().get("gates", {}) | options.given(
        min_sqnr=min_sqnr,
        max_kl=max_kl,
        max_perplexity_increase=max_perplexity_increase,
        max_size=max_size,
        min_coverage=min_coverage,
        no_fallbacks=no_fallbacks or None,
        data=data,
        samples=samples,
        seq_len=seq_len,
        column=column,
    )
    if data is not None and not gates.keys() & {"max_kl", "max_perplexity_increase"}:
        raise ptq_cli.InputError("--data is for --max-kl and --max-perplexity-increase. Give one, or use `ptq eval`.")

    def checking() -> dict[str, object]:
        with reporting() as progress:
            return ptq_cli.verify(
                path,
                against=against,
                target=target if target is not None or recipe.target in ("auto", "ptq") else recipe.target,
                run=run,
                tensor_parallel=tensor_parallel or recipe.tensor_parallel,
                gates=gates,
                model_factory=model_factory,
                trust_remote_code=trust_remote_code,
                activation_memory=parse_size(activation_memory),
                device=device,
                threads=threads,
                progress=progress,
            )

    Reports(f"ptq verify {path}", junit, markdown).run(checking, show_checks, json)


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A folder that `ptq quantize` wrote.")],
    new: Annotated[str, Argument(metavar="NEW", help="Another.")],
    max_sqnr_drop: Annotated[float | None, Option(metavar="DB", help="Fail if a layer loses more.")] = None,
    max_scale_change: Annotated[float | None, Option(metavar="PERCENT", help="Fail if a layer's move more.")] = None,
    max_size_increase: Annotated[float | None, Option(metavar="PERCENT", help="Fail if it grows more.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="Rows of the table.")] = 20,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Compare two releases: recipe, source, size, scales and errors."""
    from ptq_cli.cli.checks import Reports, show_diff
    from ptq_cli.report.diff import diff as compare

    limits = (max_sqnr_drop, max_scale_change, max_size_increase)
    if not all(limit is None or math.isfinite(limit) for limit in limits):
        raise ptq_cli.InputError("A limit has to be a finite number.")
    reports = Reports(f"ptq diff {old} {new}", junit, markdown)
    reports.run(partial(compare, old, new, *limits), partial(show_diff, top=top), json)
