"""Whether `watch` stays quiet, and its memory flat, beside healthy jobs.

    python -m benchmarks.watch_soak [--minutes 30] [--seed 0] [--folder DIR]

Three real Gloo jobs run side by side, each with its own watch. About every 25 s a job saves a checkpoint or
evaluates, on all ranks or on rank 0 alone, for up to 22 s.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks._watch_plans import Plan
from benchmarks._watching import Watch, job, machine_load

_JOBS = [("ddp", 2, 0.1), ("fsdp", 3, 0.3), ("pipeline_data", 4, 0.7)]  # layout, ranks, seconds a step
_SAMPLES = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the journals")
    arguments = parser.parse_args()
    plans = [Plan(arguments.seed + number, *shape, steps=10**9) for number, shape in enumerate(_JOBS)]
    with ExitStack() as stack:
        folder = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        watches = [Watch(folder / plan.layout) for plan in plans]
        endings = [stack.enter_context(job(plan, folder / plan.layout)) for plan in plans]
        began, last, usages = time.monotonic(), 0.0, []
        for _ in range(_SAMPLES):
            time.sleep(60 * arguments.minutes / _SAMPLES)
            usages.append([watch.usage() for watch in watches])
            counts = [len(watch.events) for watch in watches]
            for event in (event for watch in watches for event in watch.events if event["time"] > last):
                print(f"At {event['time'] - began:.0f} s: {event}")
            last = time.monotonic()
            print(f"{(time.monotonic() - began) / 60:.0f} min: events {counts}, {machine_load()}", flush=True)
        seconds = time.monotonic() - began
        assert not any(ending.is_set() for ending in endings), "a job has failed"
        for watch in watches:
            watch.process.terminate()
    print("| Job | Events | Share of a core | Memory over time |\n|---|--:|--:|---|")
    for plan, watch, usage in zip(plans, watches, zip(*usages, strict=True), strict=True):
        memory = ", ".join(f"{megabytes:.0f}" for _, megabytes in usage)
        print(f"| {plan.layout} | {len(watch.events)} | {usage[-1][0] / seconds:.0%} | {memory} MB |")
    for watch in watches:
        for complaint in watch.finish(10)[:-1]:
            print(complaint)


if __name__ == "__main__":
    main()
