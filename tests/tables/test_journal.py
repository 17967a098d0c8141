"""What the reader makes of whole journals."""

import numpy as np
import polars as pl
import pytest

from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter
from tests.support.ranks import command

MS = 10**6


def rows(table):
    return schema.public(table).to_dicts()


def journal_of(folder, calls, rank=0, world_size=1, **options):
    journal = JournalWriter(folder, rank, world_size, **options)
    site = journal.site("all_reduce", group=journal.group("0", range(world_size)))
    for number, call in enumerate(calls):
        journal.collective(**{"site": site, "issue_ns": journal.start_ns + 10 * (number + 1), **call})
    return journal


@pytest.mark.parametrize("is_format_1", [False, True])
def test_buckets_stages_and_microbatches_are_columns(tmp_path, is_format_1):
    details = {
        "bucket 12": (12, -1, -1),
        "stage 0, microbatch 5, backward": (-1, 0, 5),
        "stage 3, set-up": (-1, 3, -1),
        "rebuild buckets": (-1, -1, -1),
        None: (-1, -1, -1),
    }
    with JournalWriter(tmp_path, 0, 1) as journal:
        site = journal.site("send", group=journal.group("0", [0]))
        for detail, numbers in details.items():
            context = journal.context(cause_detail=detail, numbers=() if is_format_1 else numbers)
            journal.collective(site=site, context=context, issue_ns=T0 + 20)
    assert read(tmp_path).collectives.select("bucket", "stage", "microbatch").rows() == [
        tuple(None if number < 0 else number for number in numbers) for numbers in details.values()
    ]


def test_a_collective_keeps_every_field(tmp_path):
    with JournalWriter(tmp_path, 2, 4) as journal:
        group = journal.group("7", [0, 2], description="mesh_tp", backend="nccl", backend_seq=5)
        kind = {"dtype": "bfloat16", "element_size": 2, "reduce_op": "sum", "device": "cuda:2"}
        site = journal.site("reduce", group=group, mesh_dim="tp", is_async=True, **kind)
        context = journal.context(
            module="layers.0",
            stack=["model.py:3", "train.py:9"],
            function="forward",
            code="y = f(x)",
            phase="backward",
            autograd_node="MmBackward0",
            cause="fsdp",
            cause_detail="unshard",
        )
        times = {"issue_ns": T0 + 1, "start_ns": T0 + 2, "wait_ns": T0 + 3, "done_ns": T0 + 9}
        numbers = {"in_numel": 2**40, "out_numel": 3, "seq": 6, "peer": 0, "step": 4, "thread": 77}
        journal.collective(
            site=site, context=context, blocked_ns=5, redistribution_id=0, on_device=True, **times, **numbers
        )
    tables = read(journal.path)
    assert rows(tables.collectives) == [
        {
            "rank": 2,
            "id": 0,
            "group": "7",
            "mesh_dim": "tp",
            "op": "reduce",
            "operator": "c10d::reduce_",
            "dtype": "bfloat16",
            "in_bytes": 2**41,
            "out_bytes": 6,
            "in_splits": None,
            "out_splits": None,
            "tag": None,
            "reduce_op": "sum",
            "is_async": True,
            "device": "cuda:2",
            "done_exact": True,
            "device_ns": 7,
            "status": "done",
            "error": None,
            "blocked_ns": 5,
            "phase": "backward",
            "module": "layers.0",
            "source": "model.py:3",
            "stack": ["model.py:3", "train.py:9"],
            "autograd_node": "MmBackward0",
            "cause": "fsdp",
            "cause_detail": "unshard",
            "redistribution_id": 0,
            **dict.fromkeys(("replay_id", "bucket", "stage", "microbatch")),
            **{name: time - T0 + UNIX_T0 for name, time in times.items()},
            **numbers,
        }
    ]
    assert tables.collectives.select("_function", "_code").row(0) == ("forward", "y = f(x)")
    assert tables.groups.row(0) == ("7", "7", "mesh_tp", "nccl", 2, [0, 2])
    assert tables.group_starts.rows() == [(2, "7", 5)]
    assert (tables.world_size, tables.notes) == (4, ())


@pytest.mark.parametrize("calls", [[], [{}], [{"in_splits": [1], "status": "failed", "error": "no"}, {}]])
def test_tables_have_the_schemas_types_whatever_they_hold(tmp_path, calls):
    tables = read(journal_of(tmp_path, calls).close())
    for name, table in vars(tables).items():
        if isinstance(table, pl.DataFrame):
            assert table.schema == getattr(schema, name.upper()), name
    assert tables.collectives.height == len(calls)


def test_unknown_values_are_null(tmp_path):
    call = {"status": "pending", "start_ns": 0, "seq": -1, "waiting": True}
    table = read(journal_of(tmp_path, [call, {"abandoned": True}]).close()).collectives
    unknown = ["start_ns", "done_ns", "wait_ns", "device_ns", "seq", "peer", "redistribution_id", "source"]
    assert table.select(unknown).row(0) == (None,) * len(unknown)
    assert table.select("status", "done_exact", "_waiting", "_abandoned", "cause").rows() == [
        ("pending", False, True, False, "unknown"),
        ("done", True, False, True, "unknown"),
    ]


