"""What the terminal shows about activations and outputs: `inspect --activations`, and `eval`."""

from ptq_cli.base.errors import InputError
from ptq_cli.cli.tables import print_table, short_names
from ptq_cli.cli.terminal import print_lines
from ptq_cli.report.formats import Document

_WORST_LAYERS = 15


def show_inputs(document: Document) -> None:
    if document["kind"] == "float" or document["calibration"] is None:
        raise InputError("Activations are recorded only in a release that was made with --calib.")
    inputs = {name: record["inputs"] for name, record in document["tensors"].items() if record.get("inputs")}
    heading, names = short_names(list(inputs))
    columns = {
        "input of": names,
        "min": [f"{each['minimum']:.3g}" for each in inputs.values()],
        "max": [f"{each['maximum']:.3g}" for each in inputs.values()],
        "median": [f"{each['median_peak']:.3g}" for each in inputs.values()],
    }
    if any(each["scale"] for each in inputs.values()):
        columns["scale"] = [f"{each['scale']:.2e}" if each["scale"] else "" for each in inputs.values()]
    columns["outliers"] = [str(each["outlier_count"] or "") for each in inputs.values()]
    columns["largest"] = [",".join(map(str, each["outlier_channels"][:3])) for each in inputs.values()]
    print_table([data_line(document["calibration"]), *heading], columns)
    print_lines("median is that of the channels' peaks; an outlier channel has 4x that or more.")


def data_line(record: Document) -> str:
    if "samples" not in record:
        return f"Data: {record['data']}"
    tokens = f"; {record['tokens_used']:,} tokens used, {record['tokens_dropped']:,} dropped"
    return f"Data: {record['samples']} samples of {record['data']}{tokens if record['tokens_used'] else ''}"


def show_evaluation(document: Document) -> None:
    if "layers" in document:
        _show_layers(document)
    lines = [data_line(document["data"])]
    if "kl" in document:
        spread = "" if document["kl_standard_error"] is None else f" +- {document['kl_standard_error']:.2g}"
        lines.append(f"KL               {document['kl']:.4g}{spread} (99th percentile {document['kl_p99']:.3g})")
        lines.append(f"Top-1 agreement  {document['top1_agreement']:.2%}")
    for key, form in (("perplexity", ".3f"), ("accuracy", ".2%")):
        if key in document:
            lines.append(f"{key.capitalize():17}{document[key]:{form}} (original {document[f'original_{key}']:{form}})")
    if "cosine" in document:
        lines.append(f"Output SQNR      {_decibels(document)} dB, cosine {document['cosine']:.5f}")
    print_lines(*lines)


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
