"""The commands that read a release: `inspect`, `eval`, `verify`, `diff` and `export`."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

import ptq_cli
from ptq_cli.cli import options
from ptq_cli.cli.progress import reporting
from ptq_cli.cli.terminal import console, print_json, print_lines, tell
from ptq_cli.targets.exports import EXPORTS

_BESIDE_THE_TABLE = 16
_FORMATS = " ".join(f"{name}: {exporter.help}." for name, exporter in EXPORTS.items())


def inspect(
    path: Annotated[str, Argument(help="A quantized folder, a GGUF file, or a float checkpoint in any form.")],
    tensor: Annotated[str | None, Option(metavar="NAME", help="Show each channel of this tensor.")] = None,
    filter: Annotated[
        str | None, Option(metavar="PATTERN", help="Only names that contain this, or match the glob or re:REGEX.")
    ] = None,
    sort: Annotated[
        Literal["name", "loss", "sqnr", "clipped", "scale", "spread", "size"] | None,
        Option(help="Worst or largest first. Spread is max over median. In a terminal, the default is the worst."),
    ] = None,
    top: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    activations: Annotated[bool, Option("--activations", help="Show input ranges and outlier channels.")] = False,
    experts: Annotated[bool, Option("--experts", help="Show each expert, and not one row for a layer's.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained report.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the table for a spreadsheet.")] = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show scale ranges and errors, or a float model's weight ranges."""
    from ptq_cli.cli import tables
    from ptq_cli.cli.report_files import require_writable, save
    from ptq_cli.report.experts import with_experts_folded, with_experts_opened
    from ptq_cli.report.formats import spreadsheet
    from ptq_cli.targets.registry import target_of

    require_writable(html, csv)
    inspector = target_of(path).inspector(path)
    document = inspector.document(tensor, filter)
    if document.get("recipe") and not (html or csv or json or tensor):
        document = with_experts_opened(document) if experts or activations else with_experts_folded(document)
    count, room = len(document["tensors"]), max(console().height - _BESIDE_THE_TABLE, 5)
    is_glance = console().is_terminal and count > room and not (sort or top or html or csv or json or tensor)
    if is_glance and not (experts or activations):
        is_ranked = any("loss_share" in each for each in document["tensors"].values())
        sort, top = "loss" if is_ranked else "sqnr" if document.get("recipe") else "spread", room
        tell("note", f"These are the worst {top} tensors, by {sort}. --sort name shows all.")
    document = tables.arranged(document, sort := sort or "name", top)
    if html:
        from ptq_cli.report.page import html_page

        save(html, html_page(inspector.name, document, inspector.channel_ranges))
    if csv:
        save(csv, spreadsheet(document))
    if json:
        print_json(document)
    elif html or csv:
        print_lines(*(f"Wrote {file}" for file in (html, csv) if file))
    elif tensor:
        tables.show_channels(document, sort, top)
    elif activations:
        tables.show_inputs(document)
    else:
        tables.show_tensors(document)


