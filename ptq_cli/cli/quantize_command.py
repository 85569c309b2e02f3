"""`ptq quantize`: from its flags to a recipe and a run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ptq_cli
from ptq_cli.base.sizes import parse_size
from ptq_cli.cli import options
from ptq_cli.cli.progress import reporting
from ptq_cli.cli.terminal import print_json, tell


def quantize(
    context: Context,
    source: Annotated[str, Argument(help="A .safetensors file, shard index, model folder or Hugging Face id.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR|FILE.gguf", help="Default: <name>-<scheme>, here.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="See `ptq methods`. Default: mse, or realign with --calib.")
    ] = None,
    effort: Annotated[
        str | None, Option(metavar="LEVEL", help="fast, normal or best: picks a method and sample counts.")
    ] = None,
    scheme: Annotated[
        str | None,
        Option(metavar="NAME", help="Such as w4a16 or Q4_K_M, a list with commas, or ladder. Default: w8a16."),
    ] = None,
    bits: Annotated[int | None, Option(min=2, max=8, metavar="N", help="The scheme wNa16.")] = None,
    max_kl: Annotated[
        float | None, Option(metavar="NATS", help="Find the smallest model within this. With a scheme or size, a gate.")
    ] = None,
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
    quantize_head: Annotated[
        bool | None, Option("--quantize-head", help="Take a language model's untied head too. GGUF always does.")
    ] = None,
    keep_dtype: Annotated[
        str | None, Option(metavar="bf16|fp16", help="Narrow the float32 tensors that stay in float.")
    ] = None,
    gguf_template: options.GgufTemplate = None,
    config: Annotated[str | None, Option(metavar="FILE|PRESET", help="A recipe; flags override it.")] = None,
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="The runtime: auto, transformers, vllm, sglang, gguf, onnx, mlx or ptq."),
    ] = None,
    tensor_parallel: options.TensorParallel = None,
    data: Annotated[
        str | None,
        Option(
            "--calib",
            metavar="DATA|self",
            help="Text, a table, images, audio, tensors, a dataset id or an importance matrix.",
        ),
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, metavar="N", help="How many samples to draw. The default follows the model's width.")
    ] = None,
    seq_len: Annotated[int | None, Option(min=2, metavar="N", help="Tokens in one. Default: 512 or 1024.")] = None,
    column: options.Column = None,
    self_written: Annotated[
        float | None,
        Option(
            min=0,
            metavar="RATIO",
            help="Tokens that a language model writes for each of yours. Default: 0.5, or 0 past 2 B weights.",
        ),
    ] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Draws the samples. Default: 0.")] = None,
    gate_data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Judge the result on this, and not on held-back samples.")
    ] = None,
    min_sqnr: options.MinSqnr = None,
    max_perplexity_increase: options.MaxPerplexityIncrease = None,
    min_cosine: options.MinCosine = None,
    min_neighbour_agreement: options.MinNeighbourAgreement = None,
    max_score_drop: options.MaxScoreDrop = None,
    max_size: options.MaxSize = None,
    min_coverage: options.MinCoverage = None,
    no_fallbacks: options.NoFallbacks = None,
    card: Annotated[bool, Option("--card", help="Write a model card for the Hub.")] = False,
    base_model: Annotated[
        str | None, Option(metavar="ID", help="For the card, the id on the Hub of a local source or adapter's base.")
    ] = None,
    name: options.Name = None,
    include: options.Include = None,
    model_factory: options.ModelFactory = None,
    trust_remote_code: options.Trust = False,
    activation_memory: options.ActivationMemory = None,
    plugin: options.Plugins = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Processes on this machine, such as one for each GPU.")
    ] = None,
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="Keep each process under this.")] = None,
    max_shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="The size of the weight files. Default: 5GB, and one GGUF file.")
    ] = None,
    export: Annotated[bool, Option("--export", help="With --target onnx or mlx, write that folder itself.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and write no model.")] = False,
    force: options.Force = False,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a quantized checkpoint and its manifest."""
    from ptq_cli.checkpoint.early_hashes import begin_hashing

    if threads != 1 and not dry_run:
        begin_hashing(Path(source))

    from ptq_cli.cli import summaries
    from ptq_cli.cli.checks import Reports, show_checks
    from ptq_cli.distributed.launch import process_group_for
    from ptq_cli.distributed.worker import Worker
    from ptq_cli.models.code import ModelCode
    from ptq_cli.pipeline.job import Delivery
    from ptq_cli.pipeline.quantize import quantize_as

    options.run_plugins(plugin)
    recipe = _recipe(context)
    reports = Reports(f"ptq quantize {source}", junit, markdown)
    if (junit or markdown) and recipe.gates is None:
        recipe = ptq_cli.Recipe(**recipe.given(), gates={})
    with (
        reports.on_failure(show_checks, json),
        process_group_for(None if dry_run else workers, context.obj) as world,
        reporting(world.is_leader) as progress,
    ):
        sizes = activation_memory, max_memory, max_shard_size
        activations, memory, shards = (None if size is None else parse_size(size) for size in sizes)
        delivery = Delivery(shards, card, base_model, name, include or (), force, dry_run, export)
        worker = Worker.of(world, workers or 1, device, threads, activations, memory, progress)
        document = quantize_as(worker, source, output, recipe, ModelCode.of(model_factory, trust_remote_code), delivery)
    if not world.is_leader:
        return
    if "verification" in document:
        try:
            reports.save(document["verification"])
        except ptq_cli.MachineError as error:
            raise ptq_cli.MachineError(f"{document['output']} is written, and passed its checks. {error}") from None
    for note in (*document["notes"], *document.get("verification", {}).get("notes", ())):
        tell("note", note)
    (print_json if json else summaries.show_quantized)(document)


