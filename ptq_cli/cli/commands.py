"""The commands and their flags. Each imports the library when it runs, which keeps --help quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import ptq_cli
from ptq_cli.base.sizes import parse_size
from ptq_cli.cli import options, release_commands
from ptq_cli.cli.progress import reporting
from ptq_cli.cli.terminal import print_json, print_lines, tell

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ptq {ptq_cli.__version__}")
        raise typer.Exit


def _load_plugins(paths: list[Path] | None) -> None:
    from ptq_cli.base.user_code import run_file

    for path in paths or ():
        run_file(path)


@app.callback()
def ptq(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Post-training quantization for safetensors checkpoints.

    \b
    ptq quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme w4a16
    ptq inspect SmolLM2-135M-Instruct-w4a16
    """


@app.command()
def quantize(
    context: typer.Context,
    source: Annotated[str, Argument(help="A .safetensors file, shard index, model folder or Hugging Face id.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: <name>-<scheme>, here.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="See `ptq methods`. Default: mse, or realign with --calib.")
    ] = None,
    scheme: Annotated[str | None, Option(metavar="NAME", help="See `ptq methods`. Default: w8a16.")] = None,
    bits_per_weight: Annotated[
        float | None, Option(metavar="X", help="Choose each layer's scheme, for at most this mean.")
    ] = None,
    fit: Annotated[str | None, Option(metavar="SIZE", help="The same, for weight files of at most this size.")] = None,
    sensitivity: Annotated[
        str | None, Option(metavar="FILE", help="Keep a budget's measurements here, and not in the cache.")
    ] = None,
    granularity: Annotated[
        str | None, Option(metavar="NAME", help="What shares a scale: tensor, channel, group or tile.")
    ] = None,
    group_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: the largest of 128, 64, 32 that fits.")
    ] = None,
    asymmetric: Annotated[bool | None, Option("--asymmetric/--symmetric", help="Store zero points, or not.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Keep layers in float: a glob or re:REGEX. Repeatable.")
    ] = None,
    quantize_vision: Annotated[
        bool | None, Option("--quantize-vision", help="Take a language model's vision and audio towers too.")
    ] = None,
    config: Annotated[str | None, Option(metavar="FILE|PRESET", help="A recipe; flags override it.")] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="The runtime: auto, transformers, vllm, sglang or ptq.")
    ] = None,
    tensor_parallel: options.TensorParallel = None,
    calib: Annotated[
        str | None, Option(metavar="DATA|self", help="Text, a table, images, tensors or a Hugging Face dataset id.")
    ] = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    column: options.Column = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Draws the samples. Default: 0.")] = None,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = "4GB",
    plugin: options.Plugins = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Processes on this machine, such as one for each GPU.")
    ] = None,
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="Keep each process under this.")] = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="The size of the weight files.")] = "5GB",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and write no model.")] = False,
    force: options.Force = False,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a quantized checkpoint and its manifest."""
    from ptq_cli.cli import summaries
    from ptq_cli.cli.checks import Reports, show_checks
    from ptq_cli.distributed.launch import process_group_for
    from ptq_cli.recipe.merge import with_flags

    _load_plugins(plugin)
    keys = {
        "method": method,
        "scheme": scheme,
        "granularity": granularity,
        "group_size": group_size,
        "asymmetric": asymmetric,
        "ignore": ignore,
        "quantize_vision": quantize_vision,
        "target": target,
        "tensor_parallel": tensor_parallel,
    }
    calibration = options.given(data=calib, samples=samples, seq_len=seq_len, column=column, seed=seed)
    budget = options.given(bits_per_weight=bits_per_weight, fit=fit, sensitivity=sensitivity)
    recipe = ptq_cli.Recipe(**options.given(**keys, calibration=calibration or None, budget=budget or None))
    if config is not None:
        recipe = with_flags(ptq_cli.Recipe.load(config), recipe)
    if (samples or seq_len or column) and not recipe.has_data:
        raise ptq_cli.InputError("--samples, --seq-len and --column describe calibration data. Give --calib too.")
    reports = Reports(f"ptq quantize {source}", junit, markdown)
    if (junit or markdown) and recipe.gates is None:
        recipe = ptq_cli.Recipe(**recipe.given(), gates={})
    is_leader = True
    try:
        with (
            process_group_for(None if dry_run else workers, context.obj) as world,
            reporting(is_leader := world.is_leader) as progress,
        ):
            document = ptq_cli.quantize(
                source,
                output,
                recipe,
                model_factory=model_factory,
                trust_remote_code=trust_remote_code,
                activation_memory=parse_size(activation_memory),
                device=device,
                threads=threads,
                max_shard_size=parse_size(max_shard_size),
                max_memory=None if max_memory is None else parse_size(max_memory),
                force=force,
                dry_run=dry_run,
                progress=progress,
                _world=world,
                _workers=workers or 1,
            )
    except ptq_cli.CheckError as error:
        if is_leader:
            reports.failed(error, show_checks, json)
        raise
    if not is_leader:
        return
    if "verification" in document:
        reports.save(document["verification"])
    for note in (*document["notes"], *document.get("verification", {}).get("notes", ())):
        tell("note", note)
    (print_json if json else summaries.show_plan if dry_run else summaries.show_result)(document)


@app.command()
def inspect(
    path: Annotated[str, Argument(help="A quantized folder, or a float checkpoint in any form.")],
    tensor: Annotated[str | None, Option(metavar="NAME", help="Show each channel of this tensor.")] = None,
    filter: Annotated[
        str | None, Option(metavar="PATTERN", help="Only names that contain this, or match the glob or re:REGEX.")
    ] = None,
    sort: Annotated[
        Literal["name", "sqnr", "clipped", "scale", "spread", "size"],
        Option(help="Worst or largest first. Spread is max over median."),
    ] = "name",
    top: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    activations: Annotated[bool, Option("--activations", help="Show input ranges and outlier channels.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained report.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the table for a spreadsheet.")] = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show scale ranges and errors, or a float model's weight ranges."""
    from ptq_cli.cli import tables
    from ptq_cli.cli.activations import show_inputs
    from ptq_cli.cli.report_files import require_writable, save
    from ptq_cli.report.formats import spreadsheet
    from ptq_cli.report.inspection import Inspector

    require_writable(html, csv)
    inspector = Inspector(path)
    document = tables.arranged(inspector.document(tensor, filter), sort, top)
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
        show_inputs(document)
    else:
        tables.show_tensors(document)


