"""Timing and memory measurement. Only ratios taken in one run mean anything."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

Step = Callable[[], torch.Tensor]
OURS = "k2grad"
FLOOR = "floor"  # the least that the job must do, whose value means nothing


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass
class Workload:
    """Steps that do the same job, by name. The others' times are given over the first's."""

    steps: dict[str, Step]
    # Peers that prune, and how far their values may be from the exact ones.
    tolerances: dict[str, float] = field(default_factory=dict)
    # What a step runs within, and is not timed.
    settings: dict[str, Callable[[], AbstractContextManager]] = field(default_factory=dict)

    def run(self, name: str) -> tuple[torch.Tensor, float]:
        with self.settings.get(name, nullcontext)():
            wait_for_gpu()
            start = time.perf_counter()
            result = self.steps[name]()
            wait_for_gpu()
            return result, time.perf_counter() - start


def check_values(workload: Workload) -> None:
    values = {name: workload.run(name)[0] for name in workload.steps}
    values.pop(FLOOR, None)
    check_agreement(values, workload.tolerances)


def check_agreement(values: dict[str, torch.Tensor], tolerances: dict[str, float]) -> None:
    expected = next(iter(values.values())).double()
    for name, value in values.items():
        tolerance = tolerances.get(name, 1e-4)
        torch.testing.assert_close(
            value.double(),
            expected,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda m, n=name: f"{n} disagrees: {m}",
        )


def median_seconds(workload: Workload, seconds: float, min_rounds: int) -> dict[str, float]:
    """Runs the steps in turn, so that the machine's drift touches them all alike."""
    times: dict[str, list[float]] = {name: [] for name in workload.steps}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        rounds += 1
        for name, seconds_taken in times.items():
            if torch.cuda.is_initialized():  # or it would pay for what the last one evicted
                workload.run(name)
            seconds_taken.append(workload.run(name)[1])
    return {name: statistics.median(values) for name, values in times.items()}


def _status_mb(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def peak_mb(workload: Workload, name: str) -> float:
    """How far one step raises the resident memory (Linux only)."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mb("VmRSS")
    workload.run(name)
    return _status_mb("VmHWM") - before


def peak_gpu_mb(workload: Workload, name: str) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    workload.run(name)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def kernel_ms(workload: Workload, name: str) -> float:
    """How long one step keeps the GPU busy."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        workload.run(name)
    return sum(event.device_time_total for event in profile.key_averages()) / 1e3


def in_new_process(*arguments: str, **variables: str) -> Any:
    """Runs the benchmark script with these arguments, and reads the JSON on its last line."""
    command = [sys.executable, str(Path(__file__).with_name("run.py")), *arguments]
    result = subprocess.run(
        command, env={**os.environ, **variables}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(result.stdout.splitlines()[-1])
