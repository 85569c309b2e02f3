"""What `ptq inspect` prints."""

import math
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.base.text import printable
from ptq_cli.cli.terminal import console, print_lines
from ptq_cli.report.formats import (
    Document,
    budget_lines,
    bytes_lines,
    data_line,
    quality_lines,
    scheme_label,
    totals_line,
)
from ptq_cli.report.shares import widening_lines

_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_NARROWEST_NAME = 14


def arranged(document: Document, sort: str, top: int | None) -> Document:
    """The document with its tensors in order, and cut to the first `top`."""
    stem = "scale" if document["kind"] == "quantized" else "peak"
    if sort in ("loss", "sqnr", "clipped") and not document.get("recipe"):
        raise InputError(
            f"A checkpoint with no ptq manifest has no {sort} figure. Sort by name, scale, spread or size."
        )
    if "tensor" in document or (sort == "name" and top is None):
        return document
    orders: dict[str, Callable[[Document], float]] = {
        "name": lambda record: 0,
        "sqnr": lambda record: record["sqnr_db"],
        "loss": lambda record: -record.get("loss_share", 0),
        "clipped": lambda record: -record["clipped"],
        "scale": lambda record: -record[f"{stem}_max"],
        "spread": lambda record: -record[f"{stem}_max"] / (record[f"{stem}_median"] or math.inf),
        "size": lambda record: -math.prod(record["shape"]),
    }
    tensors = document["tensors"]
    measured = [name for name in tensors if f"{stem}_max" in tensors[name]]
    measured.sort(key=lambda name: orders[sort](tensors[name]))
    names = measured[:top] if top else list(dict.fromkeys([*measured, *tensors]))
    return document | {"tensors": {name: tensors[name] for name in names}}


def show_tensors(document: Document) -> None:
    is_float = document["kind"] == "float"
    stem, summary = "peak" if is_float else "scale", document["summary"]
    shown = {name: record for name, record in document["tensors"].items() if f"{stem}_max" in record}
    heading, names = short_names(list(shown))
    columns, records = {"tensor": names}, shown.values()
    lines = [f"{format_size(summary['bytes'])}, {summary['weights']:,} weights" if is_float else totals_line(summary)]
    lines += bytes_lines(document) + budget_lines(document)
    lines += textwrap.wrap(" ".join(quality_lines(document)), console().width, break_on_hyphens=False)
    if not is_float:
        labels = [scheme_label(record) for record in records]
        if len(set(labels)) == 1:
            lines.append(f"Scheme: {labels[0]}")
        else:
            columns["scheme"] = list(map(printable, labels))
    columns["shape"] = [
        f"{r['experts']} experts" if "experts" in r else "x".join(map(str, r["shape"])) for r in records
    ]
    if any(record.get("tokens") for record in records):
        columns["tokens"] = [_span(record.get("tokens", [])) for record in records]
    for end in ("min", "median", "max"):
        columns[end] = [_number(record[f"{stem}_{end}"]) for record in records]
    columns[f"{stem}s"] = [_sparkline(record[f"{stem}_histogram"]) for record in records]
    legend = "min, median, max and the histogram are of |scale|."
    if is_float:
        columns["outliers"] = [
            "NaN/Inf" if r["non_finite_channels"] else str(len(r["outliers"]) or "") for r in records
        ]
        legend = "A peak is a channel's largest |weight|; an outlier's is 4x the median or more."
    elif document["recipe"] is not None:
        columns["SQNR"] = [f"{record['sqnr_db']:.1f}" + ("!" if record["fallback"] else "") for record in records]
        columns["clip%"] = [f"{100 * record['clipped']:.2f}" for record in records]
        legend += " SQNR is the weights' power over their error's, in dB: higher is better. clip% lie beyond the grid."
        if any("loss_share" in record for record in records):
            del columns["clip%"]
            columns["loss%"] = [f"{100 * r['loss_share']:.1f}" if "loss_share" in r else "" for r in records]
            legend = legend.replace("clip% lie beyond the grid", "loss% is the layer's share of what the model lost")
        legend += " --activations shows what calibration saw." if document["calibration"] else ""
    if any("experts" in record for record in records):
        legend += " A row of experts has the SQNR of the worst; --experts opens it."
    print_table(lines + heading, columns)
    footer = [legend, *([] if is_float else [kept_line(document["tensors"]), *document["notes"]])]
    console().print("\n".join(printable(line) for line in footer if line), style="dim")
    print_lines(*widening_lines(document))


