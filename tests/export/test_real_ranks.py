"""From real Gloo ranks to the report and to Perfetto's engine."""

import json

import pytest

import commtrace
from tests.support.perfetto import imported


def gather_then_message(folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("tp",))
    sharded = DTensor.from_local(torch.ones(4, 8), mesh, [Shard(0)])
    with commtrace.trace(folder):
        sharded.redistribute(mesh, [Replicate()])
        commtrace.step()
        # The barrier makes sure that the recv is posted first.
        posted = dist.irecv(torch.empty(2), 0) if dist.get_rank() == 1 else None
        dist.barrier()
        posted.wait() if posted else dist.send(torch.ones(2), 1)


@pytest.fixture(scope="module")
def real_job(two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    two_ranks.run(gather_then_message, folder)
    return folder


def test_the_report_names_the_redistribution_and_its_line(cli, real_job):
    (row,) = json.loads(cli("report", real_job, "--json")[1])["redistributions"]
    assert (row["src"], row["dst"], row["shape"], row["calls"], row["bytes"]) == (
        "[S(0)]",
        "[R]",
        [8, 8],
        1,
        256,
    )
    assert row["source"].startswith(__file__)
    assert row["inside_ns"] > 0 and row["outside_ns"] > 0


@pytest.mark.parametrize("suffix", ["pftrace", "json"])
def test_the_timeline_has_every_call_and_arrow(real_job, suffix, tmp_path):
    run = commtrace.load(real_job)
    run.export(tmp_path / f"a.{suffix}")
    slices, arrows, _ = imported(tmp_path / f"a.{suffix}")

    calls = [piece for piece in slices if piece["category"] == "collective"]
    rows = {(row["rank"], row["op"]): row for row in run.collectives.to_dicts()}
    send, recv = (next(row for row in rows.values() if row["op"] == op) for op in ("send", "recv"))
    if not send["done_exact"]:
        send["done_ns"] = min(send["done_ns"], recv["done_ns"])
    expected = [(*key, row["done_ns"] - row["start_ns"]) for key, row in rows.items()]
    assert sorted((piece["rank"], piece["name"], piece["dur"]) for piece in calls) == sorted(expected)
    assert [piece["parent"]["name"] for piece in calls if piece["name"] == "all_gather"] == [
        "[S(0)] -> [R]"
    ] * 2
    assert sorted(piece["name"] for piece in slices if piece["category"] == "step") == [
        *["after the last step"] * 2,
        *["step 0"] * 2,
    ]
    assert sorted((source["name"], target["name"]) for source, target in arrows) == [
        ("all_gather", "all_gather"),
        ("barrier", "barrier"),
        ("send", "ends"),
    ]
