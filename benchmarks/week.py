"""What is left of a week at 2,000 calls a second, in a journal of the default size.

    python -m benchmarks.week [--days 7] [--rate 2000] [--step-ms 500] [--max-size 1GiB]

The tracer's own journal writer is compiled with a simulated clock, and is given every call, step and
heartbeat of one rank, without torch. From 3/7 of the way on, loading data adds a tenth to each step.
"""

import argparse
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import polars as pl

from commtrace.capture.limits import parse_size
from commtrace.capture.native.build import source_folder, torch_folder
from commtrace.tables.reader import open_run

LINES = 200
_DRIVER = Path(__file__).with_name("week_writer")


def compile_writer(folder: Path) -> Path:
    sources = [
        path for path in sorted((source_folder() / "journal").glob("*.cpp")) if path.stem != "heartbeat"
    ]
    unit = folder / "writer.cpp"
    unit.write_text("".join(f'#include "{path}"\n' for path in [*sources, _DRIVER / "main.cpp"]))
    includes = [f"-I{_DRIVER}", f"-I{source_folder()}", "-isystem", torch_folder() / "include"]
    subprocess.run(
        ["c++", "-std=c++20", "-O2", "-DNDEBUG", *includes, unit, "-o", folder / "writer"], check=True
    )
    return folder / "writer"


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--rate", type=int, default=2000, help="calls a second")
    parser.add_argument("--step-ms", type=int, default=500)
    parser.add_argument("--max-size")
    options = parser.parse_args()
    steps, calls_a_step = (
        int(options.days * 86_400_000 / options.step_ms),
        options.step_ms * options.rate // 1000,
    )
    calls, first_slow, period = steps * calls_a_step, steps * 3 // 7, 10**9 // options.rate

    with tempfile.TemporaryDirectory() as folder:
        writer, journal = compile_writer(Path(folder)), Path(folder, "rank0.ctj")
        before = children_cpu_seconds()
        numbers = map(str, (parse_size(options.max_size), steps, calls_a_step, period, first_slow))
        peak = subprocess.check_output([writer, journal, *numbers], text=True).split()[1]
        print(f"Wrote {calls:,} calls in {steps:,} steps to {journal.stat().st_size:,} bytes")
        cost = (children_cpu_seconds() - before) / calls * 1e9
        print(f"The writer took {cost:.0f} ns of CPU a call, and {int(peak) / 1024:.0f} MiB at its peak")

        began = time.process_time()
        run = open_run(journal)
        print(f"Opening it took {time.process_time() - began:.1f} s of CPU")
        check_totals(run, calls, period)
        show_summaries(run.outline.step_summaries, steps, calls, first_slow)


def check_totals(run, calls: int, period: int) -> None:
    sums = ["calls", "bytes", "time_ns"]
    parts = [run.outline.dropped_totals.select("source", *sums)]
    for part in run.parts(500_000):
        rows = run.read(part).collectives
        rows = rows.filter(~pl.col("_margin")) if "_margin" in rows.columns else rows
        time_ns = (pl.col("done_ns") - pl.col("start_ns")).sum()
        parts.append(
            rows.group_by("source").agg(
                calls=pl.len().cast(pl.Int64), bytes=pl.sum("in_bytes"), time_ns=time_ns
            )
        )
    found = {source: tuple(rest) for source, *rest in pl.concat(parts).group_by("source").sum().iter_rows()}
    counts = {line: len(range(line - 1, calls, LINES)) for line in range(1, LINES + 1)}
    truth = {f"train.py:{line}": (n, n * 4000 * line, n * (period // 4)) for line, n in counts.items()}
    wrong = sum(found.get(source) != truth[source] for source in truth)
    print(f"{calls - parts[0]['calls'].sum():,} calls are retained")
    print(f"Lines whose retained and dropped calls, bytes or time miss the truth: {wrong} of {LINES}")


def show_summaries(rows: pl.DataFrame, steps: int, calls: int, first_slow: int) -> None:
    lacking = steps - rows["steps"].sum(), calls - rows["calls"].sum()
    print(f"{len(rows):,} summaries lack {lacking[0]} steps and {lacking[1]} calls")
    slow = rows.filter(pl.col("data_ns") > 0).row(0, named=True)
    last = slow["first_step"] + slow["steps"] - 1
    print(f"The slowdown began at step {first_slow:,}, and is placed in {slow['first_step']:,} to {last:,}")
    ages = (
        rows.filter(pl.col("first_step") > 1, pl.col("steps") > 0)
        .group_by("steps")
        .agg(
            seconds=(pl.col("end_ns") - pl.col("start_ns")).max() / 1e9,
            hours=(rows["end_ns"][-1] - pl.min("start_ns")) / 3.6e12,
        )
    )
    for width, seconds, hours in ages.sort("steps").iter_rows():
        print(f"  up to {hours:6.1f} hours old: {width:,} steps, {seconds:.1f} s a row")


if __name__ == "__main__":
    main()
