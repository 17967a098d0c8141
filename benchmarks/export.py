"""Speed of the exports beside torch.profiler's `export_chrome_trace`, and their memory as a run grows.

    python benchmarks/export.py [--calls N]

The profiler writes many events for each call and commtrace one or two, so both rates are given. Memory is
what an export adds to a process that already holds the run, and is measured on Linux only. The longer runs
are generated: every other call has a redistribution, and every tenth is asynchronous.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import commtrace

SUFFIXES = ("pftrace", "json", "json.gz", "parquet", "csv", "jsonl")
TIMELINES = SUFFIXES[:3]
# Ranks, and the calls of each as a multiple of --calls.
SHAPES = ((1, 1), (1, 10), (1, 50), (64, 0.25))
# Polars' allocator keeps freed memory for this long. An export that reused it would seem to need none.
SETTLING_SECONDS = 1.5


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
    """A journal of `calls` collectives; the profiler's events and figures for the same."""
    from _calls import standard_calls
    from torch.profiler import ProfilerActivity, profile

    with standard_calls() as standard:

        def work(count: int) -> None:
            for number in range(count):
                standard["dist.all_reduce" if number % 2 else "redistribute, S(0) to R"]()
                if number % 100 == 99:
                    commtrace.step()

        with commtrace.trace(folder / "traced"):
            work(calls)
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            work(calls)
    figures = measure(profiler.export_chrome_trace, folder / "profile.json")
    return len(json.loads((folder / "profile.json").read_bytes())["traceEvents"]), figures


def generate(folder: Path, ranks: int, calls: int) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.journal_writer import T0, JournalWriter

    number = np.arange(calls)
    step, is_async = number // 100, number % 10 == 9
    due = T0 + 100_000 * number + 10_000
    done = due + np.where(is_async, 250_000, 50_000)
    for rank in range(ranks):
        issue = due + np.random.default_rng(rank).integers(0, 10_000, calls)
        with JournalWriter(folder, rank, ranks) as journal:
            group = journal.group("0", range(ranks), backend_seq=0)
            gather = journal.site("all_gather", group=group, mesh_dim="tp")
            reduce = journal.site("all_reduce", group=group, is_async=True)
            context = journal.context(module="layers.0.mlp", stack=["model.py:10", "train.py:40"])
            journal.redistributions(
                start_ns=issue[::2] - 5000,
                end_ns=done[::2] + 5000,
                layout=journal.layout("[S(0)]", "[R]"),
                shape=[8, 32],
                context=context,
                step=step[::2],
            )
            journal.collectives(
                issue_ns=issue,
                done_ns=done,
                site=np.where(is_async, reduce, gather),
                context=context,
                in_numel=256,
                step=step,
                redistribution_id=np.where(number % 2, -1, number // 2),
            )
            for each in range(calls // 100):
                journal.step(each, T0 + each * 10**7, T0 + (each + 1) * 10**7)


def export(journals: Path, suffix: str) -> tuple[int, tuple[float, float, float]]:
    run = commtrace.load(journals)
    path = journals.with_name(f"export.{suffix}")
    time.sleep(SETTLING_SECONDS)
    figures = measure(run.export, path)
    path.unlink()
    return run.collectives.height + (run.redistributions.height if suffix in TIMELINES else 0), figures


def alone(function: Callable, *arguments: object) -> tuple:
    """In a new process, so that no export inherits the memory of another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compare_speed(folder: Path, calls: int) -> None:
    results = [("export_chrome_trace", *alone(record, folder, calls))]
    results += [(f"commtrace .{suffix}", *alone(export, folder / "traced", suffix)) for suffix in SUFFIXES]
    print(f"| {calls:,} calls | Seconds | Times the profiler | Events a second | File, MB | Peak, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    profiler_seconds = results[0][2][0]
    for label, events, (seconds, size, peak) in results:
        speed = f"{seconds:.2f} | {seconds / profiler_seconds:.2f} | {events / seconds:,.0f}"
        print(f"| {label} | {speed} | {size:.1f} | {peak:.0f} |")


def show_growth(folder: Path, calls: int) -> None:
    print("| Ranks x calls | " + " | ".join(f".{suffix}" for suffix in SUFFIXES) + " |")
    print("|---" + "|--:" * len(SUFFIXES) + "|")
    for ranks, multiple in SHAPES:
        count = round(calls * multiple)
        journals = folder / f"{ranks}x{count}"
        alone(generate, journals, ranks, count)
        figures = [alone(export, journals, suffix)[1] for suffix in SUFFIXES]
        cells = " | ".join(f"{peak:.0f} MB, {seconds:.1f} s" for seconds, _, peak in figures)
        print(f"| {ranks} x {count:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=20_000, help="collectives in the smallest run")
    calls = parser.parse_args().calls
    with tempfile.TemporaryDirectory() as name:
        compare_speed(Path(name), calls)
        print()
        show_growth(Path(name), calls)


if __name__ == "__main__":
    main()
