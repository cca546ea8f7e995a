"""Side-by-side timing, and peak memory."""

import ctypes
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    baseline: Callable[[], object] | None
    repeats: int = 5  # after a warm-up; at 0, one call and no warm-up


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, above what was held before the call


def measure(case: Case, device: str) -> list[Cost]:
    """The best times of ours and then the baseline, taken in turns. Memory is the warm-up's."""
    calls = [call for call in (case.ours, case.baseline) if call is not None]
    first = [_with_memory(call, device) for call in calls]
    rounds = [[_seconds(call, device) for call in calls] for _ in range(case.repeats)]
    return [
        Cost(min([x[i] for x in rounds] or [cost.seconds]), cost.megabytes)
        for i, cost in enumerate(first)
    ]


def _seconds(call: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    call()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _with_memory(call: Callable[[], object], device: str) -> Cost:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        seconds = _seconds(call, device)
        return Cost(seconds, (torch.cuda.max_memory_allocated(device) - before) / 2**20)
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
    except (OSError, AttributeError):  # not Linux
        return Cost(_seconds(call, device), math.nan)
    before = _peak_kilobytes()
    return Cost(_seconds(call, device), (_peak_kilobytes() - before) / 2**10)


def _peak_kilobytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