@app.command("eval")
def evaluate(
    path: Annotated[str, Argument(metavar="DIR", help="A folder that `ptq quantize` wrote.")],
    against: Annotated[str, Option(metavar="SOURCE", help="The model that it was made from.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="As for --calib, but other data than that.")],
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    column: options.Column = None,
    per_layer: Annotated[bool, Option("--per-layer", help="Show where error enters.")] = False,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = "4GB",
    device: options.Device = "auto",
    threads: options.Threads = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Measure how far the outputs moved."""
    from ptq_cli.cli.activations import show_evaluation

    with reporting() as progress:
        document = ptq_cli.evaluate(
            path,
            against,
            data,
            samples=samples or 128,
            seq_len=seq_len,
            column=column,
            per_layer=per_layer,
            model_factory=model_factory,
            trust_remote_code=trust_remote_code,
            activation_memory=parse_size(activation_memory),
            device=device,
            threads=threads,
            progress=progress,
        )
    for note in document["notes"]:
        tell("warning", note)
    (print_json if json else show_evaluation)(document)


app.command()(release_commands.verify)
app.command()(release_commands.diff)


@app.command()
def export(
    path: Annotated[str, Argument(metavar="DIR", help="A folder that `ptq quantize` wrote.")],
    to: Annotated[
        Literal["float", "gguf"], Option(help="float: the source's names, shapes and dtypes. gguf: for llama.cpp.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="A new folder, or for gguf a new file.")],
    embeddings: Annotated[
        Literal["q8_0", "float"] | None, Option(help="How gguf stores the embeddings and the head. Default: q8_0.")
    ] = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a quantized model in another format."""
    from ptq_cli.cli import summaries

    if embeddings and to != "gguf":
        raise ptq_cli.InputError("--embeddings applies only to --to gguf.")
    with reporting() as progress:
        if to == "gguf":
            from ptq_cli.export.to_gguf import export_gguf

            document = export_gguf(path, output.expanduser(), embeddings or "q8_0", progress)
        else:
            from ptq_cli.export.to_float import export_float

            document = export_float(path, output.expanduser(), progress)
    (print_json if json else summaries.show_export)(document)


@app.command()
def methods(
    name: Annotated[str | None, Argument(help="Print the YAML of this one.")] = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List methods, schemes, presets and scale strategies."""
    from ptq_cli.cli import summaries
    from ptq_cli.report.catalogue import catalogue, entry

    _load_plugins(plugin)
    document = catalogue() if name is None else entry(name)
    if json:
        print_json(document)
    elif name is None:
        summaries.show_catalogue(document)
    else:
        print(document["yaml"], end="")


@app.command()
def doctor(json: options.Json = False, debug: options.Debug = False) -> None:
    """Check each kernel back end by running it."""
    from ptq_cli.cli import summaries
    from ptq_cli.report.doctor import examine

    document = examine()
    (print_json if json else summaries.show_backends)(document)
    if any(backend["status"] == "failed" for backend in document["backends"]):
        raise typer.Exit(ptq_cli.CheckError.exit_code)
