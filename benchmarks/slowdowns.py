"""How often the search for slowdowns is right, on simulated jobs whose faults and costs are known.

python -m benchmarks.slowdowns [--runs 200] [--first-seed 200000]
"""

import argparse
import itertools
import statistics
from dataclasses import dataclass

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.slowdowns import find_slowdowns
from tests.support.simulated_jobs import KINDS
from tests.support.simulated_jobs_random import faulty_job, healthy_job

LEAST_COST = 0.03
FIRST_SEED = 200_000
# A slow rank comes in five shapes, so it gets more of the runs.
_MIX = (*KINDS, "slow_rank", "slow_rank")


@dataclass(frozen=True)
class Outcome:
    seed: int
    kind: str
    is_right: bool
    is_first: bool
    error: float | None  # of the time lost, as a share of the true loss


def slowdowns_of(job):
    return find_slowdowns(build_graph(join_ranks(job.tables())))


def costly_jobs(first_seed):
    """Jobs whose fault costs 3% or more of the run."""
    for seed in itertools.count(first_seed):
        job = faulty_job(seed, _MIX[seed % len(_MIX)])
        if job.lost_ns() >= LEAST_COST * sum(job.step_ns()[1:]):
            yield job


def judge(job, found):
    """Right: that kind is reported with exactly the fault's ranks, and no other kind names a rank."""
    (fault,) = job.faults
    alike = [slowdown for slowdown in found if slowdown.kind == fault.kind]
    named = {rank for slowdown in alike for rank in slowdown.ranks}
    expected = {rank for rank, step in fault.cells if 0 < step < job.steps}
    fits = named == expected
    if fault.kind == "slow_link":
        fits = expected <= named <= _indistinguishable(job, fault.ranks[0])
    is_right = bool(alike) and fits and not any(each.ranks for each in found if each.kind != fault.kind)
    error = abs(sum(slowdown.lost_ns for slowdown in alike) / job.lost_ns() - 1) if is_right else None
    return Outcome(job.seed, fault.kind, is_right, is_right and found[0].kind == fault.kind, error)


def _indistinguishable(job, rank):
    """The ranks whose hosts share every large transfer with this one's. Only a pipeline sets one apart."""
    return set(job.host_ranks(rank) if job.stages > 1 else range(job.size))


def blames_a_rank(found):
    return any(slowdown.ranks for slowdown in found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="of each sort")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="lower ones served for tuning")
    arguments = parser.parse_args()
    jobs = itertools.islice(costly_jobs(arguments.first_seed), arguments.runs)
    outcomes = [judge(job, slowdowns_of(job)) for job in jobs]
    print("| Fault | Runs | Right kind and ranks | And listed first | Median error of the time lost |")
    print("|---|--:|--:|--:|--:|")
    for kind in (*KINDS, "all"):
        own = [outcome for outcome in outcomes if kind in (outcome.kind, "all")]
        errors = [outcome.error for outcome in own if outcome.is_right]
        error = f"{statistics.median(errors):.0%}" if errors else "-"
        print(f"| {kind} | {len(own)} | {len(errors)} | {sum(each.is_first for each in own)} | {error} |")
    print("Wrong seeds:", [outcome.seed for outcome in outcomes if not outcome.is_right], flush=True)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    blamed = [seed for seed in seeds if blames_a_rank(slowdowns_of(healthy_job(seed)))]
    print(f"Healthy jobs in which a rank is named: {len(blamed)} of {len(seeds)}", blamed)


if __name__ == "__main__":
    main()
