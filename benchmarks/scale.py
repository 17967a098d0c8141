"""Time and peak memory of `report` and `diagnose` on generated journals, beside Polars on the same table.

    python -m benchmarks.scale [--ranks 1024] [--calls 10000] [--folder DIR]

It runs a tenth of the ranks and then all of them. The job has eight ranks to a host, each host with a clock
of its own, and tensor-parallel, data-parallel and whole-world groups. One rank is late once, and another
never enters the last call; the commands must name them.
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
_CALLS_A_STEP = 100
_LATE_RANK, _ABSENT_RANK = 5, 2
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


def simulate(ranks: int, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When each rank starts and ends each call."""
    chance = np.random.default_rng(0)
    starts, ends = np.zeros((2, len(kinds), ranks), np.int64)
    now = np.zeros(ranks, np.int64)
    for call, kind in enumerate(kinds):
        starts[call] = now + _MS + chance.integers(0, _MS // 5, ranks)
        starts[call, _LATE_RANK] += 300 * _MS * (call == len(kinds) // 2 + 1)
        hosts = starts[call].reshape(-1, _HOST)
        last = hosts.max(axis={_TENSOR: 1, _DATA: 0, _WORLD: (0, 1)}[kind], keepdims=True)
        now = ends[call] = np.broadcast_to(last, hosts.shape).ravel() + chance.integers(
            200_000, 230_000, ranks
        )
    return starts, ends


def generate(folder: Path, ranks: int, calls: int) -> None:
    place = np.arange(calls) % _CALLS_A_STEP
    kinds = np.select([place == _CALLS_A_STEP - 1, place % 5 == 4], [_WORLD, _DATA], _TENSOR)
    kinds[-1] = _WORLD
    starts, ends = simulate(ranks, kinds)
    seq = sum((kinds == kind) * (np.cumsum(kinds == kind) - 1) for kind in range(3))
    for rank in range(ranks):
        host = rank // _HOST
        chance = np.random.default_rng(host)
        rate, skew = 1 + chance.uniform(-20e-6, 20e-6), int(chance.integers(-5 * _SECOND, 5 * _SECOND))
        start, end = (T0 + (times[:, rank] * rate).astype(np.int64) for times in (starts, ends))
        options = {"host": f"node{host}", "clock": f"boot{host}", "job": "scale", "state": "open"}
        times = {"unix_start_ns": UNIX_T0 + skew, "end_ns": int(end[-1]) + 90 * _SECOND}
        with JournalWriter(
            folder, rank, ranks, heartbeat_period_ns=_SECOND // 2, **options, **times
        ) as journal:
            groups = [
                (f"tp{host}", range(host * _HOST, (host + 1) * _HOST), "tp"),
                (f"dp{rank % _HOST}", range(rank % _HOST, ranks, _HOST), "dp"),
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
                for n in range(_CALLS_A_STEP)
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
                "step": np.arange(calls) // _CALLS_A_STEP,
                "in_numel": 4096 * (1 + place),
            }
            journal.collectives(**{name: a[: calls - (rank == _ABSENT_RANK)] for name, a in fields.items()})
            edges = [T0, *end[_CALLS_A_STEP - 1 : -1 : _CALLS_A_STEP].tolist()]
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


def run(folder: Path, ranks: int, calls: int) -> None:
    journals, table = folder / f"{ranks}x{calls}", folder / f"{ranks}x{calls}.parquet"
    if not table.exists():
        # A child inherits its parent's peak memory, so the parent must stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(generate, journals, ranks, calls).result()
        measure([*_COMMAND, "export", str(journals), "-o", str(table)])
    baseline = measure([sys.executable, "-c", _BASELINE, str(table)])
    baseline = replace(baseline, seconds=float(baseline.output))
    report = measure([*_COMMAND, "report", str(journals), "--json"])
    diagnosis = measure([*_COMMAND, "diagnose", str(journals), "--json"], status=1)
    late = [straggler["rank"] for straggler in json.loads(report.output)["stragglers"]]
    absent = [problem["ranks"] for problem in json.loads(diagnosis.output)["problems"]]
    if (late, absent) != ([_LATE_RANK], [[_ABSENT_RANK]]):
        sys.exit(f"wrong answer: stragglers {late}, ranks at fault {absent}")
    for name, result in (("Polars", baseline), ("report", report), ("diagnose", diagnosis)):
        ratio = result.seconds / baseline.seconds
        figures = f"{result.seconds:.1f} | {result.cpu_seconds:.1f} | {ratio:.2f} | {result.gigabytes:.2f}"
        print(f"| {ranks:,} x {calls:,} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help="rounded to whole hosts")
    parser.add_argument("--calls", type=int, default=10_000, help="on each rank")
    parser.add_argument("--folder", type=Path, help="keep the generated runs here, and reuse them")
    arguments = parser.parse_args()
    print("| Ranks x calls | Command | Seconds | CPU seconds | Times Polars | Peak GB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for share in (10, 1):
            hosts = max(2, round(arguments.ranks / share / _HOST))
            run(arguments.folder or Path(scratch), hosts * _HOST, arguments.calls)


if __name__ == "__main__":
    main()
