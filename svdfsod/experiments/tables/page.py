"""The HTML report: one file, with no script and nothing to fetch."""

from html import escape

from .collect import Row
from .layout import Table, by_benchmark, protocol_marks
from .plots import plots_of
from .text import groups_of

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Few-shot detection results</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff;
       max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .3rem; text-align: right; vertical-align: top; white-space: nowrap }
small { display: block; font-size: .68rem; color: #555 }
th[colspan] { text-align: center; border-bottom: 1px solid #999 }
thead { border-bottom: 1px solid }
tbody th, thead th:first-child { text-align: left }
tbody th { font-weight: normal }
tbody tr:hover { background: #f1f3f5 }
.note { color: #555; font-size: .85rem; margin: .3rem 0; max-width: 55rem }
svg { max-width: 100%; height: auto }
</style></head><body><h1>Few-shot detection results</h1>
"""


def html_page(tables: list[Table], rows: list[Row]) -> str:
    parts = [_HEAD, *map(_table, tables)]
    marks = protocol_marks(rows)
    for group in by_benchmark(rows):
        labels = [f"{row.label} {marks[row.protocol]}" for row in group]
        has_classes = group[0].runs[0].scores["per_class"]  # retrieval has none, and no plots
        for caption, svg in plots_of(group, labels) if has_classes else ():
            parts.append(f"<h2>{escape(caption)}</h2>{svg}")
    return "\n".join([*parts, "</body></html>\n"])


def _table(table: Table) -> str:
    groups = "".join(f'<th colspan="{len(m)}">{escape(head)}</th>' for head, m in groups_of(table))
    columns = "".join(f"<th>{escape(heading)}</th>" for _, heading in table.columns)
    body = "\n".join(
        f'<tr><th scope="row">{escape(label)}</th>'
        + "".join(
            "<td>{}{}<small>{}</small></td>".format(*cell.partition(" "))
            for cell in (bases, *cells)
        )
        + "</tr>"
        for label, bases, cells in table.rows
    )
    return (
        f'<h2>{escape(table.title)}</h2><div class="scroll"><table><thead>'
        f"<tr><td></td><td></td>{groups}</tr><tr><th>Method</th><th>Bases</th>{columns}</tr>"
        f"</thead><tbody>\n{body}</tbody></table></div>"
        + "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    )
