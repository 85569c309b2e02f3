"""`ptq inspect --html`: one page that needs no script and no network."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from ptq_cli.base.sizes import format_size
from ptq_cli.base.text import printable
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.report.formats import Document, quality_lines, scheme_label
from ptq_cli.report.shares import widening_lines

_SHADES = 8
_BUCKETS, _STRIP_HEIGHT = 96, 30
_MOST_STRIPS = 1500
_MOST_LISTED = 10
_MOST_COLUMNS = 96


@dataclass(frozen=True)
class _Measure:
    """`badness` rises as a layer gets worse, and `label` turns it back into what people read."""

    title: str
    badness: dict[str, float]
    label: Callable[[float], str]


def html_page(title: str, document: Document, channel_ranges: Callable[[str], np.ndarray]) -> str:
    """`channel_ranges` gives the least and greatest magnitude in each of a tensor's channels, as [channels, 2]."""
    stem = "peak" if document["kind"] == "float" else "scale"
    records = {name: record for name, record in document["tensors"].items() if f"{stem}_max" in record}
    error = _error(records, stem)
    worst = sorted(records, key=error.badness.__getitem__, reverse=True)
    anchors = {name: f"t{index}" for index, name in enumerate(worst[:_MOST_STRIPS])}
    blocks: dict[str, list[Document]] = {}
    for name in filter(anchors.__contains__, records):
        row = _row(name, records[name], stem, anchors) | {"strip": _strip(channel_ranges(name))}
        family, index, _ = _place(name)
        blocks.setdefault(f"{family}.{index}".strip(".") or "Other layers", []).append(row)
    inputs = {name: record["inputs"] for name, record in records.items() if record.get("inputs")}
    ratios = {
        name: _ratio(max(-each["minimum"], each["maximum"]), each["median_peak"]) for name, each in inputs.items()
    }
    outlying = _Measure("the largest input over the median channel's peak", ratios, _times)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        title=title,
        stem=stem,
        tiles=_tiles(document, records),
        notes=[*quality_lines(document), *document.get("notes", [])],
        widening=widening_lines(document),
        error=_heat_maps(error, anchors),
        worst=[_row(name, records[name], stem, anchors) for name in worst[:_MOST_LISTED]],
        outlying=_heat_maps(outlying, anchors) if inputs else None,
        inputs=[
            {"name": name, "anchor": anchors.get(name), "ratio": _times(ratios[name]), **inputs[name]}
            for name in sorted(inputs, key=ratios.__getitem__, reverse=True)[:_MOST_LISTED]
        ],
        blocks=blocks,
        left_out=len(records) - len(anchors),
        strip_size=(_BUCKETS, _STRIP_HEIGHT),
    )


def _ratio(larger: float, smaller: float) -> float:
    return math.log(min(larger / smaller, 1e9)) if larger > smaller > 0 else 0.0


def _times(logarithm: float) -> str:
    return f"{math.exp(logarithm):,.1f}\N{MULTIPLICATION SIGN}"


def _error(records: Document, stem: str) -> _Measure:
    if any("loss_share" in record for record in records.values()):
        shares = {name: math.log(max(each.get("loss_share", 0), 1e-5)) for name, each in records.items()}
        return _Measure("share of the model's loss", shares, lambda share: f"{math.exp(share):.2%}")
    if all(record.get("sqnr_db") is not None for record in records.values()):
        errors = {name: -each["sqnr_db"] for name, each in records.items()}
        return _Measure("SQNR", errors, lambda error: f"{-error:.1f} dB")
    spreads = {name: _ratio(each[f"{stem}_max"], each[f"{stem}_median"]) for name, each in records.items()}
    return _Measure(f"the largest {stem} over the median", spreads, _times)


