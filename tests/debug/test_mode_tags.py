"""DebugMode joined with the native records."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import commtrace
from commtrace import DebugMode
from commtrace.debug import capture_logs_with_logging_tensor_mode, dispatch_logging
from tests.support.perfetto import imported


def notes(mode):
    return [
        line.partition("  # ")[2] for line in mode.debug_string(comms=True).splitlines() if "  # " in line
    ]


@pytest.mark.parametrize("enclosing", [nullcontext, commtrace.trace])
def test_collectives_carry_their_record_and_redistributions_their_totals(x, y, enclosing):
    with enclosing():
        dist.barrier()  # so that the two traces number their rows differently
        with DebugMode() as mode:
            torch.mm(x, y)
            inside = notes(mode)
    (row,) = mode.run.collectives.to_dicts()
    time = f"time{'=' if row['done_exact'] else '<='}{(row['done_ns'] - row['start_ns']) / 1000:.1f}us"
    assert inside == notes(mode)
    assert inside == [
        f"collectives=1 bytes=128->1024 {time}",
        f"all_gather group={row['group']} elements=32->256 dtype=float32 bytes=128->1024 {time}",
    ]
    assert (
        mode.operators[2].redistribution_id == row["redistribution_id"] == mode.run.redistributions["id"][0]
    )


def test_only_comms_keeps_the_branches_that_communicate(x, y):
    with DebugMode() as mode:
        torch.mm(x + x, y).sum()
    kept = [line.partition("(")[0] for line in mode.debug_string(only_comms=True).splitlines()]
    assert kept == [
        "  torch.mm",
        "    aten::mm",
        "      redistribute_input",
        "        _c10d_functional::all_gather_into_tensor",
        "        _c10d_functional::wait_tensor",
    ]


def test_a_process_group_made_inside_the_with_is_traced():
    with DebugMode() as mode:
        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        try:
            dist.all_reduce(torch.ones(3))
        finally:
            dist.destroy_process_group()
    assert mode.run.collectives["in_bytes"].to_list() == [12]


def test_a_custom_collective_gets_a_line(fake_world):
    arguments = 0, dist.group.WORLD, 0, "ring", 4, 4, torch.float32, [], []
    with DebugMode() as mode, commtrace.record_param_comms(*arguments):
        pass
    (note,) = notes(mode)
    assert note.startswith("custom ") and "bytes=16->16" in note


@pytest.mark.parametrize("name", ["tree.pftrace", "tree.json"])
def test_the_export_nests_the_tree_around_its_collective(x, y, tmp_path, name):
    with DebugMode() as mode:
        torch.mm(x, y)
    mode.export(tmp_path / name)
    slices, _, _ = imported(tmp_path / name)
    tree = [piece for piece in slices if piece["track"].startswith("operators")]
    assert [(piece["depth"], piece["category"]) for piece in tree] == [
        (call.depth, call.kind) for call in mode.operators
    ]
    assert tree[2]["name"] == "redistribute_input(1, [S(0)] -> [R])"
    assert tree[3]["args"]["collectives"].endswith("bytes=128->1024")
    (collective,) = [piece for piece in slices if piece["name"] == "all_gather"]
    assert tree[3]["ts"] <= collective["ts"] <= tree[3]["ts"] + tree[3]["dur"]


def test_the_export_needs_no_process_group(tmp_path):
    with DebugMode() as mode:
        torch.ones(1)
    mode.export(tmp_path / "tree.json")
    events = json.loads((tmp_path / "tree.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["torch.ones", "aten::ones"]
    with pytest.raises(commtrace.CommtraceError, match="unknown format"):
        mode.export(tmp_path / "tree.txt")


def _uneven_exchange():
    rank = dist.get_rank()
    with DebugMode() as mode:
        received = torch.empty(2 * (rank + 1), 3)
        dist.all_to_all_single(received, torch.ones(3, 3), [rank + 1] * 2, [1, 2], async_op=True).wait()
    return notes(mode), received.sum().item()


def test_splits_are_shown_in_elements_on_real_ranks(two_ranks):
    (first, first_sum), (second, second_sum) = two_ranks.run(_uneven_exchange)
    assert (first_sum, second_sum) == (6, 12)
    assert re.search(
        r"elements=9->6 dtype=float32 splits=\[3, 6\]->\[3, 3\] bytes=36->24 time<?=\d", first[0]
    )
    assert "splits=[3, 6]->[6, 6]" in second[0]


def _train(tool):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.AdamW(model.parameters())
    with commtrace.trace() as tracer, tool() as mode:
        for _ in range(2):
            model(torch.randn(4, 8)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        distribute_tensor(torch.randn(4, 4), mesh, [Shard(1)]).argmax(dim=1)
    causes = tracer.run.collectives.select(
        "op", "in_bytes", "phase", "module", "source", "autograd_node"
    ).rows()
    values = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    tagged = [tag.id for call in getattr(mode, "operators", ()) for tag in call.collectives]
    return values, causes, tagged


@pytest.mark.parametrize("tool", [DebugMode, dispatch_logging, capture_logs_with_logging_tensor_mode])
def test_training_and_its_trace_are_unchanged_on_real_ranks(two_ranks, tool):
    for plain, watched in zip(two_ranks.run(_train, nullcontext), two_ranks.run(_train, tool), strict=True):
        assert watched[:2] == plain[:2]
        if tool is DebugMode:
            assert len(set(watched[2])) == len(plain[1]) > 4
