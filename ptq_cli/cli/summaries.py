"""The summaries that `quantize`, `eval`, `export`, `methods` and `doctor` print."""

import re
import shlex
from collections import Counter

from ptq_cli.base.sizes import format_duration, format_size
from ptq_cli.base.text import printable
from ptq_cli.cli.checks import show_checks
from ptq_cli.cli.tables import kept_line, print_table
from ptq_cli.cli.terminal import console, print_lines
from ptq_cli.report.formats import (
    Document,
    budget_lines,
    bytes_lines,
    data_line,
    distillation_lines,
    quality_lines,
    scheme_label,
    schemes_line,
    score_line,
    totals_line,
)
from ptq_cli.targets.registry import target_named

_WORST_LAYERS, _SHOWN_CHARACTERS = 15, 600


def show_quantized(document: Document) -> None:
    if "sizes" in document:
        _show_ladder(document)
    elif "floats" in document:
        what = f"{document['output']}: {format_size(document['summary']['bytes'])} of {document['floats'].upper()}"
        lines = [f"Wrote {what}", "Run it with:", *(f"  {line}" for line in document["load_with"])]
        print_lines(*[f"Plan for {what}", "No model was written."] if document["dry_run"] else lines)
    else:
        (show_plan if document.get("dry_run") else show_result)(document)


def _show_ladder(document: Document) -> None:
    if "verification" in document:
        show_checks(document["verification"])
    print_lines(f"Plan for {document['output']}" if document["dry_run"] else f"{document['output']} holds:")
    for size in sorted(document["sizes"].values(), key=lambda each: each["bytes"]):
        quality, seconds = size.get("quality"), size.get("estimated_seconds")
        about = f", roughly {format_duration(seconds)} on its own" if seconds else ""
        if quality:
            about = f", {'probably ' * (quality['basis'] == 'weights')}{quality['verdict']}"
            about += "" if quality["kl"] is None else f", KL {quality['kl']:.3g}"
        print_lines(f"  {size['name']}: {format_size(size['bytes'])}{about}")
    print_lines(
        *["No model was written."] if document["dry_run"] else ["To add a size, run it again with that scheme."]
    )


def show_result(document: Document) -> None:
    quantized = {name: record for name, record in document["tensors"].items() if record["quantized"]}
    schemes, verdict = schemes_line(document), [*quality_lines(document), *filter(None, [document["advice"]])]
    if command := document.get("measure_with"):
        verdict.append(f"Measure it on data of your own with: {command}")
    how_to_load = ["Load it with:", *(f"  {line}" for line in document["load_with"])]
    if (server := target_named(document["recipe"].get("target")).serve_command) and document["architecture"]:
        how_to_load = ["Serve it with:", f"  {server} {shlex.quote(document['output'])}"]
    if command := document.get("export_with"):
        how_to_load = ["Export it with:", f"  {command}"]
    if document["layout"] == "gguf":
        how_to_load[0] = "Run it with:"
    if "verification" in document:
        show_checks(document["verification"])
    print_lines(
        f"Wrote {document['output']}: {schemes}, method {document['recipe']['method']}, on {document['backend']}",
        f"  {totals_line(document['summary'])}",
        *(f"  {line}" for line in bytes_lines(document) + budget_lines(document)),
        *([f"  {data_line(document['calibration'])}"] if document["calibration"] else []),
        *(f"  {line}" for line in distillation_lines(document)),
        *(f"  {line}" for line in _shipping_lines(document)),
        *_worst_layers(quantized),
        *how_to_load,
        *(
            []
            if "exported_to" in document
            else [f"See every layer with: ptq inspect {shlex.quote(document['output'])}"]
        ),
        *verdict,
    )


def _worst_layers(quantized: Document) -> list[str]:
    if shares := {name: each["loss_share"] for name, each in quantized.items() if "loss_share" in each}:
        worst = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
        return ["Worst layers, by their share of the loss:", *(f"  {shares[name]:6.1%}  {name}" for name in worst)]
    worst = sorted(quantized, key=lambda name: quantized[name]["sqnr_db"])[:3]
    title = "Worst layers, by SQNR (the weights' power over their error's):"
    return [title, *(f"  {quantized[name]['sqnr_db']:5.1f} dB  {name}" for name in worst)]


def show_plan(document: Document) -> None:
    from rich.table import Table

    disk, memory = (format_size(document["needs"][key]) for key in ("disk_bytes", "memory_bytes"))
    spilled, whole = (document["needs"][key] for key in ("temporary_disk_bytes", "distillation_bytes"))
    gpu = document["needs"].get("gpu_memory_bytes")
    sample, seconds = document["first_sample"], document["estimated_seconds"]
    rows: Counter[tuple[str, ...]] = Counter()
    for name, record in document["tensors"].items():
        if record["quantized"]:
            pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name).removesuffix(".weight")
            rows[printable(pattern), scheme_label(record), record["strategy"], f"{record['bits_per_weight']:.2f}"] += 1
    table = Table("count", "layers", "scheme", "strategy", "bits", box=None, pad_edge=False)
    table.columns[0].justify = "right"
    table.columns[1].overflow = "fold"
    for cells, count in sorted(rows.items()) if document["budget"] else rows.items():
        table.add_row(str(count), *cells)
    print_lines(f"Plan for {document['output']}, in the {document['layout']} layout")
    console().print(table)
    print_lines(
        kept_line(document["tensors"]),
        totals_line(document["summary"]),
        *bytes_lines(document),
        *budget_lines(document),
        *([data_line(document["calibration"])] if document["calibration"] else []),
        *(["The first sample, as the model will see it:", *_shortened(sample)] if sample else []),
        *_shipping_lines(document),
        f"It needs {disk} of disk and about {memory} of memory.",
        *([f"It needs about {format_size(gpu)} of GPU memory."] if gpu else []),
        *([] if seconds is None else [f"It will take roughly {format_duration(seconds)} on this machine."]),
        *([f"Calibration needs about {format_size(spilled)} more disk, in TMPDIR."] if spilled else []),
        *([f"Distillation holds the whole model, in about {format_size(whole)} on each device."] if whole else []),
        "No model was written.",
    )


