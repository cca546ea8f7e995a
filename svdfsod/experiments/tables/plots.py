"""The report's plots, as SVG."""

import io
import warnings
from collections.abc import Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .collect import Place, Row
from .layout import class_metrics, describe_metric, is_coco, metrics_of, places_of, shots_label
from .statistics import Estimate, Line

_STYLE = {
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "svg.hashsalt": "svdfsod",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_MARKERS = "osD^vP"


def plots_of(rows: list[Row], labels: list[str]) -> Iterator[tuple[str, str]]:
    """Captions and pictures for one benchmark's rows."""
    places = places_of(rows)
    splits = [[place for place in places if place[0] == s] for s in sorted({s for s, _ in places})]
    main = metrics_of(rows)[:1]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for metric in main + metrics_of(rows, ["nR100"]):
            figure, panels = _figure(len(splits), 3.2)
            for axes, split in zip(panels, splits, strict=True):
                _dots(axes, [[Line(row).at(p, metric) for p in split] for row in rows], True)
                axes.set_xticks(range(len(split)), [shots_label(shots) for _, shots in split])
                axes.set(title=f"Split {split[0][0]}", ylabel=metric)
            yield f"{describe_metric(metric)} against shots", _svg(figure, labels)

        metrics = class_metrics(rows)
        figure, panels = _figure(len(splits), 1 + len(metrics) * (0.16 + 0.03 * min(len(rows), 8)))
        for axes, split in zip(panels, splits, strict=True):
            _classes(axes, rows, split[-1], metrics)
        yield "Each class at the most shots; novel classes are in bold", _svg(figure, labels)


def _figure(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(1.5 + 3.6 * panels, height))
    return figure, list(figure.subplots(1, panels, squeeze=False, sharey=True)[0])


def _dots(axes: Axes, series: list[list[Estimate | None]], upright: bool) -> None:
    """Means with their intervals, each series a little apart from the others."""
    for i, estimates in enumerate(series):
        shift = (i - (len(series) - 1) / 2) * (0.25 if upright else 0.6) / len(series)
        points = [(x + shift, e.mean, e.margin or 0) for x, e in enumerate(estimates) if e]
        at, means, margins = zip(*points, strict=True) if points else ((), (), ())
        style = {"color": f"C{i % 10}", "marker": _MARKERS[i % 6], "markersize": 4, "linewidth": 1}
        if upright:
            axes.errorbar(at, means, yerr=margins, **style)  # type: ignore[arg-type]
        else:
            axes.errorbar(means, at, xerr=margins, linestyle="", **style)  # type: ignore[arg-type]


def _classes(axes: Axes, rows: list[Row], place: Place, metrics: list[str]) -> None:
    _dots(axes, [[Line(row).at(place, metric) for metric in metrics] for row in rows], False)
    runs = [run for row in rows for run in row.cells.get(place, [])]
    novel = {name for run in runs for name in run.scores["novel_classes"]}
    names = [metric.partition("-")[2] for metric in metrics]
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(labelleft=True)
    for name, tick in zip(names, axes.get_yticklabels(), strict=True):
        tick.set_fontweight("bold" if name in novel else "normal")
    title = f"Split {place[0]}, {shots_label(place[1])}"
    axes.set(title=title, xlabel="AP" if is_coco(rows) else "AP50", ylim=(len(names) - 0.5, -0.5))
    axes.set_xlim(-2, 102)


def _svg(figure: Figure, labels: list[str]) -> str:
    figure.subplots_adjust(wspace=0.45, top=0.92)
    handles = figure.axes[0].containers
    figure.axes[-1].legend(
        handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False
    )
    buffer = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", bbox_inches="tight", metadata=blank)
    return "<svg" + buffer.getvalue().partition("<svg")[2]
