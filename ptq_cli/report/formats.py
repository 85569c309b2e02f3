"""Documents as JUnit XML, Markdown and CSV. A name from a checkpoint stays text in each."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ptq_cli.base.sizes import format_size
from ptq_cli.base.text import printable
from ptq_cli.formats.mixes import gguf_name
from ptq_cli.formats.schemes import Block

Document = dict[str, Any]

_MOST_ROWS = 20
_MOST_KINDS = 5
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@!{}]|(?<![^\W_])_|_(?![^\W_])|:(?!\s)|(?<=www)\.", re.I)
_QUANTIZED_COLUMNS = ("bits_per_weight", "scale_min", "scale_median", "scale_max", "sqnr_db", "clipped", "fallback")
_INPUT_COLUMNS = ("minimum", "maximum", "median_peak", "outlier_count", "scale")
_FLOAT_COLUMNS = ("role", "weight_min", "weight_max", "peak_min", "peak_median", "peak_max")


def scheme_label(record: Document) -> str:
    storage = record["storage"]
    if storage["scales"] == "gguf":
        return gguf_name(record["scheme"])
    asymmetric = "" if storage["zero_points"] == "none" else " asym"
    return f"{record['scheme']} {Block(*storage['block']).label}{asymmetric}"


def totals_line(summary: Document) -> str:
    sqnr = "" if summary["sqnr_db"] is None else f", SQNR {summary['sqnr_db']:.1f} dB"
    before = f"{format_size(summary['source_bytes'])} -> " if summary["source_bytes"] else ""
    return (
        f"{before}{format_size(summary['bytes'])}; "
        f"{summary['bits_per_weight']:.2f} bits per weight in {summary['quantized_tensors']} tensors{sqnr}"
    )


def schemes_line(document: Document) -> str:
    if budget := document["budget"]:
        return str(budget.get("mix", "mixed"))
    return ", ".join(dict.fromkeys(scheme_label(each) for each in document["tensors"].values() if each["quantized"]))


def bytes_lines(document: Document) -> list[str]:
    parts = document.get("bytes_by_part", {})
    return [f"Of that: {', '.join(f'{name} {format_size(size)}' for name, size in parts.items())}"] if parts else []


def quality_line(quality: Document) -> str:
    """A verdict, and the figures that it rests on."""
    if quality["basis"] == "weights" and not quality.get("unmeasured_layers"):
        decibels = f"{quality['weight_sqnr_db']:.1f} dB"
        return f"probably {quality['verdict']}, going by the weights' error alone (mean SQNR {decibels})"
    if (cosine := quality.get("embedding_cosine")) is not None:
        stay = quality["neighbour_agreement"]
        found = f"the embeddings have a cosine of {cosine:.5f}" + (
            "" if stay is None else f", {stay:.1%} of neighbours stay"
        )
    elif quality["kl"] is None:
        found = f"the outputs have an SQNR of {quality['output_sqnr_db']:.1f} dB"
    else:
        found = f"KL {quality['kl']:.3g}, top-1 agreement {quality['top1_agreement']:.1%}"
    if quality["perplexity"] is not None:
        found += f", perplexity {quality['original_perplexity']:.4g} -> {quality['perplexity']:.4g}"
    found = "".join(f"{score_line(each)}; " for each in (quality.get("scores") or ())[:1]) + found
    if count := quality.get("unmeasured_layers"):
        rest = f"{count} quantized layers, whose weights have a mean SQNR of {quality['unmeasured_sqnr_db']:.1f} dB"
        return f"probably {quality['verdict']}: {quality['data']} never ran through {rest}; without them, {found}"
    kind = {"given data": "samples", "calibration samples": "samples that calibration may have seen,"}
    samples = f"{quality['samples']} {kind.get(quality['basis'], quality['basis'])} of {quality['data']}"
    general = "" if (kl := quality.get("general_kl")) is None else f"; KL {kl:.3g} on general text"
    runtime = f"; run in {quality['runtime']}" if quality.get("runtime") else ""
    return f"{quality['verdict']}: {found}, on {samples}{general}{runtime}"


def score_line(score: Document) -> str:
    low, high = (100 * each for each in score["interval"])
    change = f"a change of {low:+.2f} to {high:+.2f} points at 95%, in {score['rows']:,} rows"
    return f"{score['name']} {score['original']:.2%} -> {score['result']:.2%} ({change})"


def quality_lines(document: Document) -> list[str]:
    return [f"Verdict: {quality_line(quality)}."] if (quality := document.get("quality")) else []


def budget_lines(document: Document) -> list[str]:
    if not (budget := document.get("budget")):
        return []
    size = format_size(budget["fit"]) if budget["fit"] else f"{budget['bits_per_weight'] or 0:g} bits per weight"
    size += f" ({budget['mix']})" if budget.get("mix") else ""
    basis = {"calibration": "measured sensitivity", "weights": "weight error"}.get(budget["basis"], "llama.cpp's rules")
    schemes: defaultdict[str, float] = defaultdict(float)
    for label, share in budget["shares"].items():
        schemes[label.partition(" ")[0]] += share
    shares = ", ".join(f"{name} {share:.1%}" for name, share in schemes.items())
    return [f"For a budget of {size}, by {basis}: {shares}"]


def data_line(record: Document) -> str:
    if "samples" not in record:
        return f"Data: {record['data']}"
    tokens = f"; {record['tokens_used']:,} tokens used, {record['tokens_dropped']:,} not drawn"
    mixed = f"; plus {own['samples']} self-written" if (own := record.get("self_written")) else ""
    name = record["data"] + (f", split {record['split']}" if record.get("split") else "")
    rows = f"; {record['rows']:,} rows, {sum(record['rows_skipped'].values()):,} left out" if record.get("rows") else ""
    return f"Data: {record['samples']} samples of {name}{rows}{tokens if record['tokens_used'] else ''}{mixed}"


def distillation_lines(document: Document) -> list[str]:
    if not (record := document.get("distillation")) or not record["before"]:
        return []
    loss = "KL" if record["loss"] == "kl" else "relative squared error"
    return [f"Distillation: {loss} from {record['before']:.4g} to {record['after']:.4g} on held-back samples"]


def setting_changes(document: Document) -> list[list[str]]:
    """A diff's changed settings, as rows of a key, its old value and its new one. Hashes are shortened."""

    def shown(value: object) -> str:
        return "-" if value is None else re.sub(r"\A([0-9a-f]{12})[0-9a-f]{52}\Z", r"\1", str(value))

    return [
        [f"{section}.{key}", shown(change["old"]), shown(change["new"])]
        for section in ("recipe", "source", "calibration", "summary", "quality", "metadata")
        for key, change in document.get(section, {}).items()
    ]


