"""The share of faulty jobs whose root cause `diagnose` names, and of healthy jobs that it accuses.

    python -m benchmarks.hangs [--faulty 160] [--healthy 70] [--first-seed 0] [--folder DIR]

Each seed gives a real Gloo job: a layout, a fault or a harmless habit, a rank and a step. A job is diagnosed
again and again while it runs, as by a watchdog, and once more after it has ended or been killed. A fault
counts as named only if the first alarm and the last verdict each hold one entry, and that is right. Any
problem or suspicion in a healthy job, at any time, is an accusation.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks._fault_plans import FAULTS, HABITS, Plan

_DEADLINE_SECONDS = 120
_POLL_SECONDS = 0.1  # as torchrun's
_LOOK_SECONDS = 1.5
_CONTEXT = multiprocessing.get_context("forkserver")
# Starting a process polls all the others, and two threads must not read one exit status.
_PROCESSES = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    verdicts: list[list[dict]]  # the first alarm while it ran, if there was one, and the last word

    @property
    def is_right(self) -> bool:
        if not self.plan.is_faulty:
            return not any(self.verdicts)
        return all(len(rows) == 1 and self.plan.is_answered_by(rows[0]) for rows in self.verdicts)

    def __str__(self) -> str:
        rows = (f"{row['kind']} {row['ranks']}: {row['message']}" for rows in self.verdicts for row in rows)
        return "\n".join([str(self.plan), *rows])


def _run_rank(plan: Plan, rank: int, folder: Path) -> None:
    from benchmarks._faulty_jobs import run_rank

    run_rank(plan, rank, folder)


def verdict(folder: Path, *, is_over: bool) -> tuple[list[dict], list[dict]]:
    """The problems and the suspicions."""
    # Not at the top, because the ranks import this module too.
    from commtrace.analysis.join.ranks import join_ranks
    from commtrace.analysis.problems.diagnosis import Diagnosis
    from commtrace.cli.diagnose import examine
    from commtrace.tables.reader import read

    if is_over:
        diagnosis = Diagnosis.of(join_ranks(read(folder)))
    else:
        diagnosis = examine(argparse.Namespace(path=str(folder), run=None))[1]
    return [p.as_row() for p in diagnosis.problems], [s.as_row() for s in diagnosis.suspicions]


def run_job(plan: Plan, folder: Path) -> Outcome:
    ranks = [_CONTEXT.Process(target=_run_rank, args=(plan, r, folder)) for r in range(plan.world_size)]
    over = threading.Event()

    def launch() -> None:
        """Like torchrun, it ends every rank once one has failed."""
        deadline = time.monotonic() + _DEADLINE_SECONDS
        try:
            while not over.wait(_POLL_SECONDS) and time.monotonic() < deadline:
                with _PROCESSES:
                    codes = [rank.exitcode for rank in ranks]
                if None not in codes or any(codes):
                    break
        finally:
            with _PROCESSES:
                for rank in ranks:
                    rank.kill()
                for rank in ranks:
                    rank.join()
            over.set()

    with _PROCESSES:
        for rank in ranks:
            rank.start()
    launcher, alarms = threading.Thread(target=launch), []
    launcher.start()
    try:
        while not alarms and not over.wait(_LOOK_SECONDS):
            if _is_under_way(plan, folder):
                problems, suspicions = verdict(folder, is_over=False)
                if problems or (suspicions and not plan.is_faulty):
                    alarms.append(problems or suspicions)
    finally:
        over.set()
        launcher.join()
    problems, suspicions = verdict(folder, is_over=True)
    return Outcome(plan, [*alarms, problems or suspicions])


def _is_under_way(plan: Plan, folder: Path) -> bool:
    """On a busy machine, start-up alone can outlast a faulty job's short --stall-after."""
    if plan.is_faulty and not folder.with_suffix(".planted").exists():
        return False
    return sum(bool(file.stat().st_size) for file in folder.glob("*.ctj")) == plan.world_size


def run_jobs(plans: Sequence[Plan], folder: Path, at_once: int) -> Iterator[Outcome]:
    _CONTEXT.set_forkserver_preload(["benchmarks._faulty_jobs"])
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(at_once) as threads:
        yield from threads.map(lambda plan: run_job(plan, folder / f"{plan.fault}-{plan.seed}"), plans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faulty", type=int, default=10 * len(FAULTS), help="how many jobs with a fault")
    parser.add_argument("--healthy", type=int, default=10 * len(HABITS), help="how many without")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3, help="how many jobs run side by side")
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the journals")
    arguments = parser.parse_args()
    plans = [
        Plan.draw(arguments.first_seed + number, is_faulty)
        for is_faulty, count in ((True, arguments.faulty), (False, arguments.healthy))
        for number in range(count)
    ]
    right, total = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in run_jobs(plans, arguments.folder or Path(scratch), arguments.at_once):
            total[outcome.plan.fault] += 1
            right[outcome.plan.fault] += outcome.is_right
            if not outcome.is_right:
                print(f"Wrong: {outcome}\n", flush=True)
    print("| Fault or habit | Jobs | Right |\n|---|---|---|")
    for name in total:
        print(f"| {name} | {total[name]} | {right[name]} |")
    named, accused = sum(right[name] for name in FAULTS), sum(total[name] - right[name] for name in HABITS)
    print(f"\nRoot cause named: {named} of {arguments.faulty}. Accused: {accused} of {arguments.healthy}.")


if __name__ == "__main__":
    main()