def test_only_sends_and_receives_have_a_tag(tmp_path):
    with JournalWriter(tmp_path, 0, 2) as journal:
        group = journal.group("0", [0, 1])
        for op in ("send", "broadcast", "recv"):
            journal.collective(site=journal.site(op, group=group), issue_ns=T0 + 1, peer=1, tag=0)
    assert read(journal.path).collectives["tag"].to_list() == [0, None, 0]


def test_attachments_reach_their_rows_across_chunks_and_ranks(tmp_path):
    long = list(range(1500))
    for rank in range(2):
        calls = [
            {"in_splits": long, "out_splits": [rank, 2]},
            {"in_numel": 5, "in_out_bytes": (11, 12 + rank)},
            {"status": "failed", "error": "é" * 5000, "in_splits": []},
            {"error": "timed out, and then finished"},
        ]
        journal_of(tmp_path, calls, rank, 2, chunk_size=4096).close()
    table = read(tmp_path).collectives
    assert table["in_splits"].to_list() == [long, None, [], None] * 2
    assert table["out_splits"].drop_nulls().to_list() == [[0, 2], [1, 2]]
    assert table.filter(id=1).select("in_bytes", "out_bytes").rows() == [(11, 12), (11, 13)]
    assert table["error"].to_list() == [None, None, "é" * 5000, None] * 2


def test_redistributions_keep_their_layout_shape_and_status(tmp_path):
    shapes = [[8, 4], [], None, [1, 2, 3, 4, 5, 6, 7], [2**33]]
    with JournalWriter(tmp_path, 0, 1) as journal:
        implicit = {"kind": "implicit", "aten_op": "aten.mm.default", "arg_index": 1}
        layout = journal.layout("[S(0), R]", "[R, R]", mesh="dp, tp", mesh_shape=[2, 4], **implicit)
        for shape in shapes:
            journal.redistribution(start_ns=T0 + 1, end_ns=T0 + 5, layout=layout, shape=shape, input_id=3)
        for status in ("pending", "failed"):
            journal.redistribution(start_ns=T0 + 6, layout=journal.layout("[P]", "[R]"), status=status)
    table = read(journal.path).redistributions
    assert table["shape"].to_list()[:5] == shapes
    expected = {"src": "[S(0), R]", "mesh_shape": [2, 4], "input_id": 3, "output_id": None, **implicit}
    assert table.select(*expected).row(0, named=True) == expected
    assert table.select("status", "end_ns", "arg_index").rows()[4:] == [
        ("done", UNIX_T0 + 5, 1),
        ("pending", None, None),
        ("failed", UNIX_T0 + 6, None),
    ]


def test_ranks_may_number_their_definitions_differently(tmp_path):
    for rank, order in enumerate(("abc", "cba")):
        with JournalWriter(tmp_path, rank, 2) as journal:
            site = journal.site("barrier", group=journal.group("0", [0, 1]))
            contexts = {module: journal.context(module=module) for module in order}
            for module in "abc":
                journal.collective(site=site, context=contexts[module], issue_ns=T0 + 1)
    assert read(tmp_path).collectives["module"].to_list() == list("abcabc")


def test_groups_that_share_a_name_get_labels_that_all_ranks_agree_on(tmp_path):
    for rank in range(4):
        with JournalWriter(tmp_path, rank, 4) as journal:
            journal.group("0", range(4), started=False)
            pair = [2, 3] if rank < 2 else [0, 1]
            for name, members in [("0", range(4)), ("pair", pair), ("0", range(4)), ("0#1", range(4))]:
                site = journal.site("barrier", group=journal.group(name, members))
                journal.collective(site=site, issue_ns=T0 + 1)
    tables = read(tmp_path)
    assert tables.collectives.filter(rank=0)["group"].to_list() == ["0#1#", "pair#2", "0#2", "0#1"]
    assert tables.collectives.filter(rank=3)["group"].to_list() == ["0#1#", "pair#1", "0#2", "0#1"]
    assert tables.groups.filter(group="pair#1").select("name", "ranks").row(0) == ("pair", [0, 1])
    assert tables.groups.height == 5


def test_one_clock_shares_one_offset_unless_its_anchors_disagree(tmp_path):
    processes = [("a", 0), ("a", 20 * MS), ("a", 3000 * MS), ("b", 10 * MS)]
    for rank, (clock, error) in enumerate(processes):
        journal_of(tmp_path, [{}], rank, 4, clock=clock, unix_start_ns=UNIX_T0 + error).close()
    tables = read(tmp_path)
    assert tables.ranks["clock"].to_list() == [0, 0, 1, 2]
    assert (tables.collectives["issue_ns"] - UNIX_T0 - 10).to_list() == [0, 0, 3000 * MS, 10 * MS]


