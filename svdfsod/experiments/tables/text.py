"""Tables for the terminal, Markdown, LaTeX and CSV. Users' names stay text in each."""

import csv
import io
import re
import textwrap
from itertools import groupby

from tabulate import tabulate

from .collect import Row
from .layout import Table, by_benchmark, class_metrics, places_of, quoted_entries, quoted_figure
from .statistics import lines_of

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, [ and * would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
}


def groups_of(table: Table) -> list[tuple[str, list[int]]]:
    """Each group's heading, and the indices of its columns."""
    indices = range(len(table.columns))
    return [
        (head, list(members)) for head, members in groupby(indices, lambda i: table.columns[i][0])
    ]


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def terminal(tables: list[Table]) -> str:
    """One block per split, since all three would not fit a line."""
    blocks = []
    for table in tables:
        for heading, members in groups_of(table):
            rows = [
                [_one_line(label), bases, *shown]
                for label, bases, cells in table.rows
                if any(shown := [cells[i] for i in members])
            ]
            headers = [heading, "Bases", *(table.columns[i][1] for i in members)]
            blocks.append(
                f"{_one_line(table.title)}\n{tabulate(rows, headers, disable_numparse=True)}"
            )
    notes = dict.fromkeys(note for table in tables for note in table.notes)
    return "\n\n".join([*blocks, "\n".join(textwrap.fill(_one_line(x), 100) for x in notes)])


def markdown(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", _one_line(text))

    blocks = []
    for table in tables:
        headers = ["Method", "Bases", *(", ".join(column) for column in table.columns)]
        rows = [[escape(label), bases, *cells] for label, bases, cells in table.rows]
        body = tabulate(rows, headers, "github", disable_numparse=True)
        blocks += [f"### {escape(table.title)}", body, *map(escape, table.notes)]
    return "\n\n".join(blocks) + "\n"


def latex(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in _one_line(text))

    def stacked(cell: str) -> str:
        """The interval goes under the mean, or fifteen columns would be too small to read."""
        mean, _, rest = map(escape, cell.partition(" "))
        if not rest:
            return mean
        return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{mean}\\[-3pt]\tiny {rest}\end{{tabular}}"

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,adjustbox} and \usepackage[T1]{fontenc}."]
    for table in tables:
        groups = groups_of(table)
        lines += [
            r"\begin{table*}[!htbp]",
            r"\centering\setlength{\tabcolsep}{2.5pt}",
            rf"\caption{{{escape(table.title)}.}}",
            r"\begin{adjustbox}{max width=\textwidth}",
            rf"\begin{{tabular}}{{lr{'c' * len(table.columns)}}}",
            r"\toprule",
            line(["", "", *(rf"\multicolumn{{{len(m)}}}{{c}}{{{head}}}" for head, m in groups)]),
            " ".join(rf"\cmidrule(lr){{{m[0] + 3}-{m[-1] + 3}}}" for _, m in groups),
            line(["Method", "Bases", *(heading for _, heading in table.columns)]),
            r"\midrule",
            *(
                line([escape(label), bases, *map(stacked, cells)])
                for label, bases, cells in table.rows
            ),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\par\smallskip\raggedright\footnotesize " + r"\par ".join(map(escape, table.notes)),
            r"\end{table*}",
            "",
        ]
    return "\n".join(lines)


def comma_separated(rows: list[Row], per_class: bool, published: bool) -> str:
    """One line per figure, for every metric, at full precision."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    buffer.write("recipe,variant,baseline,protocol,split,shots,metric,mean,low,high,n\n")
    for group in by_benchmark(rows):
        metrics = list(dict.fromkeys(m for row in group for m in row.runs[0].scores["means"]))
        metrics += class_metrics(group) if per_class else []
        figures = [(place, metric) for place in places_of(group) for metric in metrics]
        for line in lines_of(group):
            row, baseline = line.row, line.baseline.label if line.baseline else ""
            labels = [_inert(x) for x in (row.recipe, row.variant, baseline, row.protocol)]
            for place, metric in figures:
                if value := line.at(place, metric):
                    mean, margin, n = value
                    bounds = ["", ""] if margin is None else [mean - margin, mean + margin]
                    writer.writerow([*labels, place[0], place[1] or "", metric, mean, *bounds, n])
        for entry in quoted_entries(group) if published else []:
            for place, metric in figures:
                if quoted := quoted_figure(entry, place, metric):
                    writer.writerow(
                        [entry["label"], "", "", "quoted", *place, metric, quoted, "", "", ""]
                    )
    return buffer.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