def _shipping_lines(document: Document) -> list[str]:
    lines = [f"Files that ship with it: {', '.join(copied)}"] if (copied := document.get("copied")) else []
    if count := document.get("left_behind"):
        lines.append(
            f"{count:,} other {'file stays' if count == 1 else 'files stay'} behind. --include PATTERN adds files."
        )
    return lines


def _shortened(text: str) -> list[str]:
    """Its lines, indented, with the middle of a long text left out."""
    if (left_out := len(text) - 2 * _SHOWN_CHARACTERS) > 0:
        text = f"{text[:_SHOWN_CHARACTERS]} [{left_out:,} more characters] {text[-_SHOWN_CHARACTERS:]}"
    return [f"  | {line}" for line in text.split("\n")]


def show_evaluation(document: Document) -> None:
    if "layers" in document:
        _show_layers(document)
    lines = [data_line(document["data"]), f"Ran in           {document['runtime']}"]
    lines += [f"Task             {score_line(each)}" for each in document.get("scores", ())]
    if "kl" in document:
        spread = "" if document["kl_standard_error"] is None else f" +- {document['kl_standard_error']:.2g}"
        lines.append(f"KL               {document['kl']:.4g}{spread} (99th percentile {document['kl_p99']:.3g})")
        lines.append(f"Top-1 agreement  {document['top1_agreement']:.2%}")
    if "general_kl" in document:
        lines.append(f"KL, general text {document['general_kl']:.4g}")
    for key, form in (("perplexity", ".3f"), *[("accuracy", ".2%")] * ("scores" not in document)):
        if key in document:
            lines.append(f"{key.capitalize():17}{document[key]:{form}} (original {document[f'original_{key}']:{form}})")
    if "routing_changed" in document:
        lines.append(f"Routing changed  for {document['routing_changed']:.2%} of the tokens in a layer of experts")
    if "embedding_cosine" in document:
        lines.append(
            "Embeddings       cosine {embedding_cosine:.5f} (lowest {embedding_cosine_min:.5f})".format_map(document)
        )
    if document.get("neighbours"):
        lines.append(
            f"Neighbours       {document['neighbour_agreement']:.2%} of the nearest {document['neighbours']} stay"
        )
    if "cosine" in document:
        lines.append(f"Output SQNR      {_decibels(document)} dB, cosine {document['cosine']:.5f}")
    if unmeasured := document.get("unmeasured"):
        lines.append(f"Verdict          none: the data never ran through {len(unmeasured)} quantized layers")
    elif document["verdict"]:
        lines.append(f"Verdict          {document['verdict']}")
    print_lines(*lines, *_speed_lines(document.get("speed")))


def _speed_lines(speed: Document | None) -> list[str]:
    if not speed:
        return []
    key, unit = ("per_second", "samples") if "per_second" in speed["result"] else ("tokens_per_second", "tokens")
    now, before = (speed[each][key] for each in ("result", "original"))
    memory = (format_size(speed[each]["memory_bytes"]) for each in ("result", "original"))
    return [
        f"Speed            {now:.4g} {unit} a second, {now / before:.2f} times the original's {before:.4g}",
        "Memory           {} (original {})".format(*memory),
    ]


def _show_layers(document: Document) -> None:
    measured = {name: each for name, each in document["layers"].items() if each["sqnr_db"] is not None}
    worst = dict(sorted(measured.items(), key=lambda item: item[1]["sqnr_db"])[:_WORST_LAYERS])
    for title, heading, entries in (
        ("layer", "The layers that add most error, each given the original's input:", worst),
        ("block", "The error that has piled up after each block:", document["blocks"]),
    ):
        if entries:
            names = [name.removesuffix(".weight") or "(the model)" for name in entries]
            print_table([heading], {title: names, "SQNR dB": list(map(_decibels, entries.values()))})
            print_lines("")


def _decibels(figures: Document) -> str:
    return "-" if figures["sqnr_db"] is None else f"{figures['sqnr_db']:.1f}"


def show_export(document: Document) -> None:
    types = "".join(f", {count} {name}" for name, count in document.get("types", {}).items())
    print_lines(f"Wrote {document['output']}: {format_size(document['bytes'])}{types}{' tensors' if types else ''}")
    for line in _shipping_lines(document):
        print_lines(f"  {line}")
    for name, graph in document.get("graphs", {}).items():
        print_lines(
            f"  {name} gives the release's outputs in ONNX Runtime, within {10 ** (2 - graph['sqnr_db'] / 20):.2g}%"
        )


def show_catalogue(document: Document) -> None:
    from rich.table import Table

    uses = {"methods": "--method", "schemes": "--scheme", "presets": "--config", "strategies": "scales.strategy"}
    for section, entries in document.items():
        table = Table(section.capitalize(), f"({uses[section]})", box=None, pad_edge=False)
        for name, description in entries.items():
            table.add_row(printable(name), printable(description))
        console().print(table, "")
    print_lines("`ptq methods NAME` prints the YAML of any of them.")


def show_backends(document: Document) -> None:
    print_lines(
        ", ".join(f"{name} {version}" for name, version in document["versions"].items()),
        *(f"{each['name']:10}{each['status']:13}{each['detail']}".rstrip() for each in document["backends"]),
    )
