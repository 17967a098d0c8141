import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import commtrace
from commtrace.bench import measure, ranks, replay, tensors, timing, trial
from commtrace.bench.cases import ITEM_BYTES, Case
from commtrace.bench.sweep import Sweep
from commtrace.errors import CommtraceError

CPU = torch.device("cpu")
GATHER = Case((2,), (5, 3), "float32", ("S(0)",), ("R",))
REDUCE = Case((2,), (5, 3), "float32", ("P",), ("R",))
REDISTRIBUTE = DTensor.redistribute


def measured(cases):
    table, notes = measure.measure(cases, ranks.Ranks(CPU), rounds=1)
    return table.to_dicts(), notes


def traffic(rows):
    return {
        (row["src"], row["dst"]): list(zip(row["collectives"], row["collective_bytes"], strict=True))
        for row in rows
    }


def accepted_pairs():
    mesh, accepted = ranks.Ranks(CPU).mesh((2,)), set()
    for src, dst in itertools.product(["R", "S(0)", "S(1)", "P"], repeat=2):
        source = DTensor.from_local(torch.ones(4, 4), mesh, tensors.placements((src,)))
        try:
            source.redistribute(mesh, tensors.placements((dst,)))
        except RuntimeError:
            continue
        accepted.add((f"[{src}]", f"[{dst}]"))
    return accepted


def test_every_pair_that_torch_accepts_moves_the_bytes_of_its_padded_shape(two_ranks):
    (rows, notes), _ = two_ranks.run(measured, Sweep([(2,)], sizes=[(5, 3)], dtypes=["float32"]).cases(2))
    assert set(traffic(rows)) == two_ranks.run(accepted_pairs)[0]
    assert f"Left out {16 - len(rows)} pair" in notes[0]
    padded_rows, padded_columns = 6 * 3 * 4, 5 * 4 * 4
    moving = {pair: calls for pair, calls in traffic(rows).items() if calls}
    for pair in ("[S(0)]", "[S(1)]"), ("[S(1)]", "[S(0)]"):
        assert [size for _, size in moving.pop(pair)] == [6 * 4 * 4]
    assert moving == {
        ("[S(0)]", "[R]"): [("all_gather", padded_rows)],
        ("[S(1)]", "[R]"): [("all_gather", padded_columns)],
        ("[P]", "[R]"): [("all_reduce", 5 * 3 * 4)],
        ("[P]", "[S(0)]"): [("reduce_scatter", padded_rows)],
        ("[P]", "[S(1)]"): [("reduce_scatter", padded_columns)],
    }
    for row in rows:
        assert row["correct"]
        assert row["overhead_ns"] == row["time_ns"] - row["raw_ns"]
        assert (row["raw_ns"] == 0) == (row["ratio"] is None) == (not row["collectives"])


def test_a_grid_reports_each_collective_of_the_rank_that_moves_most(four_ranks):
    pairs = [("S(0)", "S(1)"), ("R", "R")], [("S(0)", "P"), ("S(0)", "R")], [("P", "S(1)"), ("P", "R")]
    empty_shards = Case((2, 2), (1, 1), "bfloat16", ("S(0)", "S(0)"), ("S(1)", "S(1)"))
    cases = [Case((2, 2), (5, 8), "int32", *pair) for pair in pairs]
    rows, notes = four_ranks.run(measured, [*cases, empty_shards])[0]
    assert list(traffic(rows[:3]).values()) == [
        [("all_gather", 3 * 8 * 4), ("all_gather", 6 * 8 * 4)],
        [("all_reduce", 3 * 8 * 4)],
        [("all_gather", 5 * 8 * 4)],
    ]
    assert [row["correct"] for row in rows] == [True] * 4
    assert notes == []


def test_every_dtype_is_right_or_left_out_with_the_backends_reason(two_ranks):
    cases = [Case((2,), (5, 3), dtype, ("P",), ("R",)) for dtype in ITEM_BYTES]
    rows, notes = two_ranks.run(measured, cases)[0]
    assert {"float16", "bfloat16", "int8", "int64"} <= {row["dtype"] for row in rows}
    for row in rows:
        assert row["correct"]
        assert row["bytes"] == 15 * getattr(torch, row["dtype"]).itemsize
    assert sum(int(note.split()[2]) for note in notes) == len(cases) - len(rows)


def shards_agree_with_torch():
    mesh = ranks.Ranks(CPU).mesh((2, 2))
    case = Case((2, 2), (5, 3), "float32", ("R", "R"), ("R", "R"))
    full = tensors.make_input(case, mesh, CPU).to_local()
    for layout in itertools.product(["R", "S(0)", "S(1)"], repeat=2):
        ours = tensors.make_input(Case((2, 2), (5, 3), "float32", layout, layout), mesh, CPU)
        theirs = distribute_tensor(full, mesh, tensors.placements(layout), src_data_rank=None)
        assert torch.equal(ours.to_local(), theirs.to_local())


def test_inputs_are_split_as_torch_splits_them(four_ranks):
    four_ranks.run(shards_agree_with_torch)


def measured_with_fault(fault, cases):
    """The fault strikes the last rank alone, in pairs that start from a shard."""

    def faulty(self, mesh, placements):
        struck = dist.get_rank() == 1 and self.placements[0].is_shard()
        if struck and (fault == "refuse" or (fault == "raise" and not self.is_meta)):
            raise NotImplementedError("not on this rank")
        result = REDISTRIBUTE(self, mesh, placements)
        if struck and fault == "value":
            result.to_local()[-1, -1] += 1
        if struck and fault == "shape":
            result._local_tensor = result._local_tensor[:1]
        return result

    with mock.patch.object(DTensor, "redistribute", faulty):
        return measured(cases)


