"""Means, 95% intervals and paired differences."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ..sweep.spec import default_baseline
from .collect import Place, Row, Run


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half the width of Student's 95% interval; None for a single run
    n: int  # 0 for a figure that is quoted


def estimate(values: Sequence[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    if not (n := len(known)):
        return None
    mean = math.fsum(known) / n
    if n == 1:
        return Estimate(mean, None, 1)
    variance = math.fsum((value - mean) ** 2 for value in known) / (n - 1)
    return Estimate(mean, _t_quantile(n - 1) * math.sqrt(variance / n), n)


@cache
def _t_quantile(degrees: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def figure(run: Run, metric: str) -> float | None:
    """A mean such as ``nAP50``, or one class's figure such as ``AP50-bird``."""
    name, _, label = metric.partition("-")
    return (run.scores["per_class"].get(label, {}) if label else run.scores["means"]).get(name)


class Line(NamedTuple):
    """A row's own figures, or its paired differences from a baseline's."""

    row: Row
    baseline: Row | None = None

    @property
    def label(self) -> str:
        return f"... minus {self.baseline.label}" if self.baseline else self.row.label

    def at(self, place: Place, metric: str) -> Estimate | None:
        ours = self.row.cells.get(place, [])
        if self.baseline is None:
            return estimate([figure(run, metric) for run in ours])
        a, b = (_by_pairing(runs, metric) for runs in (ours, self.baseline.cells.get(place, [])))
        return estimate([a[key] - b[key] for key in a if key in b])


def _by_pairing(runs: list[Run], metric: str) -> dict[tuple, float]:
    groups = defaultdict(list)
    for run in runs:
        if (value := figure(run, metric)) is not None:
            groups[run.pairing].append(value)
    return {key: math.fsum(values) / len(values) for key, values in groups.items()}


def lines_of(rows: list[Row]) -> Iterator[Line]:
    """Each row, and after it its difference from the baseline that shares most of its variant.

    A calibrated row is set against one that is not only where a sweep asks for that baseline.
    """
    for row in rows:
        yield Line(row)
        words, protocols = set(row.variant.split()), {row.protocol}
        if row.baseline != default_baseline(row.recipe):
            protocols.add(re.sub(r"calibrated with .*, (?=tested on )", "", row.protocol))
        candidates = [
            other
            for other in rows
            if other.recipe == row.baseline
            and other.protocol in protocols
            and set(other.variant.split()) <= words
        ]
        if candidates:
            yield Line(
                row, max(candidates, key=lambda x: (x.protocol == row.protocol, len(x.variant)))
            )
