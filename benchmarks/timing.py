"""Side-by-side timing."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")
Runners = Mapping[str, Callable[[], object]]
TIMING_COLUMNS = ["Ours, ms", "Peer, ms", "Ratio"]


def time_side_by_side(runners: Runners, seconds: float = 1.5, rounds: int = 3) -> dict[str, float]:
    """Returns each runner's best time in milliseconds, after a warm-up, taking turns."""
    best = {name: 1000 * time_call(run)[0] for name, run in runners.items()}
    for _ in range(rounds):
        for name, run in runners.items():
            deadline = time.perf_counter() + seconds / rounds
            while True:
                best[name] = min(best[name], 1000 * time_call(run)[0])
                if time.perf_counter() > deadline:
                    break
    return best


def compare_with_peers(runners: Runners, seconds: float = 0.3, rounds: int = 2) -> list[str]:
    """The cells under `TIMING_COLUMNS`, for "ours" beside the fastest of the others."""
    times = time_side_by_side(runners, seconds, rounds)
    ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
    ratio = times[peer] / ours
    return [
        format_number(ours),
        f"{peer} {format_number(times[peer])}",
        f"{ratio:.1f}x" if ratio >= 1 else f"**{ratio:.2f}x**",
    ]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def time_call(run: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result