def _tiles(document: Document, records: Document) -> dict[str, str]:
    summary = document["summary"]
    tiles = {"Size": format_size(summary["bytes"])}
    if document["kind"] == "float":
        return tiles | {"Weights": f"{summary['weights']:,}"}
    share = summary["quantized_weights"] / max(summary["quantized_weights"] + summary["kept_weights"], 1)
    quality = document.get("quality") or {}
    gates = (document["recipe"] or {}).get("gates") or {}
    known = {
        "Source": summary["source_bytes"]
        and f"{document.get('source_name', '')} {format_size(summary['source_bytes'])}".strip(),
        "Gates": ", ".join(f"{key} {limit}" for key, limit in gates.items() if key.startswith(("min", "max", "no_"))),
        "Bits per weight": f"{summary['bits_per_weight']:.2f}",
        "Quantized": f"{share:.1%}",
        "SQNR": summary["sqnr_db"] and f"{summary['sqnr_db']:.1f} dB",
        "Verdict": quality and ("probably " * (quality["basis"] == "weights") + quality["verdict"]),
        "KL": quality.get("kl") is not None and f"{quality['kl']:.3g} on {quality['data']}",
        "Top-1 agreement": quality.get("top1_agreement") is not None and f"{quality['top1_agreement']:.1%}",
        "Scheme": ", ".join(dict.fromkeys(map(scheme_label, records.values()))),
        "Method": (document["recipe"] or {}).get("method"),
        "Calibration": document["calibration"] and f"{document['calibration']['samples']} samples",
    }
    return tiles | {name: str(value) for name, value in known.items() if value}


def _place(name: str) -> tuple[str, str, str]:
    """The list of blocks that a tensor is in, its block's number, and its projection. Experts count as one."""
    if not (match := re.fullmatch(r"(?:(.*?)\.)??([0-9]{1,6})\.(.*)", name, re.S)):
        return "", "", name.removesuffix(".weight")
    return match[1] or "", match[2], re.sub(r"(?<=experts\.)[0-9]+", "*", match[3]).removesuffix(".weight")


def _heat_maps(measure: _Measure, anchors: dict[str, str]) -> Document:
    """A grid for each list of blocks. A cell shows the worst of its tensors."""
    ends = np.percentile(list(measure.badness.values()) or [0.0], [2, 100])
    grids: dict[str, dict[str, dict[str, Document]]] = {}
    for name in sorted(measure.badness, key=measure.badness.__getitem__):
        family, index, projection = _place(name)
        shade = int(np.clip(_SHADES * (measure.badness[name] - ends[0]) / (np.ptp(ends) or 1), 0, _SHADES - 1))
        cell = {"shade": shade, "anchor": anchors.get(name), "tip": f"{name}: {measure.label(measure.badness[name])}"}
        grids.setdefault(family, {}).setdefault(projection, {})[index] = cell
    maps = []
    for family in sorted(grids, key=natural_order):
        rows = {projection: grids[family][projection] for projection in sorted(grids[family], key=natural_order)}
        indices = sorted({index for row in rows.values() for index in row}, key=natural_order)
        for start in range(0, len(indices), _MOST_COLUMNS):
            shown = indices[start : start + _MOST_COLUMNS]
            maps.append({"family": family, "rows": rows, "indices": shown, "every": 1 if len(shown) <= 32 else 5})
    return {"title": measure.title, "maps": maps, "best": measure.label(ends[0]), "worst": measure.label(ends[1])}


def _row(name: str, record: Document, stem: str, anchors: dict[str, str]) -> Document:
    return {
        "name": name,
        "anchor": anchors.get(name),
        "shape": "\N{MULTIPLICATION SIGN}".join(map(str, record["shape"])),
        "scheme": scheme_label(record) if record["quantized"] else record["dtype"],
        "sqnr": "" if record.get("sqnr_db") is None else f"{record['sqnr_db']:.1f}",
        "ends": [f"{record[f'{stem}_{end}']:.2e}" for end in ("min", "median", "max")],
        "share": f"{record['loss_share']:.1%}" if "loss_share" in record else "",
        "fallback": record.get("fallback"),
    }


def _strip(ranges: np.ndarray) -> str:
    """The outline of a band from each run of channels' least magnitude to its greatest, on a log axis."""
    ranges = np.nan_to_num(ranges.astype(np.float64), posinf=0)
    top = max(float(ranges.max()), 1e-300)
    logs = np.log(ranges.clip(top * 1e-4) / top)
    starts = np.arange(count := min(_BUCKETS, len(logs))) * len(logs) // count
    lows, highs = np.minimum.reduceat(logs[:, 0], starts), np.maximum.reduceat(logs[:, 1], starts)
    span = (_STRIP_HEIGHT - 2) / min(float(lows.min()), -math.log(2))
    edges = np.arange(count + 1) * _BUCKETS // count
    upper = "".join(f"V{round(y * span)}H{x}" for y, x in zip(highs, edges[1:], strict=True))
    lower = "".join(f"V{round(y * span) + 2}H{x}" for y, x in zip(lows[::-1], edges[-2::-1], strict=True))
    return f"M0 {round(highs[0] * span)}{upper}{lower}Z"