def test_the_last_step_is_unfinished_and_reaches_the_last_record(tmp_path):
    journal = journal_of(tmp_path, [{"issue_ns": T0 + 90, "step": 1}], state="open", end_ns=T0 + 60)
    journal.step(0, T0, T0 + 50)
    steps = read(journal.close()).steps.with_columns(pl.col("start_ns", "end_ns") - UNIX_T0)
    assert steps.rows() == [(0, 0, 0, 50, True), (0, 1, 50, 90, False)]


def test_one_explicit_step_overrules_the_optimizer_steps_before_it(tmp_path):
    calls = [{"step": 0, "explicit_step": False}, {"step": 1, "explicit_step": False}, {"step": 1}]
    journal = journal_of(tmp_path, calls, explicit_steps=True)
    journal.step(0, T0, T0 + 15, explicit=False)
    journal.step(0, T0, T0 + 25)
    tables = read(journal.close())
    assert tables.collectives["step"].to_list() == [0, 0, 1]
    assert (tables.steps["end_ns"] - UNIX_T0).to_list() == [25, 30]


def test_stall_frames_tell_the_users_code_from_libraries(tmp_path):
    files = ["/lib/python/queue.py", "/lib/python/site-packages/torch/a.py", "<frozen runpy>"]
    files += ["<eval_with_key>.3", f"/cache/ab/cab{'z' * 49}.py"]
    files += ["/lib/python/site-packages/mine/b.py", "train.py"]
    with JournalWriter(tmp_path, 0, 1) as journal:
        journal.stacks(T0 + 5, [*((7, file, 3, "f") for file in files), (8, "train.py", 9, "g")])
    frames = read(journal.path).stall_frames
    assert frames["is_user"].to_list() == [False] * 5 + [True] * 3
    assert frames["depth"].to_list() == [*range(7), 0]
    assert frames.row(7) == (0, UNIX_T0 + 5, 8, 0, "train.py:9", "g", True)


def test_odd_text_survives_and_other_bytes_are_escaped(tmp_path):
    odd = 'a "b",\n模型'
    with JournalWriter(
        tmp_path / "caf\udce9", 0, 1, host="h\udcff", state="raised", message=b"\xff"
    ) as journal:
        site = journal.site("barrier", group=journal.group("0", [0], description=odd))
        journal.collective(
            site=site, issue_ns=T0 + 1, context=journal.context(module=odd, stack=[b"\xe9.py:1"])
        )
    tables = read(journal.path.parent)
    assert tables.collectives.select("module", "source").row(0) == (odd, "\\xe9.py:1")
    assert tables.groups["description"].item() == odd
    assert tables.ranks.select("host", "message").row(0) == ("h\\xff", "\\xff")
    assert "caf\\xe9" in tables.ranks["path"].item()


def test_dropped_records_are_counted_and_the_rest_keep_their_ids(tmp_path):
    journal = journal_of(tmp_path, [{"in_splits": [n, 999] * 395} for n in range(100)], chunk_size=4096)
    journal.drop_oldest(8)
    tables = read(journal.close())
    assert tables.collectives["id"].to_list() == list(range(39, 100))
    assert tables.collectives["in_splits"].list.first().to_list() == list(range(39, 100))
    assert tables.ranks.select("dropped_collectives", "lost_collectives").row(0) == (39, 0)
    assert tables.notes == (
        "To stay within the size limit, rank 0 dropped the oldest 39 collectives; --max-size keeps more.",
    )


def test_notes_name_missing_stopped_and_unclosed_ranks(tmp_path):
    for rank, state in {0: "closed", 4: "stopped", 5: "open", 6: "open"}.items():
        journal = journal_of(tmp_path, [{}], rank, 8, state=state, message="disk full" * (rank == 4))
        journal.close()
    assert read(tmp_path).notes == (
        "The run had 8 ranks, but there is no journal of ranks 1-3, 7.",
        "`trace()` records only its own process, and `commtrace exec` every rank. "
        "Journals on other hosts' disks must be copied into this folder.",
        "Tracing stopped early on rank 4, so later calls are missing: disk full.",
        "Tracing never closed on ranks 5-6: the job is still running, or was killed.",
    )
    assert not any("no journal" in note for note in read(journal.path).notes)


def test_columns_can_be_left_out_and_progress_is_reported(tmp_path):
    for rank in range(3):
        with JournalWriter(tmp_path, rank, 3) as journal:
            site = journal.site("all_gather", group=journal.group("0", range(3)))
            journal.collectives(site=site, issue_ns=T0 + 1 + np.arange(2000), in_numel=np.arange(2000))
    seen = []
    narrow = read(tmp_path, columns=["in_bytes", "op"], progress=lambda *counts: seen.append(counts))
    assert narrow.collectives.equals(read(tmp_path).collectives.select("rank", "id", "op", "in_bytes"))
    assert narrow.collectives["in_bytes"].sum() == 3 * 4 * sum(range(2000))
    assert seen == [(0, 6), (1, 6), (2, 6), (4, 6), (5, 6), (6, 6)]


def test_reading_loads_no_torch(tmp_path):
    code = "import sys, commtrace; commtrace.load(sys.argv[1]); print('torch' in sys.modules)"
    assert command("-c", code, journal_of(tmp_path, [{}]).close()).stdout == "False\n"
