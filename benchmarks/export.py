"""Speed and peak memory of the exports, beside torch.profiler's `export_chrome_trace` on the same calls.

    python benchmarks/export.py [--calls N]

The profiler writes many events for each call and commtrace one or two, so both rates are given. Memory is
what an export adds to a process that already holds the run, and is measured on Linux only.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import commtrace

SUFFIXES = ("pftrace", "json", "json.gz", "parquet", "csv", "jsonl")
TIMELINES = SUFFIXES[:3]
GROWTH = 10


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(write: Callable[[str], object], path: Path) -> tuple[float, float, float]:
    """Seconds, megabytes written, and megabytes of memory at the peak beyond those held before."""
    peak_reset = Path("/proc/self/clear_refs")
    if is_linux := peak_reset.exists():
        peak_reset.write_text("5")
        before = megabytes("VmRSS")
    start = time.perf_counter()
    write(str(path))
    seconds = time.perf_counter() - start
    return seconds, path.stat().st_size / 1e6, megabytes("VmHWM") - before if is_linux else float("nan")


def record(folder: Path, calls: int) -> tuple[int, tuple[float, float, float]]:
    """Journals of `calls` collectives and of `GROWTH` times as many; the profiler's events and figures."""
    from _calls import standard_calls
    from torch.profiler import ProfilerActivity, profile

    with standard_calls() as standard:

        def work(count: int) -> None:
            for number in range(count):
                standard["dist.all_reduce" if number % 2 else "redistribute, S(0) to R"]()
                if number % 100 == 99:
                    commtrace.step()

        with commtrace.trace(folder / "small"):
            work(calls)
        with commtrace.trace(folder / "large"):
            work(calls * GROWTH)
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            work(calls)
    figures = measure(profiler.export_chrome_trace, folder / "profile.json")
    return len(json.loads((folder / "profile.json").read_bytes())["traceEvents"]), figures


def export(journals: Path, suffix: str) -> tuple[int, tuple[float, float, float]]:
    run = commtrace.load(journals)
    path = journals.with_name(f"export.{suffix}")
    figures = measure(run.export, path)
    path.unlink()
    return run.collectives.height + (run.redistributions.height if suffix in TIMELINES else 0), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=20_000, help="collectives in the smaller run")
    calls = parser.parse_args().calls

    def alone(function: Callable, *arguments: object) -> tuple:
        """In a new process, so that no export inherits the memory of another."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [("export_chrome_trace", calls, *alone(record, folder, calls))]
        for size, count in (("small", calls), ("large", calls * GROWTH)):
            results += [
                (f"commtrace .{suffix}", count, *alone(export, folder / size, suffix)) for suffix in SUFFIXES
            ]

    print("| Export | Calls | Seconds | Time a call / profiler's | Events a second | File, MB | Peak, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    profiler_seconds_a_call = results[0][3][0] / calls
    for label, count, events, (seconds, size, peak) in results:
        speed = f"{seconds:.2f} | {seconds / count / profiler_seconds_a_call:.2f} | {events / seconds:,.0f}"
        print(f"| {label} | {count:,} | {speed} | {size:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
