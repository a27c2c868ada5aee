"""The report as one HTML page, with no scripts and nothing to fetch."""

import html
import itertools
import math
import re
from collections.abc import Sequence

from isoshard.parity import text
from isoshard.parity.findings import KINDS, Cell, Comparison

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5c6678; --paper: #fff; --panel: #f3f5f8;
  --equal: #1a7f55; --different: #c2281d; --inconclusive: #96660a }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa4b5; --paper: #14181f;
  --panel: #202632; --equal: #4cc592; --different: #ff8073; --inconclusive: #e3b341 } }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1rem; font-weight: 500; color: var(--faint) }
h2 { font-size: 1.35rem; margin: 0 0 .4rem; color: var(--tone); overflow-wrap: anywhere }
header { border-left: 5px solid var(--tone); background: var(--panel); padding: .8rem 1.1rem }
header p { margin: .3rem 0; overflow-wrap: anywhere }
section { margin-bottom: 3rem }
code, pre, tbody th { font-family: ui-monospace, monospace; font-size: .88em }
pre { background: var(--panel); padding: 1rem; overflow-x: auto }
.note, .key { color: var(--faint); font-size: .875rem }
.key span { display: inline-block; padding: .1rem .55rem; margin: .4rem .2rem 0 0 }
.map { overflow: auto; max-height: 85vh }
table { border-spacing: 2px; font-size: .85rem; font-variant-numeric: tabular-nums }
thead { position: sticky; top: 0; background: var(--paper) }
th { font-weight: 500; padding: 0 .4rem; white-space: nowrap }
tbody th { text-align: left }
td { min-width: 3.8rem; padding: .15rem .2rem; text-align: center }
td, .key span { border-radius: 3px }
.same { background: var(--panel); color: var(--faint) }
.far { background: #dcecf7; color: #123 } .near { background: #93c4e6; color: #123 }
.over { background: #f7b08c; color: #311 } .gross { background: #b92b20; color: #fff }
.noisy { background: repeating-linear-gradient(135deg, #f4e6bd 0 5px, #e6d194 5px 10px);
  color: #321 }
.first { outline: 3px solid var(--ink); outline-offset: -1px; font-weight: 700 }
"""
_KEY = {
    "same": "= same bits",
    "far": "under 0.1",
    "near": "0.1 to 1",
    "over": "1 to 10",
    "gross": "over 10",
    "noisy": "? too noisy",
}


def render(comparisons: Sequence[Comparison]) -> str:
    title = _escape(text.headline(comparisons[0]))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>isoshard check: {title}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>isoshard check</h1>\n{''.join(map(_section, comparisons))}</html>\n"
    )


def _section(comparison: Comparison) -> str:
    messages = "".join(f"<p>{_prose(each.message)}</p>" for each in comparison.findings)
    parts = [f"<header><h2>{_prose(text.headline(comparison))}</h2>{messages}</header>"]
    parts += [f"<pre>{_escape(each.details)}</pre>" for each in comparison.findings if each.details]
    parts += [f'<p class="note">{_prose(note)}</p>' for note in comparison.notes]
    if comparison.cells:
        key = "".join(f'<span class="{name}">{label}</span>' for name, label in _KEY.items())
        parts.append(
            '<p class="key">Error as a multiple of the tolerance. Each gradient is computed from '
            "the ranks' weights, and each step from the ranks' gradients, so a mistake shows where "
            f"it is made. Point at a cell for its figures.<br>{key}</p>{_map(comparison.cells)}"
        )
    body = "\n".join(parts)
    return f'<section style="--tone: var(--{comparison.verdict})">\n{body}\n</section>\n'


def _map(cells: Sequence[Cell]) -> str:
    columns = sorted({(cell.step, KINDS.index(cell.kind)) for cell in cells})
    rows: dict[str, dict[tuple[int, int], Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.parameter, {})[cell.step, KINDS.index(cell.kind)] = cell
    first = next((cell for cell in cells if cell.status == "different"), None)
    steps = "".join(
        f'<th colspan="{len(list(group))}">{f"step {step}" if step else "initial"}</th>'
        for step, group in itertools.groupby(step for step, _ in columns)
    )
    kinds = "".join(f'<th scope="col">{text.label(KINDS[kind])}</th>' for _, kind in columns)
    body = "\n".join(
        f'<tr><th scope="row">{_escape(name)}</th>'
        + "".join(_cell(row.get(column), first) for column in columns)
        + "</tr>"
        for name, row in rows.items()
    )
    head = f"<thead><tr><th></th>{steps}</tr><tr><th></th>{kinds}</tr></thead>"
    return f'<div class="map"><table>{head}<tbody>\n{body}\n</tbody></table></div>'


def _cell(cell: Cell | None, first: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    excess = cell.excess
    if cell.status == "identical":
        shade, label = "same", "="
    elif cell.status == "noisy":
        shade, label = "noisy", "?"
    elif cell.status == "equal":
        shade, label = "far" if excess < 0.1 else "near", f"{max(excess, 0.01):.2f}"
    else:
        shade, label = "over" if excess < 10 else "gross", _brief(excess)
    tip = (
        f"{cell.parameter}, {text.describe(cell)}: error {cell.error:.2g}, between ranks "
        f"{cell.spread:.2g}, tolerance {cell.tolerance:.2g}"
    )
    return f'<td class="{shade}{" first" * (cell is first)}" title="{_escape(tip)}">{label}</td>'


def _brief(number: float) -> str:
    if number == math.inf:
        return "∞"
    if number >= 1000:
        return f"{number:.0e}".replace("e+0", "e").replace("e+", "e")
    return f"{number:.1f}" if number < 10 else f"{number:.0f}"


def _escape(words: str) -> str:
    return html.escape(text.printable(words))


def _prose(words: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", _escape(words))