def tensor_changes(document: Document) -> list[list[str]]:
    """A diff's rows, the largest drop first: name, scheme, SQNR, change in SQNR and change in scales."""

    def pair(change: Document, key: str, form: str) -> str:
        values = ((change[side] or {}).get(key) for side in ("old", "new"))
        return " -> ".join(dict.fromkeys("-" if value is None else format(value, form) for value in values))

    changes = sorted(
        document["tensors"].items(), key=lambda item: -1e9 if item[1]["sqnr_drop"] is None else -item[1]["sqnr_drop"]
    )
    return [
        [
            name,
            pair(change, "scheme", ""),
            pair(change, "sqnr_db", ".1f"),
            change["status"] if change["sqnr_drop"] is None else f"{-change['sqnr_drop'] + 0:+.2f}",
            "" if change["scale_change"] is None else f"{change['scale_change']:.1f}%",
        ]
        for name, change in changes
    ]


def other_kinds(check: Document) -> list[str]:
    """A few of a check's details, without those that only repeat a problem for another layer."""

    def kind(line: str) -> str:
        return re.sub(r"\S*[0-9]\S*", "", line)

    kinds = {kind(line): line for line in reversed(check["details"]) if "limit" not in check}
    return [line for key, line in reversed(kinds.items()) if not kind(check["message"]).startswith(key)][:_MOST_KINDS]


