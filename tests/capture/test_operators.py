"""Every form of collective on real Gloo ranks, against arithmetic on shapes and the profiler's events."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import commtrace
from tests.capture.helpers import import_extension, named, profiler_events, rows

WORLD = 4
SIZES = ("op", "in_numel", "out_numel", "in_splits", "out_splits", "peer")


def values(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.rand(shape, generator=generator).mul(100).to(dtype)


def empties(*sizes):
    return [torch.zeros(size) for size in sizes]


def every_form():
    """Returns the tensors that were written, and what each call should have recorded."""
    rank = dist.get_rank()
    written, expected = [], []

    def expect(tensors, op, in_numel, out_numel, in_splits=None, out_splits=None, peer=None):
        written.extend(tensors)
        expected.append((op, in_numel, out_numel, in_splits, out_splits, peer))

    dist.all_reduce(tensor := values(2, 3))
    expect([tensor], "all_reduce", 6, 6)
    dist.all_reduce_coalesced(tensors := [values(2), values(5)])
    expect(tensors, "all_reduce", 7, 7)
    dist.broadcast(tensor := values(3), src=2)
    expect([tensor], "broadcast", 3, 3, peer=2)
    dist.reduce(tensor := values(3), dst=1)
    expect([tensor] * (rank == 1), "reduce", 3, 3, peer=1)
    dist.all_gather(tensors := empties(3, 3, 3, 3), values(3))
    expect(tensors, "all_gather", 3, 12)
    dist.all_gather_into_tensor(tensor := torch.zeros(8), values(2))
    expect([tensor], "all_gather", 2, 8)
    dist.all_gather_coalesced(lists := [empties(1, 2) for _ in range(WORLD)], [values(1), values(2)])
    expect(lists[3], "all_gather", 3, 12)
    dist.reduce_scatter_tensor(tensor := torch.zeros(2), values(8))
    expect([tensor], "reduce_scatter", 8, 2)
    dist.reduce_scatter(tensor := torch.zeros(rank + 1), [values(size) for size in (1, 2, 3, 4)])
    expect([tensor], "reduce_scatter", 10, rank + 1, in_splits=[1, 2, 3, 4])
    dist.gather(values(2), tensors := empties(2, 2, 2, 2) if rank == 3 else None, dst=3)
    expect(tensors or [], "gather", 2, 8 * (rank == 3), peer=3)
    dist.scatter(tensor := torch.zeros(2), list(values(4, 2)) if rank == 0 else None, src=0)
    expect([tensor], "scatter", 8 * (rank == 0), 2, peer=0)
    dist.all_to_all_single(tensor := torch.zeros(4, 3), values(4, 3))
    expect([tensor], "all_to_all", 12, 12, [3] * 4, [3] * 4)
    dist.all_to_all_single(tensor := torch.zeros(4 * rank, 5), values(6, 5), [rank] * 4, [0, 1, 2, 3])
    expect([tensor], "all_to_all", 30, 20 * rank, [0, 5, 10, 15], [5 * rank] * 4)
    dist.barrier()
    expect([], "barrier", 0, 0)
    dist.monitored_barrier()
    expect([], "barrier", 0, 0)
    expect([funcol.all_reduce(values(3), "max", dist.group.WORLD) + 0], "all_reduce", 3, 3)
    expect([funcol.all_gather_tensor(values(3), 0, dist.group.WORLD) + 0], "all_gather", 3, 12)
    expect([funcol.reduce_scatter_tensor(values(8), "sum", 0, dist.group.WORLD) + 0], "reduce_scatter", 8, 2)
    # As many messages as members, of different sizes: a list that is easily taken for uneven splits.
    gathered = funcol.all_gather_into_tensor_coalesced(
        [values(size) for size in (1, 2, 3, 4)], dist.group.WORLD
    )
    expect([tensor + 0 for tensor in gathered], "all_gather", 10, 40)
    if rank % 2 == 0:
        dist.send(values(7), dst=rank + 1)
        expect([], "send", 7, 0, peer=rank + 1)
    else:
        dist.recv(tensor := torch.zeros(7), src=rank - 1)
        expect([tensor], "recv", 0, 7, peer=rank - 1)
    return written, expected


def check_every_form():
    untraced, _ = every_form()
    with commtrace.trace() as tracer, torch.profiler.profile() as profile:
        traced, expected = every_form()
    assert all(map(torch.equal, traced, untraced))
    assert rows(tracer, *SIZES) == expected
    events = profiler_events(profile)
    assert [name for (name,) in rows(tracer, "operator")] == [
        event["name"] for event in named(events, "c10d::")
    ]
    assert len(named(events, "record_param_comms")) == len(expected)
    for row in rows(tracer):
        assert (row["rank"], row["status"], row["cause"]) == (dist.get_rank(), "done", "user")
        assert (row["in_bytes"], row["out_bytes"]) == (4 * row["in_numel"], 4 * row["out_numel"])
        assert row["dtype"] == (None if row["op"] == "barrier" else "float32")
        assert row["source"].startswith(__file__)
        assert row["issue_ns"] <= row["start_ns"] <= row["done_ns"]
    return [seq for (seq,) in rows(tracer, "seq")]


@pytest.mark.filterwarnings("ignore")
def test_every_form_is_recorded_and_gives_the_same_bits(four_ranks):
    for seqs in four_ranks.run(check_every_form):
        assert seqs == [*range(len(seqs) - 1), 0]


def trace_on_subgroups():
    odd, even = dist.new_group([1, 3], group_desc='odd "ones"\né'), dist.new_group([0, 2])
    group, root = (odd, 3) if dist.get_rank() % 2 else (even, 2)
    with commtrace.trace() as tracer:
        dist.broadcast(torch.ones(1), src=root, group=group)
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX, async_op=True).wait()
        dist.all_reduce(torch.ones(1, dtype=torch.int64), group=group)
    # torch's profiler would write that description into invalid JSON in later tests.
    dist.destroy_process_group(group)
    calls = tracer.run.collectives.join(tracer.run.groups, on="group", maintain_order="left")
    return calls.select("ranks", "seq", "peer", "reduce_op", "is_async", "in_bytes").rows(), calls[
        "description"
    ][0]


def test_subgroups_count_apart_and_name_peers_by_global_rank(four_ranks):
    calls, description = four_ranks.run(trace_on_subgroups)[1]
    assert calls == [
        ([1, 3], 0, 3, None, False, 4),
        ([0, 1, 2, 3], 0, None, "max", True, 4),
        ([1, 3], 1, None, "sum", False, 8),
    ]
    assert description == 'odd "ones"\né'


def trace_point_to_point():
    rank, other = dist.get_rank(), 1 - dist.get_rank()
    with commtrace.trace() as tracer:
        if rank == 0:
            dist.send(torch.ones(1), other, tag=5)
        else:
            dist.recv(torch.ones(1), tag=5)
        batch = [dist.P2POp(dist.isend, torch.ones(2), other), dist.P2POp(dist.irecv, torch.ones(2), other)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        dist.barrier()
    return rows(tracer, "op", "peer", "seq", "tag", "is_async")


def test_sends_and_receives_count_by_pair_and_any_source_finds_its_peer(two_ranks):
    assert two_ranks.run(trace_point_to_point) == [
        [
            ("send", 1, 0, 5, False),
            ("send", 1, 1, 0, True),
            ("recv", 1, 0, 0, True),
            ("barrier", None, 0, None, False),
        ],
        [
            ("recv", 0, 0, 5, False),
            ("send", 0, 0, 0, True),
            ("recv", 0, 1, 0, True),
            ("barrier", None, 0, None, False),
        ],
    ]


def trace_objects_and_modes():
    gathered = [None, None]
    with commtrace.trace() as tracer:
        dist.all_gather_object(gathered, {"rank": dist.get_rank()})
        with torch.inference_mode():
            dist.all_reduce(torch.ones(3))
        with dist._coalescing_manager():
            dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.sparse_coo_tensor([[1, 500]], [1.0, 2.0], (1000,)).coalesce())
    assert gathered == [{"rank": 0}, {"rank": 1}]
    return rows(tracer, "op", "dtype", "in_numel", "in_bytes")


def test_objects_inference_mode_coalescing_and_sparse_tensors(two_ranks):
    sizes, payload, inference, coalesced, sparse = two_ranks.run(trace_objects_and_modes)[0]
    assert (sizes, payload[:2]) == (("all_gather", "int64", 1, 8), ("all_gather", "uint8"))
    assert (inference[2], coalesced[2]) == (3, 5)
    assert sparse[2:] == (2, 2 * 4 + 2 * 8)


def trace_other_threads(extension_path):
    extension = import_extension(extension_path)
    tensor = torch.ones(2)
    with commtrace.trace() as tracer:
        extension.all_reduce_on_a_native_thread(dist.group.WORLD, tensor)
        thread = threading.Thread(target=dist.all_reduce, args=(tensor,))
        thread.start()
        thread.join()
        first = dist.all_reduce(tensor, async_op=True).get_future()
        first.then(lambda _: dist.all_reduce(tensor)).wait()
    assert tensor.tolist() == [16, 16]
    assert rows(tracer, "thread")[1] == (thread.native_id,)
    return rows(tracer, "seq", "status"), tracer.run.groups["ranks"].to_list()


def test_calls_from_native_threads_python_threads_and_callbacks(two_ranks, extension_path):
    for calls, groups in two_ranks.run(trace_other_threads, extension_path):
        assert calls == [(seq, "done") for seq in range(4)]
        assert groups == [[0, 1]]


def test_lists_are_whole_and_counts_are_64_bit():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world = 5000
    dist.init_process_group("fake", rank=4321, world_size=world, store=FakeStore())
    try:
        splits = [rank % 3 for rank in range(world)]
        with commtrace.trace() as tracer:
            dist.all_to_all_single(torch.ones(sum(splits), 2), torch.ones(sum(splits), 2), splits, splits)
            dist.all_reduce(torch.ones(1).expand(3 << 32))
            dist.group.WORLD.allreduce_coalesced([torch.ones(1).char(), torch.ones(1).long()])
    finally:
        dist.destroy_process_group()
    uneven, huge, mixed = rows(tracer)
    assert uneven["rank"] == 4321
    assert uneven["in_splits"] == uneven["out_splits"] == [2 * split for split in splits]
    assert tracer.run.groups["ranks"].to_list() == [list(range(world))]
    assert (huge["in_numel"], huge["in_bytes"]) == (3 << 32, 12 << 32)
    assert (mixed["in_numel"], mixed["in_bytes"]) == (2, 9)


def test_uneven_lists_have_splits(fake_world):
    sizes = list(range(1, 9))
    with commtrace.trace() as tracer:
        dist.group.WORLD.allgather([empties(*sizes)], [torch.ones(1)])
        dist.group.WORLD.alltoall(empties(*sizes), empties(*sizes), dist.distributed_c10d.AllToAllOptions())
    assert rows(tracer, "in_splits", "out_splits") == [(None, sizes), (sizes, sizes)]


def test_every_c10d_operator_with_a_group_has_the_kernel(fake_world):
    with commtrace.trace():
        pass
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    left_alone = [
        name for name in names if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")
    ]
    assert len(names) >= 20
    assert set(left_alone) <= {"c10d::check_for_nan"}


@pytest.mark.parametrize(
    "name", ["allreduce_", "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"]
)
def test_dtensors_operators_are_not_boxed_on_our_account(fake_world, name):
    with commtrace.trace():
        pass
    table = torch._C._dispatch_dump(f"c10d::{name}").splitlines()
    (kernel,) = (line for line in table if line.startswith("BackendSelect:"))
    assert "unboxed" in kernel
