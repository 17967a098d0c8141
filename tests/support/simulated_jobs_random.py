"""Simulated jobs of every layout, size, step length and noise, with or without a fault, from a seed."""

import math
import random
from dataclasses import replace

from tests.support.simulated_jobs import MS, SECOND, Fault, Job

LAYOUTS = ("ddp", "fsdp", "plain", "tensor", "pipeline", "tensor+data", "pipeline+data", "all three")


def healthy_job(seed, layouts=LAYOUTS):
    chance = random.Random(f"job {seed}")
    layout = chance.choice(layouts)
    sizes = {
        "tensor": {"replicas": [1], "tensor": [2, 4, 8]},
        "pipeline": {"replicas": [1], "stages": [2, 3, 4], "microbatches": [4, 6]},
        "tensor+data": {"replicas": [2, 4], "tensor": [2, 4]},
        "pipeline+data": {"replicas": [2, 3], "stages": [2, 3], "microbatches": [3]},
        "all three": {"replicas": [2], "tensor": [2], "stages": [2], "microbatches": [3]},
    }.get(layout, {"replicas": [2, 2, 3, 4, 8, 16]})
    sizes = {name: chance.choice(options) for name, options in sizes.items()}
    return Job(
        **sizes,
        style=layout if layout in ("ddp", "fsdp", "plain") else chance.choice(["ddp", "fsdp"]),
        layers=chance.choice([2, 3]),
        steps=chance.choice([12, 12, 16, 30]),
        work_ns=round(_log_uniform(chance, 10 * MS, 10 * SECOND)),
        transfer=chance.uniform(0.1, 0.8),
        noise=_log_uniform(chance, 0.002, 0.03),
        speeds=chance.uniform(0, 0.004),
        ranks_per_host=sizes.get("tensor", chance.choice([1, 1, 2])),
        detailed=chance.random() < 0.75,
        seed=seed,
    )


def faulty_job(seed, kind):
    """A job in which that kind of fault can occur, and can be told from the others."""
    layouts = {
        "pipeline_imbalance": ("pipeline", "pipeline+data", "all three"),
        "uneven_work": ("ddp", "fsdp", "plain", "tensor+data", "pipeline+data", "all three"),
        "slow_link": ("ddp", "fsdp", "plain", "tensor+data", "pipeline+data", "all three"),
    }.get(kind, LAYOUTS)
    job, chance = healthy_job(seed, layouts), random.Random(f"fault {seed}")
    if kind in ("garbage_collection", "data_loading"):
        job = replace(job, detailed=True)
    return replace(job, faults=(_FAULTS[kind](job, chance),))


def _slow_rank(job, chance):
    shapes = ["late", "changing", "once", "host", "always", "always"]
    # A stage of one rank that is always slow is a heavy stage.
    shape = chance.choice(shapes if job.replicas * job.tensor > 1 else shapes[:3])
    rank, size, at_once = chance.randrange(job.size), _log_uniform(chance, 0.04, 1), chance.random() < 0.5
    if shape == "once":
        step = chance.randrange(2, job.steps - 1)
        return Fault.on("slow_rank", chance.uniform(1, 5), [rank], [step], at_once=True)
    if shape == "changing":
        order, length = chance.sample(range(job.size), min(job.size, 3)), max(job.steps // 4, 5)
        cells = {
            (rank, 1 + n * length + k)
            for n, rank in enumerate(order[: 2 + (job.steps > 15)])
            for k in range(length)
        }
        return Fault("slow_rank", size, frozenset(cells), at_once)
    fits = shape == "host" and 2 * job.ranks_per_host <= job.replicas * job.tensor
    steps = _later_steps(job, chance) if shape == "late" else range(job.steps)
    return Fault.on("slow_rank", size, job.host_ranks(rank) if fits else [rank], steps, at_once=at_once)


def _slow_link(job, chance):
    # A link that is always slow shows only beside a like group that does not use it.
    has_spare_group = job.stages > 1 and job.replicas > job.ranks_per_host // job.tensor
    steps = range(job.steps) if has_spare_group and chance.random() < 0.6 else _later_steps(job, chance)
    return Fault.on("slow_link", chance.uniform(1, 6), job.host_ranks(chance.randrange(job.size)), steps)


def _garbage_collection(job, chance):
    ranks = range(job.size) if chance.random() < 0.7 else [chance.randrange(job.size)]
    period = max(job.steps // 4, 3)
    cells = {(rank, step) for rank in ranks for step in range(chance.randrange(period), job.steps, period)}
    return Fault("garbage_collection", chance.uniform(0.15, 1), frozenset(cells))


def _data_loading(job, chance):
    steps = range(job.steps) if chance.random() < 0.6 else range(2, job.steps, 3)
    return Fault.on("data_loading", _log_uniform(chance, 0.05, 1), [chance.choice(job.stage_ranks(0))], steps)


def _uneven_work(job, chance):
    return Fault("uneven_work", chance.uniform(0.1, 0.4))


def _pipeline_imbalance(job, chance):
    ranks = job.stage_ranks(chance.randrange(job.stages))
    return Fault.on("pipeline_imbalance", chance.uniform(0.08, 0.5), ranks, range(job.steps))


def _one_rank_work(job, chance):
    period = chance.randrange(4, job.steps // 2)
    steps = range(period, job.steps, period)
    return Fault.on("one_rank_work", chance.uniform(0.5, 5), [0], steps, barrier=chance.random() < 0.5)


def _later_steps(job, chance):
    return range(chance.randrange(job.steps // 2 + 1, job.steps - 4), job.steps)


def _log_uniform(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


_FAULTS = {
    "slow_rank": _slow_rank,
    "slow_link": _slow_link,
    "garbage_collection": _garbage_collection,
    "data_loading": _data_loading,
    "uneven_work": _uneven_work,
    "pipeline_imbalance": _pipeline_imbalance,
    "one_rank_work": _one_rank_work,
}
