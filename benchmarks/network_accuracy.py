"""The model's error on public timings left out of its fit: python benchmarks/network_accuracy.py FOLDER

FOLDER is as for network_presets.py, with microsoft/vidur's A100 timings as `a100_dgx_all_reduce.csv`.
Every case is of 1 MB or more. DTensor's cost model is torch's own code, given hosts of 8 GPUs.
"""

import sys
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import polars as pl
from network_presets import LINKS, public_timings
from torch.distributed.tensor import _collective_utils as dtensor

from commtrace.analysis.network.curves import Measurement, Shape, curves_of
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.sources import load_network

SMALLEST = 1e6
# DTensor prices an all-to-all as an all-gather, plus one microsecond.
DTENSOR = {
    "all_reduce": dtensor.allreduce_cost,
    "all_gather": dtensor.allgather_cost,
    "reduce_scatter": dtensor.reduce_scatter_cost,
    "all_to_all": lambda *arguments: dtensor.allgather_cost(*arguments) + 1,
}


def dtensor_ns(case):
    mesh = mock.Mock(ndim=1, size=lambda _: case.ranks)
    hosts = SimpleNamespace(num_devices_per_host=lambda _: case.ranks // case.hosts)
    with mock.patch.object(dtensor, "_mesh_resources", hosts):
        topology = dtensor.MeshTopoInfo.build_from_mesh(mesh)
    return 1e3 * DTENSOR[case.op](case.bytes / 2**30, topology, 0)


def model_ns(network, case):
    estimate = network.estimate(case.op, Shape(case.ranks, case.hosts), np.array([float(case.bytes)]))
    return estimate.latency_ns + estimate.moving_ns[0]


def errors(network, cases):
    """For each case, the model's relative error and DTensor's."""
    return [
        [abs(time / case.time_ns - 1) for time in (model_ns(network, case), dtensor_ns(case))]
        for case in cases
        if case.bytes >= SMALLEST
    ]


def held_out(timings, is_left_out):
    fitted = Network("fit", curves_of(each for each in timings if not is_left_out(each)))
    return errors(fitted, filter(is_left_out, timings))


def one_host(systems):
    """Each way of leaving timings out, over the four systems."""

    def over_systems(*rules):
        return [row for timings in systems.values() for rule in rules for row in held_out(timings, rule)]

    def alternate(parity):
        return lambda case: case.bytes.bit_length() % 2 == parity

    yield "Every other size", over_systems(alternate(0), alternate(1))
    yield "Sizes above 64 MiB", over_systems(lambda case: case.bytes > 64 << 20)
    for ranks in (4, 8, 2):
        yield f"Groups of {ranks}", over_systems(lambda case, ranks=ranks: case.ranks == ranks)
    both = (lambda case, odd=odd: odd(case) or case.ranks == 4 for odd in map(alternate, (0, 1)))
    yield "Every other size, and groups of 4", over_systems(*both)


def two_hosts(across):
    # Sizes are dense here, so whole half-doublings are left out.
    bands = (lambda case, parity=parity: round(2 * np.log2(case.bytes)) % 2 == parity for parity in (0, 1))
    yield "Two hosts: every other band of sizes", [row for rule in bands for row in held_out(across, rule)]
    groups = (lambda case, ranks=ranks: case.ranks == ranks for ranks in (2, 4, 8, 16))
    yield "Two hosts: each group size", [row for rule in groups for row in held_out(across, rule)]


def splits(folder):
    systems = {name: public_timings(folder, name)[0] for name in LINKS}
    inside, across = vidur_timings(folder, hosts=1), vidur_timings(folder, hosts=2)
    near, far = dict(one_host(systems)), dict(two_hosts(across))
    yield from near.items()
    yield "**Those six, pooled**", list(chain(*near.values()))
    yield from far.items()
    yield "**Those eight, pooled**", list(chain(*near.values(), *far.values()))

    def pooled(errors_of):
        return [row for name, timings in systems.items() for row in errors_of(name, timings)]

    yield "Sizes above 16 MiB", pooled(lambda _, each: held_out(each, lambda case: case.bytes > 16 << 20))
    yield "Groups of 2 and 4 at once", pooled(lambda _, each: held_out(each, lambda case: case.ranks < 8))
    yield (
        "Nothing: the presets on their own data",
        pooled(lambda name, each: errors(load_network(name), each)),
    )
    yield "A100 preset, on another source's host", errors(load_network("a100"), inside)
    # One rank on each host reaches 5.9 GB/s at the largest size, so this source's links are about 50 Gbit/s.
    yield "Two hosts: A100 preset, --link 50Gbit", errors(load_network("a100", "50Gbit"), across)


def vidur_timings(folder, hosts):
    table = pl.read_csv(Path(folder) / "a100_dgx_all_reduce.csv")
    rows = table.select("num_workers", "devices_per_node", "size", "time_stats.all_reduce.median").iter_rows()
    return [
        Measurement("all_reduce", ranks, hosts, size, 1e6 * ms)
        for ranks, local, size, ms in rows
        if ranks == hosts * local
    ]


def print_row(label, rows):
    figures = np.percentile(rows, [50, 90], axis=0).T.ravel()
    print(f"| {label} | {len(rows):,} | {' | '.join(f'{figure:.1%}' for figure in figures)} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("| Left out of the fit | Cases | Median | 90th percentile | DTensor's median | DTensor's 90th |")
    print("|---|---|---|---|---|---|")
    for split in splits(sys.argv[1]):
        print_row(*split)
