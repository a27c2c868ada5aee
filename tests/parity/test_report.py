import json
import math
from dataclasses import replace
from html.parser import HTMLParser

from isoshard.parity.findings import Cell, Comparison, Finding
from isoshard.parity.report import Report

NASTY = '<script src="x">\x1b[2J&"'
CELLS = (
    Cell("a", 0, "initial", "identical", 0, 0, 1e-6),
    Cell(NASTY, 0, "initial", "identical", 0, 0, 1e-6),
    Cell("a", 1, "gradient", "equal", 5e-7, 0, 1e-6),
    Cell(NASTY, 1, "gradient", "different", math.inf, 0, 1e-6),
    Cell("a", 1, "weight", "noisy", 0.1, 0, 0.9),
)
WRONG = Comparison(4, 1, (Finding("some", f"`{NASTY}` is off", 1, NASTY, NASTY),), (NASTY,), CELLS)
FINE = Comparison(2, 1, (), (), CELLS[:3])
UNSURE = Comparison(3, 0, (Finding("no-step", "No step."),), (), ())


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)


def test_the_worst_rank_count_decides_and_comes_first():
    report = Report((FINE, UNSURE, WRONG))
    assert (report.verdict, report.finding.cause) == ("different", "some")
    assert str(report).startswith("DIFFERENT on 4 ranks: step 1, `<script")
    assert Report((FINE, UNSURE)).verdict == "inconclusive"
    assert Report((FINE,))
    assert not Report((FINE,)).identical


def test_text_cannot_steer_the_terminal():
    text = str(Report((WRONG,)))
    assert "\x1b" not in text
    assert "\\x1b[2J" in text
    cell = replace(WRONG.cells[-1], parameter="a\u202eb\nEQUAL")
    assert "a\\u202eb\\nEQUAL" in str(Report((replace(WRONG, cells=(cell,)),)))


def test_json_is_strict():
    def refuse(constant):
        raise AssertionError(constant)

    data = json.loads(Report((FINE, WRONG)).to_json(), parse_constant=refuse)
    assert (data["verdict"], data["finding"]["parameter"]) == ("different", NASTY)
    assert [cell["error"] for cell in data["comparisons"][1]["cells"]] == [0, 0, 5e-7, None, 0.1]


def test_the_page_maps_every_cell_and_keeps_names_as_text():
    page = Page(Report((WRONG, UNSURE)).to_html())
    assert not [tag for tag, at in page.tags if tag == "script" or {"src", "href"} & set(at)]
    assert '<script src="x">\\x1b[2J&"' in page.words
    shades = [at.get("class") for tag, at in page.tags if tag == "td"]
    assert shades == ["same", "near", "noisy", "same", "gross first", None]
    assert {"0.50", "∞", "No step."} <= set(page.words)