def _recipe(context: Context) -> "ptq_cli.Recipe":
    from ptq_cli.recipe.merge import with_flags

    flags = context.params
    keys = options.given(context, "method", "scheme", "granularity", "group_size", "asymmetric", "ignore", "effort")
    keys |= options.given(context, "quantize_vision", "quantize_head", "keep_dtype", "gguf_template", "target")
    keys |= options.given(context, "tensor_parallel")
    if flags["bits"] and keys.setdefault("scheme", scheme := f"w{flags['bits']}a16") != scheme:
        raise ptq_cli.InputError("--bits names a scheme. Give either it or --scheme.")
    sampling = options.given(context, "samples", "seq_len", "column")
    sections = {
        "calibration": options.given(context, "data", "seed", "self_written") | sampling,
        "budget": options.given(context, "bits_per_weight", "fit", "sensitivity"),
        "gates": options.given(context, *options.GATES)
        | ({"data": flags["gate_data"]} | sampling if flags["gate_data"] else {}),
    }
    recipe = ptq_cli.Recipe(**keys, **{name: section for name, section in sections.items() if section})
    if flags["config"] is not None:
        recipe = with_flags(ptq_cli.Recipe.load(flags["config"]), recipe)
    if sampling and not (recipe.has_data or flags["gate_data"]):
        raise ptq_cli.InputError("--samples, --seq-len and --column describe calibration data. Give --calib too.")
    if flags["self_written"] is not None and not recipe.has_data:
        raise ptq_cli.InputError("--self-written adds to calibration data. Give --calib too.")
    budget = recipe.given().get("budget", {})
    if flags["max_kl"] is not None and not (recipe.scheme or budget.keys() & {"bits_per_weight", "fit"}):
        gates = {key: value for key, value in recipe.given()["gates"].items() if key != "max_kl"}
        recipe = ptq_cli.Recipe(**recipe.given() | {"budget": budget | {"max_kl": flags["max_kl"]}, "gates": gates})
    return recipe
