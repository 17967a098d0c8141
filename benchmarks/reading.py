"""What it costs to read a part of a run, and to follow one, at one size and at ten times it.

    python -m benchmarks.reading [--calls 10000000] [--seconds 100] [--only parts|cursor] [--folder DIR]

The parts come from 8 generated journals on two hosts, which take 8.4 GB of disk. The cursor follows 64 that
gain 2,000 calls each between two polls, and that reuse their chunks after 40 polls.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.scale import measure
from tests.support.journal_writer import T0, JournalWriter
from tests.support.live_journal import LiveJournal

_RANKS, _CALLS_A_STEP, _REPEATS = 8, 100, 3
_LIVE_RANKS, _CALLS_A_SECOND, _SECOND = 64, 2000, 10**9
_PERIOD = _SECOND // _CALLS_A_SECOND


def spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def in_a_process(function, *arguments):
    """A child inherits its parent's peak memory, so the parent must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def generate(folder: Path, calls: int) -> None:
    """All ranks have the same records, which costs a reader no less."""
    journal = JournalWriter(folder, 0, _RANKS, job="reading")
    site = journal.site("all_reduce", group=journal.group("0", range(_RANKS), backend_seq=0))
    contexts = [journal.context(module=f"layers.{n}") for n in range(_CALLS_A_STEP)]
    for first in range(0, calls, 100 * _CALLS_A_STEP):
        write(journal, site, contexts, np.arange(first, min(first + 100 * _CALLS_A_STEP, calls)), T0)
    for rank in range(_RANKS):
        journal.rank, journal.path = rank, folder / f"rank{rank}.ctj"
        journal.process |= {"pid": rank, "host": f"node{rank // 4}", "clock": f"boot{rank // 4}"}
        journal.close()


def write(journal: JournalWriter, site: int, contexts: list[int], calls: np.ndarray, start_ns: int) -> int:
    """Adds the calls with those numbers, which are whole steps, and returns when the last was issued."""
    times, steps = start_ns + _PERIOD * (calls + 1), calls // _CALLS_A_STEP
    where = {"site": site, "context": np.resize(contexts, len(calls)), "step": steps}
    journal.collectives(issue_ns=times, wait_ns=times, done_ns=times + _PERIOD // 2, in_numel=64, **where)
    for step, first in zip(steps[::_CALLS_A_STEP].tolist(), times[::_CALLS_A_STEP].tolist(), strict=True):
        journal.step(step, first - 1, first - 1 + _CALLS_A_STEP * _PERIOD)
    return int(times[-1])


def parts(folder: Path, calls: int, scratch: Path) -> None:
    journals, table = folder / f"{_RANKS}x{calls}", scratch / "part.csv"
    if not journals.exists():
        in_a_process(generate, journals, calls)
    step = calls // _CALLS_A_STEP // 3
    steps, second = f"--steps={step}-{step + 9}", calls // 3 // _CALLS_A_SECOND
    for name, options, expected in (
        ("Ten steps", [steps], 10 * _CALLS_A_STEP * _RANKS),
        ("Ten steps of one rank", [steps, "--ranks=1"], 10 * _CALLS_A_STEP),
        ("Two seconds", [f"--from={second}", f"--to={second + 2}"], 2 * _CALLS_A_SECOND * _RANKS),
    ):
        words = [sys.executable, "-m", "commtrace", "export", str(journals), "-o", str(table), *options]
        results = [measure(words) for _ in range(_REPEATS)]
        rows, explained = in_a_process(count_rows, table)
        if not rows == explained == expected:
            sys.exit(f"wrong answer for {options}: {rows} calls, of which {explained} met their peers")
        cpu, memory = ([getattr(result, key) for result in results] for key in ("cpu_seconds", "gigabytes"))
        print(f"| {_RANKS} x {calls:,} | {name} | {spread(cpu, 1)} | {spread(memory, 2)} |", flush=True)


def count_rows(table: Path) -> tuple[int, int]:
    transfers = pl.read_csv(table, columns=["transfer_ns"]).to_series()
    return len(transfers), transfers.count()


def follow(folder: Path, seconds: int) -> str:
    """The writers share the process. They hold a few chunks each, and their time is left out."""
    from commtrace.tables.journal.cursor import Cursor

    journals = [LiveJournal(folder, rank, _LIVE_RANKS, size_limit=8 << 20) for rank in range(_LIVE_RANKS)]
    sites = [
        own.site("all_reduce", group=own.group("0", range(_LIVE_RANKS), backend_seq=0)) for own in journals
    ]
    contexts = [[own.context(module=f"layers.{n}") for n in range(_CALLS_A_STEP)] for own in journals]
    cursor, start, seen = Cursor(folder), journals[-1].start_ns, 0
    cpu = defaultdict(list)

    def timed(function):
        before = time.process_time()
        result = function()
        cpu[function.__name__].append(1000 * (time.process_time() - before))
        return result

    for second in range(seconds):
        calls = second * _CALLS_A_SECOND + np.arange(_CALLS_A_SECOND)
        for journal, site, own in zip(journals, sites, contexts, strict=True):
            journal.flush(write(journal, site, own, calls, start))
        timed(cursor.poll)
        seen += timed(cursor.news).collectives.height
        if second % 5 == 4:
            timed(cursor.window)
    if seen != _LIVE_RANKS * _CALLS_A_SECOND * seconds:
        sys.exit(f"wrong answer: the news had {seen:,} calls")
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    figures = [spread(cpu[name], 0) for name in ("poll", "news", "window")]
    return f"| {seconds} | {seen:,} | {' | '.join(figures)} | {gigabytes:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000_000, help="on each rank")
    parser.add_argument("--seconds", type=int, default=100, help="of the job that is followed; at least 50")
    parser.add_argument("--only", choices=["parts", "cursor"])
    parser.add_argument("--folder", type=Path, help="keep the generated runs here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if arguments.only != "cursor":
            print("| Ranks x calls | `export` of | CPU seconds | Peak GB |\n|---|---|--:|--:|")
            for share in (10, 1):
                parts(arguments.folder or scratch, arguments.calls // share, scratch)
        if arguments.only != "parts":
            print("| Seconds | Calls | Poll, ms | News, ms | Window, ms | Peak GB |\n" + "|--:" * 6 + "|")
            for share in (10, 1):
                print(in_a_process(follow, scratch / f"live{share}", arguments.seconds // share), flush=True)


if __name__ == "__main__":
    main()
