"""What a ladder's card says of its sizes: their table, a plot of KL against size, and which one to pick."""

import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.file_names import without_shard
from ptq_cli.release.ladder import PLOT, Size, outdone
from ptq_cli.report import formats

COLUMNS = ("File", "Size", "KL", "Top-1 agreement", "Verdict")
# A runtime also holds a few thousand tokens of context, and its own buffers.
_MEMORY_PER_BYTE, _MEMORY_BESIDE = 1.15, 300_000_000
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 400, 80, 650, 30, 340


def rows(sizes: list[Size]) -> list[list[str]]:
    better, found = outdone(sizes), []
    for size in sizes:
        quality, figures = size.quality, ["", ""]
        verdict = (
            "not quantized" if quality is None else f"{'probably ' * (quality.basis == 'weights')}{quality.verdict}"
        )
        if quality and quality.kl is not None:
            figures = [f"{quality.kl:.3g}", f"{quality.top1_agreement or 0:.1%}"]
        verdict += f", but {better[size.name]} is smaller and loses less" if size.name in better else ""
        found.append([size.name, format_size(size.bytes), *figures, verdict])
    return found


def sections(sizes: list[Size], beside_bytes: int) -> Iterator[str]:
    """Markdown on the rising `sizes`. A runtime loads `beside_bytes` of other files with any of them."""
    yield formats.table(COLUMNS, rows(sizes))
    if quality := next((each.quality for each in sizes if each.quality and each.quality.kl is not None), None):
        where = formats.escaped(f"{quality.samples} samples of {quality.data} ({quality.basis}), in {quality.runtime}")
        yield f"KL is how far the predictions lie from the original's, and lower is better. It was measured on {where}."
    yield from [f"![KL against size]({PLOT})"] if plot(sizes) else ()
    better = outdone(sizes)
    picks = [x for x in sizes if x.quality and x.quality.verdict != "unusable" and x.name not in better]
    needs = ((format_size(round(_MEMORY_PER_BYTE * (x.bytes + beside_bytes) + _MEMORY_BESIDE)), x.name) for x in picks)
    if picks:
        yield "## Which to pick"
        yield "Take the last one that fits. These estimates allow for a short context, and a long one needs more."
        yield formats.table(("Free memory", "File"), list(dict(needs).items()))


def plot(sizes: list[Size], title: str = "") -> str | None:
    """An SVG of the sizes that nothing smaller beats, or None if fewer than two of them were measured."""
    better = outdone(sizes)
    points = [
        (x.bytes, math.log10(x.quality.kl), without_shard(Path(x.name)).name)
        for x in sizes
        if x.quality and x.quality.kl and x.name not in better
    ]
    if len({nbytes for nbytes, _, _ in points}) < 2:
        return None
    (least, highest, _), (most, lowest, _) = points[0], points[-1]
    stem = f"{title}-"
    bottom, top = math.floor(lowest), math.floor(highest) + 1

    def across(nbytes: float) -> int:
        return round(_LEFT + 20 + (nbytes - least) / (most - least) * (_RIGHT - _LEFT - 40))

    def down(power: float) -> int:
        return round(_BOTTOM - (power - bottom) / (top - bottom) * (_BOTTOM - _TOP))

    def text(x: int, y: int, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for decade in range(bottom, top + 1):
        parts.append(f'<path d="M{_LEFT} {down(decade)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(text(_LEFT - 8, down(decade) + 4, f"{10.0**decade:g}", "end"))
    for tick in (least + (most - least) * step // 4 for step in range(5)):
        parts.append(text(across(tick), _BOTTOM + 20, format_size(tick)))
    line = " ".join(f"{across(nbytes)},{down(power)}" for nbytes, power, _ in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0868ac" stroke-width="2"/>')
    for nbytes, power, name in points:
        parts.append(f'<circle cx="{across(nbytes)}" cy="{down(power)}" r="4" fill="#0868ac"/>')
        parts.append(text(across(nbytes) + 6, down(power) - 6, name.removesuffix(".gguf").removeprefix(stem), "start"))
    parts += [
        text(_LEFT, 16, "KL from the original (lower is better)", "start"),
        text(_WIDTH // 2, _HEIGHT - 14, "Size"),
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="font: 13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])
