"""How soon `watch` names a rank that turns slow, gets stuck or dies.

    python -m benchmarks.watch_faults [--jobs 40] [--first-seed 0] [--at-once 5] [--folder DIR]

Each seed gives a real Gloo job with three faults, and its own `commtrace watch --json`. The time runs from
the fault's first moment until the line arrives that names exactly that rank, with a right kind. Any other
event that begins is a false one.
"""

import argparse
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks._watch_plans import FATAL, SLOW, Fault, Plan
from benchmarks._watching import Watch, job, machine_load

_TARGETS = dict.fromkeys(SLOW, 10) | dict.fromkeys(FATAL, 15)
_PATIENCE_SECONDS = 25


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    delays: dict[Fault, float]  # infinite where it was never named
    recoveries: int  # slow ranks whose end was told before the job's
    mistakes: list[str]


def run_job(plan: Plan, folder: Path) -> Outcome:
    watch, marks = Watch(folder), [folder.with_suffix(f".fault{n}") for n in range(len(plan.faults))]
    with job(plan, folder) as over:
        while not marks[-1].exists() and not over.wait(0.2):
            pass
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline and not any(map(plan.faults[-1].is_named_by, watch.events)):
            time.sleep(0.2)
    mistakes = watch.finish(60)
    began = [event for event in watch.events if event["state"] == "began"]
    if 2 * len(began) != len(watch.events):
        mistakes.append("not every event that began has ended")
    onsets, delays = [float(mark.read_text()) for mark in marks], {}
    for fault, onset, limit in zip(plan.faults, onsets, [*onsets[1:], math.inf], strict=True):
        named = next(
            (event for event in began if fault.is_named_by(event) and onset < event["time"] < limit), None
        )
        delays[fault] = named["time"] - onset if named else math.inf
        began = [event for event in began if event is not named]
    mistakes += (f"false event at {event['time'] - onsets[0]:.0f} s: {event}" for event in began)
    recoveries = sum(event["message"].startswith("The slowdown") for event in watch.events)
    return Outcome(plan, delays, recoveries, mistakes)


def print_table(outcomes: list[Outcome]) -> None:
    print("| Fault | Planted | Named in time | Median | Slowest |\n|---|--:|--:|--:|--:|")
    for name, kinds in [*((kind, [kind]) for kind in _TARGETS), ("Slow", SLOW), ("Stuck or dead", FATAL)]:
        pairs = [pair for outcome in outcomes for pair in outcome.delays.items() if pair[0].kind in kinds]
        if delays := [delay for _, delay in pairs]:
            in_time = sum(delay <= _TARGETS[fault.kind] for fault, delay in pairs)
            print(f"| {name} | {len(pairs)} | {in_time} | {np.median(delays):.1f} s | {max(delays):.1f} s |")
    recoveries = sum(outcome.recoveries for outcome in outcomes)
    mistakes = sum(len(outcome.mistakes) for outcome in outcomes)
    print(
        f"\nRecoveries told: {recoveries}. False events and other mistakes: {mistakes}. At {machine_load()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=5, help="how many jobs run side by side")
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the journals")
    arguments = parser.parse_args()
    plans = [Plan.draw(arguments.first_seed + number) for number in range(arguments.jobs)]
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as threads:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for outcome in threads.map(lambda plan: run_job(plan, folder / f"job{plan.seed}"), plans):
            outcomes.append(outcome)
            late = [
                f"{d:.1f} s for {fault}" for fault, d in outcome.delays.items() if d > _TARGETS[fault.kind]
            ]
            if late or outcome.mistakes:
                print(outcome.plan, *late, *outcome.mistakes, sep="\n  ", flush=True)
    print_table(outcomes)


if __name__ == "__main__":
    main()
