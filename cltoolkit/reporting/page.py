"""One HTML page with all tables and plots. It has no script, and loads nothing."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from cltoolkit.reporting import tables
from cltoolkit.reporting.groups import Group, shown
from cltoolkit.reporting.plots import Plot
from cltoolkit.reporting.runs import Run

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { margin-bottom: 0; } h2 { margin: 2.5rem 0 .5rem; font-size: 1.2rem; }
p, figcaption { color: #555; margin: .3rem 0 .8rem; }
figure { margin: 0; } img { max-width: 100%; }
.table { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap; vertical-align: top; }
th { border-bottom: 1px solid; } tbody tr:nth-child(even) { background: #f5f5f5; }
.text { text-align: left; white-space: normal; max-width: 22rem; }
.notes { background: #fff4e0; border-left: 4px solid #d55e00; padding: .6rem 1rem .6rem 2rem; }
details { margin: 1.5rem 0; } summary { cursor: pointer; font-weight: 600; margin-bottom: .5rem; }
"""


def page(
    title: str,
    runs: Sequence[Run],
    groups: Sequence[Group],
    notes: Sequence[str],
    shared: Mapping[str, Any],
    plots: Sequence[Plot],
) -> str:
    finished = sum(run.state == "finished" for run in runs)
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape(title)}</h1><p>Finished runs: {finished} of {len(runs)}.</p>",
    ]
    if notes:
        parts += ['<ul class="notes">', *(f"<li>{escape(note)}</li>" for note in notes), "</ul>"]
    parts += [f"<h2>Results</h2><p>{tables.ACCURACY_CAPTION}</p>"]
    parts += [_table(tables.summary(groups, tables.ACCURACY)), *map(_figure, plots)]
    if plots:
        parts.append(_table(tables.summary(groups, tables.SPEED)))
    settings = [[shown(key), shown(value)] for key, value in shared.items()]
    listed = [[shown(run.name), run.state, shown(run.seed), _final(run)] for run in runs]
    for heading, table in (
        ("Runs", tables.Table(["Folder", "State", "Seed", "Final (%)"], listed, 2)),
        ("Settings that all runs share", tables.Table(["Setting", "Value"], settings, 2)),
    ):
        parts.append(f"<details><summary>{heading}</summary>{_table(table)}</details>")
    return "\n".join([*parts, "</body></html>\n"])


def _final(run: Run) -> str:
    return f"{100 * run.results['final_accuracy']:.2f}" if run.results else "-"


def _table(table: tables.Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        looks = [' class="text"' * (number < table.text_columns) for number in range(len(cells))]
        pairs = zip(looks, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{look}>{escape(cell)}</{tag}>' for look, cell in pairs)}</tr>"

    head, body = line("th", table.headings), "\n".join(line("td", row) for row in table.rows)
    return f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _figure(plot: Plot) -> str:
    source = f"data:image/png;base64,{base64.b64encode(plot.png).decode()}"
    return (
        f"<h2>{plot.title}</h2><figure><figcaption>{plot.caption}</figcaption>"
        f'<img alt="{plot.title}" width="{plot.width}" src="{source}"></figure>'
    )