@pytest.mark.parametrize(
    ("fault", "dtype"), [("value", "float32"), ("value", "bfloat16"), ("value", "int8"), ("shape", "float32")]
)
def test_a_wrong_result_on_one_rank_is_found(two_ranks, fault, dtype):
    cases = [Case((2,), (5, 3), dtype, GATHER.src, GATHER.dst), REDUCE]
    for rows, _ in two_ranks.run(measured_with_fault, fault, cases):
        assert [row["correct"] for row in rows] == [False, True]


def test_a_pair_that_one_rank_refuses_is_left_out_on_all(two_ranks):
    for rows, notes in two_ranks.run(measured_with_fault, "refuse", [GATHER, REDUCE]):
        assert [row["src"] for row in rows] == ["[P]"]
        assert "first [S(0)] -> [R]: not on this rank" in notes[0]


def test_a_case_that_raises_on_one_rank_is_left_out_on_all(two_ranks):
    still = Case((2,), (5, 3), "float32", ("S(0)",), ("S(0)",))
    for rows, notes in two_ranks.run(measured_with_fault, "raise", [still, REDUCE]):
        assert [row["src"] for row in rows] == ["[P]"]
        assert notes == [f"Left out 1 case that raised, first {still}: not on this rank"]


def fail_alone():
    world = ranks.Ranks(CPU)
    if dist.get_rank() == 1:
        with (
            mock.patch.object(ranks, "_PATIENCE", timedelta(seconds=0.2)),
            pytest.raises(CommtraceError, match="rank 1 failed in a case, and lost its peers: no memory"),
        ):
            world.first_failure("a case", "no memory")
    dist.barrier()


def test_a_rank_that_fails_while_its_peers_are_stuck_gives_up(two_ranks):
    two_ranks.run(fail_alone)


def original_and_replayed_calls():
    mesh = ranks.Ranks(CPU).mesh((2, 2))
    group, rank = mesh.get_group(1), mesh.get_local_rank(1)
    case = Case((2, 2), (5, 3), "bfloat16", ("P", "P"), ("S(0)", "R"))
    with commtrace.trace() as original:
        result = tensors.make_input(case, mesh, CPU).redistribute(mesh, [Shard(0), Replicate()])
        result.full_tensor()
        # What a GPU issues between two shard dimensions, and the uneven kind.
        dist.all_to_all_single(torch.empty(4), torch.ones(4), group=group)
        dist.all_to_all_single(torch.empty(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2], group=group)
        group._allgather_base(torch.empty(4), torch.ones(2)).wait()
        group._reduce_scatter_base(torch.empty(2), torch.ones(4)).wait()
        dist.all_reduce(torch.ones(3), dist.ReduceOp.MAX, group)
    calls = trial.calls_by_step(original.run)[0]
    again = replay.make_replay(calls, mesh.get_all_groups(), CPU)
    with commtrace.trace() as replayed:
        again()
    assert replay.make_replay([calls[0] | {"operator": "c10d::send"}], mesh.get_all_groups(), CPU) is None
    columns = "operator group dtype in_numel out_numel in_splits out_splits reduce_op is_async status"
    return [tracer.run.collectives.select(columns.split()).rows() for tracer in (original, replayed)]


def test_the_replay_issues_exactly_the_traced_collectives(four_ranks):
    for original, replayed in four_ranks.run(original_and_replayed_calls):
        assert len(original) == 8
        assert replayed == original


def rounds_on_a_scripted_clock(rounds, budget):
    """Call a takes ten ticks on rank 0, and on rank 1 four times its round's number. Call b takes one."""
    now, order = [0], []

    def call(name):
        order.append(name)
        now[0] += 1 if name == "b" else 10 if dist.get_rank() == 0 else 4 * (order.count("a") - 1)

    with mock.patch.object(timing, "time", mock.Mock(perf_counter_ns=lambda: now[0])):
        calls = [lambda: call("a"), lambda: call("b")]
        return timing.time_rounds(calls, ranks.Ranks(CPU), rounds, budget, together=True), "".join(order)


def test_rounds_alternate_after_a_warm_up_and_each_counts_its_slowest_rank(two_ranks):
    expected = [[10, 12, 16], [1, 1, 1]], "abba" + "abbaab"
    assert two_ranks.run(rounds_on_a_scripted_clock, 3, 0) == [expected, expected]


@pytest.mark.parametrize(("budget", "rounds"), [(-1, 3), (77, 7)])
def test_all_ranks_take_the_rounds_that_fit_the_slowest(two_ranks, budget, rounds):
    assert [len(times[0]) for times, _ in two_ranks.run(rounds_on_a_scripted_clock, None, budget)] == [
        rounds
    ] * 2


def tracing_while_timing():
    from commtrace.capture import recording

    with mock.patch.object(measure, "time_rounds", lambda *_, **__: [[int(recording._capture is not None)]]):
        return measured([Case((2,), (4, 4), "int8", ("R",), ("R",))])[0][0]["time_ns"]


def test_tracing_is_off_while_timing(two_ranks):
    assert two_ranks.run(tracing_while_timing) == [0, 0]
