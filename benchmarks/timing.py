"""Side-by-side timing."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    baseline: Callable[[], object] | None
    repeats: int = 5


def measure(case: Case) -> list[float]:
    """Median seconds for ours and then the baseline, taken in turns after a warm-up."""
    calls = [call for call in (case.ours, case.baseline) if call is not None]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(case.repeats + 1):
        for call, seen in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seen.append(time.perf_counter() - start)
    return [statistics.median(seen[1:]) for seen in times]