def evaluate(
    context: Context,
    path: options.ReleaseOrGguf,
    against: Annotated[str, Option(metavar="SOURCE", help="The model that it was made from.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="As for --calib, but other data than that.")],
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    column: options.Column = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="vllm runs a folder there, and ptq simulates a GGUF file.")
    ] = None,
    speed: Annotated[
        bool, Option("--speed/--no-speed", help="Time both models in the runtime, if one runs it.")
    ] = True,
    per_layer: Annotated[bool, Option("--per-layer", help="Show where error enters.")] = False,
    gguf_template: options.GgufTemplate = None,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Measure what the result has lost, and how fast it runs."""
    from ptq_cli.cli.summaries import show_evaluation

    keys = options.given(context, "samples", "seq_len", "column", "per_layer", "gguf_template", "target", "speed")
    keys |= options.model_arguments(context)
    with reporting() as progress:
        document = ptq_cli.evaluate(path, against, data, **keys, progress=progress)
    for note in document["notes"]:
        tell("warning", note)
    (print_json if json else show_evaluation)(document)


def verify(
    context: Context,
    path: Annotated[
        str,
        Argument(metavar="DIR", help="A release, an export, a GGUF file, or another tool's compressed-tensors folder."),
    ],
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="Measure errors from the files, against this.")
    ] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Check for transformers, vllm or sglang.")] = None,
    run: Annotated[bool, Option("--run", help="Load it and use it: generate, encode or a forward pass.")] = False,
    tensor_parallel: options.TensorParallel = None,
    gguf_template: options.GgufTemplate = None,
    min_sqnr: options.MinSqnr = None,
    max_kl: Annotated[float | None, Option(metavar="NATS", help="Gate: needs --against and --data.")] = None,
    max_perplexity_increase: options.MaxPerplexityIncrease = None,
    min_cosine: options.MinCosine = None,
    min_neighbour_agreement: options.MinNeighbourAgreement = None,
    max_score_drop: options.MaxScoreDrop = None,
    max_size: options.MaxSize = None,
    min_coverage: options.MinCoverage = None,
    no_fallbacks: options.NoFallbacks = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Take a recipe's gates and target; flags override.")
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Other data than the calibration's.")] = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    column: options.Column = None,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Check a release: hashes, structure, a runtime's rules and gates."""
    from ptq_cli.cli.checks import Reports, show_checks
    from ptq_cli.recipe.model import OUTPUT_GATES
    from ptq_cli.targets.registry import target_named

    recipe = ptq_cli.Recipe.load(config) if config is not None else ptq_cli.Recipe()
    gates = recipe.given().get("gates", {}) | options.given(context, "data", "samples", "seq_len", "column")
    gates |= options.given(context, *options.GATES)
    if data is not None and not gates.keys() & set(OUTPUT_GATES):
        raise ptq_cli.InputError("--data is for a gate on the outputs, such as --max-kl. Give one, or use `ptq eval`.")
    reports = Reports(f"ptq verify {path}", junit, markdown)
    with reports.on_failure(show_checks, json), reporting() as progress:
        document = ptq_cli.verify(
            path,
            against=against,
            target=target if target is not None or not target_named(recipe.target).loads_folders else recipe.target,
            run=run,
            tensor_parallel=tensor_parallel or recipe.tensor_parallel,
            gates=gates,
            gguf_template=gguf_template or recipe.gguf_template,
            **options.model_arguments(context),
            progress=progress,
        )
    reports.on_success(document, show_checks, json)


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A folder that `ptq quantize` wrote, or any GGUF file.")],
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
    from ptq_cli.pipeline.diff import diff as compare

    limits = (max_sqnr_drop, max_scale_change, max_size_increase)
    if not all(limit is None or math.isfinite(limit) for limit in limits):
        raise ptq_cli.InputError("A limit has to be a finite number.")
    reports, show = Reports(f"ptq diff {old} {new}", junit, markdown), partial(show_diff, top=top)
    with reports.on_failure(show, json):
        document = compare(old, new, *limits)
    reports.on_success(document, show, json)


def export(
    context: Context,
    path: options.Release,
    to: Annotated[Literal[tuple(EXPORTS)], Option(help=_FORMATS)],  # type: ignore[valid-type]
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="A new folder, or for gguf a new file.")],
    embeddings: Annotated[
        Literal["q8_0", "int8", "int4", "float"] | None,
        Option(help="How embeddings are stored. The default is q8_0 for gguf, and int8 for onnx and mlx."),
    ] = None,
    unsigned: Annotated[
        bool | None,
        Option(
            "--unsigned/--signed",
            help="For onnx with 8-bit activations. uint8 weights, the default, are right on any CPU. "
            "int8 ones are faster with VNNI, and wrong on x86 without it.",
            show_default=False,
        ),
    ] = None,
    model_factory: options.ModelFactory = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="For onnx: a factory's model is traced on this.")
    ] = None,
    trust_remote_code: Annotated[
        bool | None, Option("--trust-remote-code", help="Run the code that ships with the model.")
    ] = None,
    include: options.Include = None,
    name: options.Name = None,
    threads: options.Threads = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a quantized model in another format."""
    from ptq_cli.cli import summaries
    from ptq_cli.pipeline.export import export as write_export

    given = options.given(context, "embeddings", "unsigned", "model_factory", "data", "trust_remote_code")
    if threads:  # before torch or ONNX Runtime is imported
        os.environ["OMP_NUM_THREADS"] = str(threads)
    with reporting() as progress:
        document = write_export(path, to, output.expanduser(), progress, include=include or (), name=name, **given)
    (print_json if json else summaries.show_export)(document)