def error_document(kind: str, message: str) -> Document:
    """What `junit` and `markdown` take for a run that ended before it had a verdict."""
    check = {"name": "run", "status": "error", "message": message, "details": [f"Kind of error: {kind}"]}
    return {"passed": False, "summary": None, "checks": [check]}


def junit(title: str, document: Document) -> str:
    from xml.etree import ElementTree

    checks = document["checks"]
    counts = {
        key: str(sum(check["status"] == status for check in checks))
        for key, status in (("failures", "failed"), ("skipped", "skipped"), ("errors", "error"))
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(title), tests=str(len(checks)))
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname="ptq", name=check["name"])
        tag = {"failed": "failure", "error": "error", "skipped": "skipped", "passed": "system-out"}[check["status"]]
        attributes = {} if tag == "system-out" else {"message": printable(check["message"])}
        inner = ElementTree.SubElement(case, tag, attributes)
        inner.text = "\n".join(map(printable, [check["message"], *check["details"]]))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def markdown(title: str, document: Document) -> str:
    parts = [f"### {escaped(title)}: {'passed' if document['passed'] else 'FAILED'}"]
    if "identical" in document:
        rows = tensor_changes(document)
        parts.append(table(("Setting", "Old", "New"), setting_changes(document)))
        parts.append(f"{len(rows)} tensors changed, and {document['unchanged_tensors']} did not.")
        parts.append(table(("Tensor", "Scheme", "SQNR, dB", "Change", "Scales"), rows[:_MOST_ROWS]))
    elif document["summary"]:
        parts.append(escaped(totals_line(document["summary"])))
    checks = document["checks"]
    rows = [[check["name"], check["status"].replace("failed", "FAILED"), check["message"]] for check in checks]
    parts.append(table(("Check", "Result", "Finding"), rows))
    details = [f"{check['name']}: {line}" for check in checks for line in other_kinds(check)]
    parts.append("\n".join(f"- {escaped(line)}" for line in (*details, *document.get("notes", ()))))
    return "\n\n".join(filter(None, parts)) + "\n"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *([escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def escaped(text: str) -> str:
    """`text` with all escaped that Markdown could read as markup, HTML, mathematics, emoji, a mention or a link."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def spreadsheet(document: Document) -> str:
    """The CSV of `inspect`: a row for each tensor, or for each channel of the chosen one."""
    text = io.StringIO()
    # The byte order mark makes Excel read UTF-8.
    text.write("\ufeff")
    csv.writer(text).writerows([_cell(value) for value in row] for row in _rows(document))
    return text.getvalue()


def _rows(document: Document) -> Iterable[Sequence[object]]:
    if "ranges" in document:
        return [("channel", "lowest", "highest"), *((index, *ends) for index, ends in enumerate(document["ranges"]))]
    if "scales" in document:
        rows = [each if isinstance(each, list) else [each] for each in document["scales"]]
        header = ("channel", *(f"scale_{index}" for index in range(len(rows[0]))))
        return [header, *((channel, *row) for channel, row in enumerate(rows))]
    is_float = document["kind"] == "float"
    columns = _FLOAT_COLUMNS if is_float else ("quantized", "reason", "scheme", *_QUANTIZED_COLUMNS)
    inputs = _INPUT_COLUMNS if document.get("calibration") else ()
    lines: list[Sequence[object]] = [("tensor", "shape", "dtype", *columns, *(f"input_{key}" for key in inputs))]
    for name, record in document["tensors"].items():
        own = record | ({"scheme": scheme_label(record)} if record["quantized"] else {})
        figures = [*map(own.get, columns), *map((record.get("inputs") or {}).get, inputs)]
        lines.append((name, "x".join(map(str, record["shape"])), record["dtype"], *figures))
    return lines


def _cell(value: object) -> object:
    """`value` with a quote before any text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;)(?=\s*[=+\-@])", r"\1'", printable(value))
