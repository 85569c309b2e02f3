"""HTML, XML, Markdown and CSV, each read back by a parser that we did not write."""

import csv
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import randn

HOSTILE = "=1+<script>alert(1)</script>|[a](http://b)_c_ `d` &amp;\"'\x1b[31m\n# e;@f.0.proj.weight"
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture
def hostile(quantized):
    return quantized({HOSTILE: randn(8, 32), "plain.weight": randn(8, 32) / 1e9}, scheme="w4a16")


def test_names_stay_text_in_the_page_and_the_spreadsheet(ptq, hostile):
    assert ptq("inspect", hostile, "--html", "page.html", "--csv", "table.csv").code == 0
    page = Page(Path("page.html").read_text("utf-8"))
    assert (SHOWN in page.text, "script" in dict(page.tags)) == (True, False)
    rows = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))
    assert [row["tensor"] for row in rows] == ["'" + SHOWN.replace(";@", ";'@"), "plain.weight"]
    assert float(rows[1]["scale_max"]) == ptq("inspect", hostile, "--json").json["tensors"]["plain.weight"]["scale_max"]


def test_names_stay_text_in_the_terminal_xml_and_markdown(ptq, quantized, hostile):
    other = quantized({HOSTILE: randn(8, 32), "plain.weight": randn(8, 32)}, scheme="w2a16")
    for command in (("verify", hostile, "--min-sqnr", "99"), ("diff", hostile, other, "--max-sqnr-drop", "1")):
        result = ptq(*command, "--junit", "reports/j.xml", "--markdown", "s.md")
        assert (result.code, "\x1b" in result.out + result.err, SHOWN in result.err) == (1, False, True)
        assert SHOWN in ElementTree.parse("reports/j.xml").find("*/*/failure").get("message")
        page = Page(MarkdownIt().enable(["table", "strikethrough"]).render(Path("s.md").read_text("utf-8")))
        assert SHOWN in page.text
        assert set(dict(page.tags)) <= {"h3", "p", "table", "thead", "tbody", "tr", "th", "td"}


def test_the_page_maps_every_layer_and_asks_for_nothing(ptq, tiny, quantized, calibration):
    folder = quantized(
        tiny(), scheme="w8a8", calibration=calibration, rules=[{"match": "*.1.*.o_proj", "scheme": "w2a16"}]
    )
    ptq("inspect", folder, "--html", "page.html")
    page = Page(text := Path("page.html").read_text("utf-8"))
    assert sum(title.endswith("%") for title in page.values("title")) == len(page.values("d")) == 14
    assert len(page.values("title")) == 28  # and as many for the activations
    assert re.findall(r'class="s7"><a [^>]*title="([^:]*):[^"]*%"', text) == ["model.layers.1.self_attn.o_proj.weight"]
    assert {link.removeprefix("#") for link in page.values("href")} == {"data:,", *page.values("id")}
    assert not page.values("src")
    assert not re.search(r"url\(|@import|https?:", text)


def test_a_float_checkpoint_and_single_tensors_have_files_too(ptq, tiny, quantized):
    assert ptq("inspect", tiny(), "--html", "page.html", "--csv", "table.csv").code == 0
    assert len(Page(Path("page.html").read_text("utf-8")).values("d")) == 16
    for path, header in (
        (tiny(), "channel,lowest,highest"),
        (quantized(tiny(), scheme="w4a16"), "channel,scale_0,scale_1"),
    ):
        ptq("inspect", path, "--tensor", "0.mlp.down_proj", "--csv", "table.csv")
        lines = Path("table.csv").read_text("utf-8-sig").splitlines()
        assert (lines[0], len(lines)) == (header, 129)


def test_a_report_never_replaces_a_part_of_a_model(ptq, hostile):
    for name in ("model.safetensors", "config.json", "."):
        assert ptq("inspect", hostile, "--csv", hostile / name).code == 2
    assert ptq("verify", hostile).code == 0


def test_a_real_browser_shows_the_names_and_runs_nothing(ptq, tmp_path, require_tools, hostile):
    require_tools("chromium")
    ptq("inspect", hostile, "--html", "page.html")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        *quiet,
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
    ]
    shown = subprocess.run(
        ["chromium", *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    page = Page(shown.stdout)
    assert (SHOWN in page.text, "script" in dict(page.tags), len(page.values("d"))) == (True, False, 2)
