"""Time and peak memory of `report` and `diagnose` on generated journals.

    python -m benchmarks.scale [--ranks 8] [--calls 10000000] [--calls-a-step 100] [--folder DIR]

It runs a tenth of the size and then all of it: a tenth of the ranks where there are many, or else of the
calls. The defaults make 8 full journals, which take 8.4 GB of disk. Each host has a clock of its own, and the
job has tensor-parallel, data-parallel and whole-world groups. One rank is late once, another gives a wrong
size once, and a third never enters the last call; the commands must name them.

A run that fits in memory is also read from Parquet and sorted by Polars, for comparison.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tests.support.journal_writer import T0, UNIX_T0, JournalWriter

_HOST = 8
_LARGEST_BASELINE = 11_000_000
_LATE_RANK, _WRONG_RANK, _ABSENT_RANK = 5, 3, 2
_MS, _SECOND = 10**6, 10**9
_TENSOR, _DATA, _WORLD = range(3)

_COMMAND = [sys.executable, "-m", "commtrace"]
# It times itself, so that starting Python does not count in its favour or ours.
_BASELINE = """
import sys, time, polars
start = time.perf_counter()
polars.read_parquet(sys.argv[1]).sort("match_id")
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str


def simulate(ranks: int, per_host: int, kinds: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """When each rank starts and ends each call. `kinds` are one step's, whose last joins all ranks."""
    chance = np.random.default_rng(0)
    starts, ends = np.zeros((2, steps, len(kinds), ranks), np.int64)
    now = np.zeros((steps, ranks), np.int64)
    for place, kind in enumerate(kinds):
        starts[:, place] = now + _MS + chance.integers(0, _MS // 5, now.shape)
        starts[steps // 2, place, _LATE_RANK] += 300 * _MS * (place == 1)
        hosts = starts[:, place].reshape(steps, -1, per_host)
        last = hosts.max(axis={_TENSOR: 2, _DATA: 1, _WORLD: (1, 2)}[kind], keepdims=True)
        transfer = chance.integers(200_000, 230_000, now.shape)
        now = ends[:, place] = np.broadcast_to(last, hosts.shape).reshape(now.shape) + transfer
    lengths = now.max(1)
    for times in (starts, ends):
        times += (np.cumsum(lengths) - lengths)[:, None, None]
    return starts.reshape(-1, ranks), ends.reshape(-1, ranks)


def generate(folder: Path, ranks: int, calls: int, per_step: int = 100) -> None:
    per_host, place = min(_HOST, ranks // 2), np.arange(calls) % per_step
    kinds = np.select([place == per_step - 1, place % 5 == 4], [_WORLD, _DATA], _TENSOR)
    starts, ends = simulate(ranks, per_host, kinds[:per_step], calls // per_step)
    wrong_call = calls // 3 // per_step * per_step
    seq = sum((kinds == kind) * (np.cumsum(kinds == kind) - 1) for kind in range(3))
    for rank in range(ranks):
        host = rank // per_host
        chance = np.random.default_rng(host)
        rate, skew = 1 + chance.uniform(-20e-6, 20e-6), int(chance.integers(-5 * _SECOND, 5 * _SECOND))
        start, end = (T0 + (times[:, rank] * rate).astype(np.int64) for times in (starts, ends))
        options = {"host": f"node{host}", "clock": f"boot{host}", "job": "scale", "state": "open"}
        times = {"unix_start_ns": UNIX_T0 + skew, "end_ns": int(end[-1]) + 90 * _SECOND}
        with JournalWriter(
            folder, rank, ranks, heartbeat_period_ns=_SECOND // 2, **options, **times
        ) as journal:
            groups = [
                (f"tp{host}", range(host * per_host, (host + 1) * per_host), "tp"),
                (f"dp{rank % per_host}", range(rank % per_host, ranks, per_host), "dp"),
                ("0", range(ranks), None),
            ]
            sites = [
                journal.site("all_reduce", group=journal.group(name, members, backend_seq=0), mesh_dim=dim)
                for name, members, dim in groups
            ]
            contexts = [
                journal.context(
                    module=f"layers.{n // 5}.mlp", stack=[f"model.py:{10 + n % 5}", "train.py:40"]
                )
                for n in range(per_step)
            ]
            done = np.arange(calls) < calls - 1
            fields = {
                "issue_ns": start,
                "done_ns": end * done,
                "wait_ns": start,
                "blocked_ns": (end - start) * done,
                "status": done.astype(np.uint32),
                "waiting": ~done,
                "site": np.array(sites)[kinds],
                "context": np.array(contexts)[place],
                "seq": seq,
                "step": np.arange(calls) // per_step,
                "in_numel": 4096 * (1 + place),
            }
            fields["in_numel"][wrong_call] += rank == _WRONG_RANK
            journal.collectives(**{name: a[: calls - (rank == _ABSENT_RANK)] for name, a in fields.items()})
            edges = [T0, *end[per_step - 1 : -1 : per_step].tolist()]
            for step in range(len(edges) - 1):
                journal.step(step, edges[step], edges[step + 1])


def measure(words: list[str], status: int = 0) -> Measured:
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, code, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(code)
    if process.returncode != status:
        sys.exit(f"{' '.join(words)} ended with status {process.returncode}")
    cpu = usage.ru_utime + usage.ru_stime
    return Measured(time.perf_counter() - start, cpu, usage.ru_maxrss * 1024 / 1e9, output)


def run(folder: Path, ranks: int, calls: int, per_step: int, repeats: int) -> None:
    journals = folder / f"{ranks}x{calls}x{per_step}"
    table = journals.with_suffix(".parquet")
    if not journals.exists():
        # A child inherits its parent's peak memory, so the parent must stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(generate, journals, ranks, calls, per_step).result()

    def show(name: str, results: list[Measured]) -> None:
        figures = [spread(results, *each) for each in (("seconds", 1), ("cpu_seconds", 1), ("gigabytes", 2))]
        print(f"| {ranks:,} x {calls:,} | {name} | {' | '.join(figures)} |", flush=True)

    if ranks * calls <= _LARGEST_BASELINE:
        if not table.exists():
            measure([*_COMMAND, "export", str(journals), "-o", str(table)])
        baselines = [measure([sys.executable, "-c", _BASELINE, str(table)]) for _ in range(repeats)]
        show("Polars", [replace(each, seconds=float(each.output)) for each in baselines])
    middle = calls // per_step // 2
    for name, words, status, expected in (
        ("`report`", ["report"], 0, (ranks * calls - 1, [_LATE_RANK], [_WRONG_RANK, _ABSENT_RANK])),
        ("`diagnose`", ["diagnose"], 1, (None, [], [_WRONG_RANK, _ABSENT_RANK])),
        (
            "`report` of ten steps",
            ["report", f"--steps={middle - 5}-{middle + 4}"],
            0,
            (10 * ranks * per_step, [_LATE_RANK], None),
        ),
    ):
        results = [measure([*_COMMAND, *words, str(journals), "--json"], status) for _ in range(repeats)]
        with ProcessPoolExecutor(1) as pool:
            found = pool.submit(answer, results[-1].output).result()
        if any(wanted not in (None, got) for wanted, got in zip(expected, found, strict=True)):
            sys.exit(f"wrong answer from {name}: calls, stragglers and ranks at fault are {found}")
        show(name, results)


def answer(output: str) -> tuple[int | None, list[int], list[int]]:
    report = json.loads(output)
    stragglers = [row["rank"] for row in report.get("stragglers", ())]
    at_fault = [rank for problem in report["problems"] for rank in problem["ranks"]]
    return report.get("all_ranks", {}).get("calls"), stragglers, at_fault


def spread(results: list[Measured], name: str, digits: int) -> str:
    least, most = (f"{pick(getattr(each, name) for each in results):.{digits}f}" for pick in (min, max))
    return least if least == most else f"{least} to {most}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8, help="rounded to a multiple of 8")
    parser.add_argument("--calls", type=int, default=10_000_000, help="on each rank; rounded to whole steps")
    parser.add_argument("--calls-a-step", type=int, default=100, help="on each rank")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keep the generated runs here, and reuse them")
    arguments = parser.parse_args()
    is_wide, per_step = arguments.ranks >= 10 * _HOST, arguments.calls_a_step
    print("| Ranks x calls | Command | Seconds | CPU seconds | Peak GB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for share in (10, 1):
            ranks = max(1, round(arguments.ranks / (share if is_wide else 1) / _HOST)) * _HOST
            steps = max(10, arguments.calls // (1 if is_wide else share) // per_step)
            run(arguments.folder or Path(scratch), ranks, steps * per_step, per_step, arguments.repeats)


if __name__ == "__main__":
    main()
