"""Real ranks under two traces at once: one that keeps every call, and one that drops most."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import commtrace

STEPS, SLOW = 120, range(20, 50)
KEYS = {
    "by_op": ("op",),
    "by_cause": ("cause",),
    "by_mesh_dim": ("mesh_dim",),
    "call_sites": ("op", "source", "phase", "cause", "modules", "code"),
}


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step in range(STEPS):
            time.sleep(0.25 if dist.get_rank() == 1 and step in SLOW else 0.005)
            yield torch.ones(8)


def train(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sharded = DTensor.from_local(
        torch.ones(4), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), [Shard(0)]
    )
    with commtrace.trace(folder / "whole"), commtrace.trace(folder / "limited", max_size="192KiB"):
        for step, batch in enumerate(torch.utils.data.DataLoader(Batches())):
            model(batch).sum().backward()
            for _ in range(4):
                sharded.redistribute(placements=[Replicate()]).to_local() + 1
            for size in range(1, 12):
                dist.all_reduce(torch.ones(size + step))
            optimizer.step()


@pytest.fixture(scope="module")
def reports(two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    two_ranks.run(train, folder)
    limited, whole = (commtrace.load(folder / name).report() for name in ("limited", "whole"))
    assert limited["history"]["summaries_only"][0][1] > SLOW[-1]
    return limited, whole


def figures(rows, *keys):
    return sorted(([row[key] for key in keys] for row in rows), key=str)


def test_the_totals_are_those_of_every_call(reports):
    limited, whole = reports
    for key in ("steps", "all_ranks", "traffic"):
        assert limited[key] == whole[key]
    for name, keys in KEYS.items():
        got, truth = (
            figures(each[name], *keys, "calls", "bytes", "time_ns", "blocked_ns") for each in reports
        )
        assert got == truth
    keys = ("src", "dst", "mesh", "source", "shape", "count", "calls", "bytes")
    assert figures(limited["redistributions"], *keys) == figures(whole["redistributions"], *keys)


def test_the_mean_step_is_that_of_every_step(reports):
    limited, whole = reports
    lengths = [row["duration_ns"] for row in whole["by_step"] if row["step"]]
    assert limited["history"]["mean_step_ns"] == pytest.approx(sum(lengths) / len(lengths), rel=1e-3)


def test_the_slow_loader_is_found_among_the_dropped_steps(reports):
    (slowdown,) = (
        row for row in reports[0]["slowdowns"] if (row["kind"], row["ranks"]) == ("data_loading", [1])
    )
    assert len(set(SLOW) & set(slowdown["steps"])) > len(SLOW) / 2
