"""The list of commands, and those about ptq itself. Each imports the library as it runs, which keeps --help quick."""

from typing import Annotated

import typer
from typer import Argument, Option

import ptq_cli
from ptq_cli.cli import options, release_commands
from ptq_cli.cli.grouped_help import GroupedHelp
from ptq_cli.cli.quantize_command import quantize
from ptq_cli.cli.terminal import print_json

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ptq {ptq_cli.__version__}")
        raise typer.Exit


@app.callback()
def ptq(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Post-training quantization for safetensors checkpoints.

    \b
    ptq quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme w4a16
    ptq inspect SmolLM2-135M-Instruct-w4a16
    """


app.command(cls=GroupedHelp)(quantize)
app.command()(release_commands.inspect)
app.command("eval")(release_commands.evaluate)
app.command()(release_commands.verify)
app.command()(release_commands.diff)
app.command()(release_commands.export)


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

    options.run_plugins(plugin)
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
