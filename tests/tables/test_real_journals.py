"""The readers on what the native tracer writes."""

import threading
from pathlib import Path

import commtrace
from commtrace.cli import main
from commtrace.tables.reader import read
from tests.support.perfetto import imported


def _trace_and_profile(folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    rank, block = dist.get_rank(), torch.ones(4, 3)
    sharded = DTensor.from_local(block, init_device_mesh("cpu", (2,)), [Shard(0)])
    with commtrace.trace(Path(folder, "run")), torch.profiler.profile() as profiler:
        sharded.redistribute(placements=[Replicate()]).to_local().sum()
        dist.all_to_all_single(torch.ones(2 + 4 * rank, 3), block, [1 + 2 * rank] * 2, [1, 3])
        dist.gather(block, [block.clone(), block.clone()] if rank else None, 1)
        dist.recv(block, 0) if rank else dist.send(block, 1)
        dist.barrier()
    profiler.export_chrome_trace(str(Path(folder, f"{rank}.json")))


def test_a_profile_taken_while_tracing_agrees_with_the_journal_and_lies_under_it(two_ranks, tmp_path):
    two_ranks.run(_trace_and_profile, str(tmp_path))
    journal, profile = read(tmp_path / "run"), read(tmp_path)
    columns = ["rank", "op", "operator", "group", "seq", "dtype", "peer", "redistribution_id"]
    columns += [f"{side}_{what}" for side in ("in", "out") for what in ("bytes", "splits")]
    assert journal.collectives.height == 10
    assert profile.collectives.select(columns).rows() == journal.collectives.select(columns).rows()
    assert profile.redistributions.select("src", "dst").rows() == [("[S(0)]", "[R]")] * 2

    output = tmp_path / "both.pftrace"
    assert main(["export", str(tmp_path / "run"), "--with-profile", str(tmp_path), "-o", str(output)]) == 0
    slices = {(piece["rank"], piece["name"]): piece for piece in imported(output)[0]}
    for rank in range(2):
        cause, operator = (
            slices[rank, "[S(0)] -> [R]"],
            slices[rank, "c10d::allgather_into_tensor_coalesced_"],
        )
        assert cause["ts"] <= operator["ts"] + operator["dur"] / 2 <= cause["ts"] + cause["dur"]


def _trace_twice(folder):
    import torch.distributed as dist

    for barriers in (1, 2):
        with commtrace.trace(folder):
            for _ in range(barriers):
                dist.barrier()


def test_two_traces_of_the_same_processes_are_two_runs(two_ranks, tmp_path):
    two_ranks.run(_trace_twice, str(tmp_path))
    assert read(tmp_path, run=0).collectives["rank"].to_list() == [0, 1]
    assert read(tmp_path).collectives["rank"].to_list() == [0, 0, 1, 1]


def test_a_journal_read_while_it_reuses_its_chunks_gives_whole_records(fake_world, tmp_path):
    import torch
    import torch.distributed as dist

    blocks, stop = [torch.ones(size) for size in range(1, 8)], threading.Event()

    def communicate():
        while not stop.is_set():
            for block in blocks:
                dist.all_reduce(block)

    with commtrace.trace(tmp_path, max_size="1MB"):
        writer = threading.Thread(target=communicate)
        writer.start()
        try:
            reads_after_drops = 0
            while reads_after_drops < 5 and writer.is_alive():
                tables = read(tmp_path)
                table = tables.collectives
                assert (table["in_numel"] == table["id"] % len(blocks) + 1).all()
                assert table.filter(status="done")["done_ns"].null_count() == 0
                assert not any("damaged" in note or "truncated" in note for note in tables.notes)
                reads_after_drops += tables.ranks["dropped_collectives"].item() > 0
        finally:
            stop.set()
            writer.join()
    assert reads_after_drops == 5
