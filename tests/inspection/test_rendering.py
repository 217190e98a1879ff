import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from support import create_datamodule

from lit_seq import Buckets, Label, Mixture, SequenceDataModule, Tags, Text
from lit_seq.augment import MaskTokens
from lit_seq.inspection import inspect, replay

MARKUP = [
    "<script>document.title='run'</script>",
    "[bold]",
    "[link=x]",
    ":smile:",
    '"><img/src=x>',
    "&amp;",
    "$x^2$",
]
CONTROLS = {"\x1b[2J": r"\x1b[2J", "\x9b1m": r"\x9b1m", "\x1b]0;t\x07": r"\x1b]0;t\x07", "\u202e": r"\u202e"}
UNSAFE_NAME = "[bold]<script>\x1b[2J"


@pytest.fixture(params=["inspect", "replay"])
def report(request):
    """A report with markup and escape codes in its texts, labels, tags, unknown tokens and names."""
    words = [*MARKUP, *CONTROLS]
    records = [{"text": f"{word} x", UNSAFE_NAME: word, "tags": f"{word} O"} for word in words]
    for name, extra in (("train", []), ("val", [{**records[0], "text": f"new{UNSAFE_NAME} x"}])):
        Path(f"{UNSAFE_NAME}{name}.jsonl").write_text("\n".join(map(json.dumps, records + extra)))
    data = SequenceDataModule(
        Mixture({UNSAFE_NAME: f"{UNSAFE_NAME}train.jsonl", "other": f"{UNSAFE_NAME}train.jsonl"}),
        {f"v{UNSAFE_NAME}": f"{UNSAFE_NAME}val.jsonl"},
        fields={"text": Text(), UNSAFE_NAME: Label(), "tags": Tags()},
        augment=[MaskTokens(ratio=0.5)],
    )
    return inspect(data, examples=30) if request.param == "inspect" else replay(data, 0)


class PageParser(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def assert_page_is_escaped(markup):
    page = PageParser(markup)
    assert page.tags.isdisjoint({"script", "img", "link", "a", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert "url(" not in markup
    assert all(word in page.text for word in [*MARKUP, *CONTROLS.values()])
    # A browser serializes the entity &lrm; before each arrow as U+200E.
    assert markup.replace("\n", "").replace("\u200e→", "").isprintable()


def test_html_escapes_markup_and_control_characters(report):
    report.save("report.HTML")
    assert_page_is_escaped(Path("report.HTML").read_text("utf-8"))


def test_color_terminal_escapes_markup_and_control_characters(report, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    report.print(file := io.StringIO(), width=300)
    assert re.search(r"\x1b\[30;43m[^\x1b]+→<mask>\x1b\[0m", file.getvalue())
    output = re.sub(r"\x1b\[[\d;]*m", "", file.getvalue())
    assert output.replace("\n", "").isprintable()
    assert all(word in output for word in [*MARKUP, *CONTROLS.values()])


def test_narrow_terminal_wraps_without_truncating(report):
    report.print(file := io.StringIO(), width=80)
    assert max(map(len, file.getvalue().splitlines())) <= 80
    assert "…" not in file.getvalue()


def test_json_preserves_text_exactly(report):
    report.save("reports/report.json")
    content = Path("reports/report.json").read_text("ascii")
    parsed = json.loads(content)
    rows = parsed["batches"][0]["rows"] if "batches" in parsed else parsed["splits"]["train"]["examples"]
    assert {row["texts"]["text"]["stored"][0] for row in rows} == {*MARKUP, *CONTROLS}
    assert (parsed["version"], content.strip().isprintable()) == (1, True)


def test_missing_rich_fails_only_printing(report, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rich.")] + ["rich"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "lit_seq.inspection.terminal", raising=False)
    assert report.to_html().startswith("<!DOCTYPE html>")
    with pytest.raises(ImportError, match=r'needs rich: pip install "\.\[inspect\]"'):
        report.print()


def test_histogram_plot_has_edges_and_counts_regardless_of_rc_params(monkeypatch):
    report = inspect(create_datamodule([1] * 1234 + [3] * 56, Buckets(64)), examples=0)
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    markup = report.to_html()
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", markup, re.DOTALL)]
    assert len(plots) == len(report.splits)
    for plot in plots:
        labels = [element.text for element in plot.iterfind(".//{*}text")]
        assert labels == ["1", "2", "3", "4", "1,234", "0", "56"]
    assert report.to_html() == markup


def test_histogram_without_matplotlib_is_a_table(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = PageParser(inspect(create_datamodule([1] * 1234 + [3] * 56, Buckets(64)), examples=0).to_html())
    assert "svg" not in page.tags
    assert "1 1,2341 2 0 3 563 A plot requires matplotlib" in " ".join(page.text.split())


def test_unknown_file_suffix_raises(report):
    with pytest.raises(ValueError, match=r"must end in \.json or \.html, got 'report\.txt'"):
        report.save("report.txt")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_parses_corpus_text_as_text(report, tmp_path):
    report.save("report.html")
    disabled_features = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in disabled_features)]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    url = (tmp_path / "report.html").as_uri()
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", url]
    assert_page_is_escaped(
        subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    )