def show_channels(document: Document, sort: str, top: int | None) -> None:
    name, marked = document["tensor"], set(document["outliers"])
    record = document["tensors"][name]
    lines = [f"{name}: {'x'.join(map(str, record['shape']))}, "]
    if document["kind"] == "float":
        values = np.array(document["ranges"], np.float64)
        lines[0] += record["dtype"]
        figures = {"lowest": values[:, 0], "highest": values[:, 1]}
    else:
        values = np.abs(document["scales"]).reshape(len(document["scales"]), -1)
        lines[0] += scheme_label(record)
        if record["sqnr_db"] is not None:
            lines[0] += f", SQNR {record['sqnr_db']:.1f} dB, {record['clipped']:.2%} clipped"
            worst = ", ".join(f"{each['channel']} ({each['sqnr_db']:.1f} dB)" for each in record["worst_channels"])
            lines += [
                f"{title}: {text}"
                for title, text in (("Worst channels", worst), ("Fallback", record["fallback"]))
                if text
            ]
        if inputs := record["inputs"]:
            outlying = ", ".join(map(str, inputs["outlier_channels"])) or "none"
            lines.append(f"Input from {inputs['minimum']:.3g} to {inputs['maximum']:.3g}; outlier channels: {outlying}")
        figures = {"|scale|": values[:, 0]}
        if values.shape[1] > 1:
            figures = {"min": values.min(axis=1), "median": np.median(values, axis=1), "max": values.max(axis=1)}
    lines.append(f"Outliers, at 4x the median channel or more: {len(marked)} of {len(values)}")
    peaks = np.nan_to_num(np.abs(values).max(axis=1))
    order = (np.arange(len(peaks)) if sort == "name" else np.argsort(-peaks, kind="stable"))[:top]
    block, longest = _bars()[-1], peaks.max() or 1.0
    columns = {"channel": [str(channel) for channel in order]}
    columns |= {title: [f"{value:.3e}" for value in column[order]] for title, column in figures.items()}
    columns[" "] = [
        f"{block * math.ceil(24 * peaks[i] / longest):24} {'outlier' if i in marked else '':7}" for i in order
    ]
    print_table(lines, columns)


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


def short_names(names: list[str]) -> tuple[list[str], list[str]]:
    """A line on the start that all names share, if there is one, and the names without it."""
    levels = zip(*(name.split(".")[:-2] for name in names), strict=False)
    prefix = "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    short = [printable(name.removeprefix(prefix).removesuffix(".weight")) for name in names]
    return [f"Names start with {prefix}"] if prefix else [], short


def kept_line(tensors: dict[str, Document]) -> str:
    reasons = Counter(record["reason"] for record in tensors.values() if not record["quantized"])
    return "Kept: " + "; ".join(f"{reason} ({count})" for reason, count in reasons.items()) if reasons else ""


def print_table(heading: list[str], columns: dict[str, list[str]]) -> None:
    """Rich's Table takes over a millisecond a row, so the cells are lined up here.

    A name that is too long for its column gets a line of its own, and is never cut.
    """
    from rich.text import Text

    out = console()
    widths = [max(map(len, (title, *cells))) for title, cells in columns.items()]
    gap = " " * (2 if sum(widths) + 2 * len(widths) <= out.width else 1)
    room = out.width - sum(width + len(gap) for width in widths[1:])
    widths[0] = min(widths[0], max(room, _NARROWEST_NAME))

    def line(cells: Sequence[str]) -> str:
        first = cells[0].ljust(widths[0]) if len(cells[0]) <= widths[0] else f"{cells[0]}\n{'':{widths[0]}}"
        others = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return gap.join([first, *others]).rstrip()

    text = Text("".join(f"{printable(entry)}\n" for entry in heading))
    if next(iter(columns.values())):
        text.append(line(list(columns)), style="bold")
        for row in zip(*columns.values(), strict=True):
            text.append("\n" + line(row), style="yellow" if row[-1].endswith(("outlier", "Inf")) else None)
    out.print(text, soft_wrap=True)


def _span(counts: list[int]) -> str:
    return "-".join(map(str, sorted({min(counts), max(counts)}))) if counts else ""


def _number(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e+")


def _bars() -> str:
    return _BARS if (getattr(sys.stdout, "encoding", None) or "").lower().startswith("utf") else _PLAIN_BARS


def _sparkline(counts: list[int]) -> str:
    bars, tallest = _bars(), max(counts, default=0) or 1
    return "".join(bars[math.ceil((len(bars) - 1) * count / tallest)] for count in counts)
