"""The rows that the reader makes of CUDA graph replays, and the other additions of format 2."""

import random
import struct
import tracemalloc

import numpy as np
import polars as pl
import pytest

import commtrace
from commtrace import CommtraceError
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, select
from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter
from tests.tables.test_damage import CHUNK, damaged, overwrite

REPLAYS_A_CHUNK = 46


def since_start(table, *names):
    return table.select(pl.col(names) - UNIX_T0).rows()


class Job:
    """Each step is an eager redistribution and its call, then a replay of `calls` more with two causes."""

    def __init__(self, folder, calls=3, rank=0, world_size=1, **options):
        self.journal = journal = JournalWriter(folder, rank, world_size, chunk_size=CHUNK, **options)
        self.site = journal.site("all_reduce", group=journal.group("0", range(world_size)), device="cuda:0")
        self.layout, self.calls, self.seq = journal.layout("[P]", "[R]"), calls, 0
        self.graph = journal.graph(
            [{"site": self.site, "in_numel": 1 + call, "redistribution": call % 2} for call in range(calls)],
            [{"layout": self.layout, "shape": [2, 3]}] * 2,
        )

    def run(self, steps, eager=1, timed=False):
        for step in range(steps):
            now = T0 + 10_000 * step + 1
            for _ in range(eager):
                cause = self.journal.redistribution(layout=self.layout, start_ns=now, step=step)
                call = self.journal.collective(
                    site=self.site, issue_ns=now, seq=self.seq, step=step, redistribution_id=cause
                )
                self.journal.stream_wait(call, issue_ns=now + 1, reached_ns=now + 2, step=step)
                self.seq += 1
            times = now + 20 + np.arange(2 * self.calls) if timed else None
            span = {"issue_ns": now + 5, "start_ns": now + 10, "done_ns": now + 9000}
            self.journal.replay(self.graph, **span, seqs=[self.seq], times=times, step=step)
            self.seq += self.calls
        return self.journal


def test_a_replay_has_a_row_for_each_call_and_redistribution_of_its_graph(tmp_path):
    with JournalWriter(tmp_path, 0, 2) as journal:
        group = journal.group("0", [0, 1])
        gather, exchange, send = (
            journal.site(op, group=group) for op in ("all_gather", "all_to_all", "send")
        )
        inside = journal.context(module="mlp", stack=["model.py:4"], cause="redistribution")
        layout = journal.layout("[S(0)]", "[R]")
        graph = journal.graph(
            [
                {"site": gather, "context": inside, "in_numel": 2, "out_numel": 4, "redistribution": 1},
                {"site": send, "peer": 1, "tag": 7, "channel": 1, "in_out_bytes": [9, 0]},
                {"site": exchange, "in_numel": 3, "in_splits": [1, 2], "out_splits": []},
                {"site": gather, "channel": -1},
            ],
            [
                {"layout": layout},
                {
                    "layout": layout,
                    "context": inside,
                    "input": 0,
                    "output": 2,
                    "input_version": 5,
                    "shape": [4],
                },
            ],
        )
        launch = journal.context(module="", stack=["train.py:9"])
        for step in range(2):
            now = T0 + 100 * step
            span = {"issue_ns": now + 1, "start_ns": now + 2, "done_ns": now + 50}
            journal.replay(
                graph,
                **span,
                seqs=[10 + 2 * step, step],
                step=step,
                context=launch,
                first_tensor=40 + 3 * step,
            )
    run = commtrace.load(journal.path)
    assert run.notes == ()
    calls = run.collectives
    assert calls["id"].to_list() == list(range(8))
    assert calls["seq"].to_list() == [10, 0, 11, None, 12, 1, 13, None]
    assert calls["redistribution_id"].to_list() == [1, None, None, None, 3, None, None, None]
    assert calls["replay_id"].to_list() == calls["step"].to_list() == [0] * 4 + [1] * 4
    assert calls[4:7].select(
        "op", "in_bytes", "out_bytes", "in_splits", "out_splits", "peer", "tag"
    ).rows() == [
        ("all_gather", 8, 16, None, None, None, None),
        ("send", 9, 0, None, None, 1, 7),
        ("all_to_all", 12, 12, [1, 2], [], None, None),
    ]
    assert calls[4].select("module", "source", "blocked_ns", "wait_ns", "thread").row(0) == (
        "mlp",
        "model.py:4",
        0,
        None,
        1000,
    )
    assert since_start(calls[4:], "issue_ns", "start_ns", "done_ns") == [(101, 102, 150)] * 4
    assert calls.select("done_exact", "device_ns", "status").unique().rows() == [(False, None, "done")]
    causes = run.redistributions
    assert causes.select("id", "replay_id", "input_id", "output_id", "input_version", "shape").rows() == [
        (0, 0, None, None, None, None),
        (1, 0, 40, 42, 5, [4]),
        (2, 1, None, None, None, None),
        (3, 1, 43, 45, 5, [4]),
    ]
    assert since_start(causes[3], "start_ns", "end_ns") == [(101, 101)]
    assert run.replays.select("id", "graph", "step", "calls", "device_ns", "status", "source").rows() == [
        (step, 1, step, 4, 48, "done", "train.py:9") for step in range(2)
    ]


def test_records_are_numbered_around_replays_and_keep_what_points_to_them(tmp_path):
    job = Job(tmp_path)
    with job.run(2) as journal:
        cause = journal.redistribution(layout=job.layout, start_ns=T0 + 10**5, shape=[1] * 7)
        extras = {"in_splits": [5], "in_out_bytes": [6, 7], "error": "lost", "status": "failed", "stream": 3}
        journal.collective(site=job.site, issue_ns=T0 + 10**5, seq=8, redistribution_id=cause, **extras)
    tables = read(tmp_path)
    calls = tables.collectives
    assert calls["id"].to_list() == calls["seq"].to_list() == list(range(9))
    assert calls["replay_id"].to_list() == [None, 0, 0, 0, None, 1, 1, 1, None]
    assert calls["redistribution_id"].to_list() == [0, 1, 2, 1, 3, 4, 5, 4, 6]
    assert calls.select("in_splits", "out_bytes", "error", "_stream").row(8) == ([5], 7, "lost", 3)
    assert calls["error"].count() == calls["in_splits"].count() == 1
    assert tables.redistributions["shape"].to_list() == [None, [2, 3], [2, 3]] * 2 + [[1] * 7]
    assert tables.stream_waits["collective_id"].to_list() == [0, 4]
    assert since_start(tables.stream_waits, "issue_ns", "reached_ns") == [(2, 3), (10_002, 10_003)]
    assert (tables.replays.schema, tables.stream_waits.schema) == (schema.REPLAYS, schema.STREAM_WAITS)


@pytest.mark.parametrize(("status", "replay_end"), [("done", 90), ("failed", 90), ("pending", None)])
def test_a_call_has_its_own_times_only_where_both_are_known(tmp_path, status, replay_end):
    job = Job(tmp_path, calls=4)
    with job.journal as journal:
        span = {"issue_ns": T0 + 1, "start_ns": T0 + 2, "done_ns": T0 + 90 if replay_end else 0}
        journal.replay(job.graph, **span, seqs=[0], times=[T0 + 3] * 8, status=status, error="aborted")
        journal.attach_to_replay(0, times=[(T0 + 10, T0 + 15), (0, T0 + 25), (T0 + 30, 0), (0, 0)])
    tables = read(tmp_path)
    calls, error = tables.collectives, None if status == "done" else "aborted"
    assert since_start(calls, "start_ns", "done_ns") == [
        (10, 15),
        (2, 90 if status == "done" else 25),
        *[(2, replay_end)] * 2,
    ]
    assert calls.select("done_exact", "device_ns").rows() == [(True, 5), *[(False, None)] * 3]
    assert calls.select("status", "error").rows() == [("done", None)] * 2 + [(status, error)] * 2
    assert tables.replays.select("status", "error").rows() == [(status, error)]


def test_replays_before_the_first_explicit_step_are_in_step_0(tmp_path):
    job = Job(tmp_path)
    with job.run(2) as journal:
        journal.explicit_steps = True
        journal.replay(job.graph, issue_ns=T0 + 10**5, seqs=[8], step=1)
    tables = read(tmp_path)
    assert tables.replays["step"].to_list() == [0, 0, 1]
    assert tables.collectives["step"].to_list() == [0] * 8 + [1] * 3
    assert tables.redistributions["step"].to_list() == [0] * 6 + [1] * 2


def assert_unbroken_suffix(tables, calls, causes):
    dropped = tables.ranks.row(0, named=True)
    assert tables.collectives["id"].to_list() == list(range(dropped["dropped_collectives"], calls))
    assert tables.collectives["seq"].to_list() == tables.collectives["id"].to_list()
    assert tables.redistributions["id"].to_list() == list(range(dropped["dropped_redistributions"], causes))
    assert tables.replays["id"].equals(tables.collectives["replay_id"].drop_nulls().unique().sort())
    assert set(tables.stream_waits["collective_id"]) <= set(tables.collectives["id"])
    (note,) = tables.notes
    assert "dropped the oldest" in note


def test_replayed_rows_stay_within_the_size_limit(tmp_path):
    Job(tmp_path, calls=50, size_limit=100_000).run(100).close()
    tables = read(tmp_path)
    assert_unbroken_suffix(tables, 5100, 300)
    step_bytes = 51 * 104 + 3 * 88
    assert tables.replays.height == 100_000 // step_bytes
    assert f"{tables.ranks['dropped_collectives'].item():,} collectives" in tables.notes[0]


@pytest.mark.parametrize(("eager", "timed"), [(0, False), (0, True), (1, True), (5, False)])
def test_reused_chunks_leave_an_unbroken_suffix(tmp_path, eager, timed):
    journal = Job(tmp_path, calls=8).run(200, eager, timed)
    heights = []
    for _ in range(6):
        journal.drop_oldest(1 + eager)
        tables = read(journal.close())
        assert_unbroken_suffix(tables, 200 * (8 + eager), 200 * (2 + eager))
        heights.append(tables.collectives.height)
    assert heights[0] > heights[-1] > 0


def replay_offset(path, number):
    data = path.read_bytes()
    chunks = [at for at in range(CHUNK, len(data), CHUNK) if data[at] == 6]
    return chunks[number // REPLAYS_A_CHUNK] + 32 + number % REPLAYS_A_CHUNK * 88


@pytest.mark.parametrize(
    ("field", "value"), [(0, -1), (24, 1 << 30), (24, 0), (40, 1 << 30), (40, 0), (48, 7), (64, 99)]
)
def test_a_damaged_replay_costs_no_more_than_its_neighbours(tmp_path, field, value):
    path = Job(tmp_path).run(20).close()
    overwrite(path, replay_offset(path, 10) + field, struct.pack("<q", value))
    tables = read(path)
    assert {10} <= set(range(20)) - set(tables.replays["id"]) <= {9, 10, 11}
    lost = 3 * (20 - tables.replays.height)
    assert (tables.collectives.height, tables.ranks["lost_collectives"].item()) == (80 - lost, lost)
    assert f"is damaged: it lost {lost} collectives" in tables.notes[0]
    assert tables.collectives.filter(step=19)["id"].to_list() == [76, 77, 78, 79]


@pytest.mark.parametrize("fault", [{"site": 9}, {"redistribution": 0}, {"channel": 1 << 40}, {"position": 1}])
def test_the_replays_of_a_damaged_graph_are_noted_as_lost(tmp_path, fault):
    job = Job(tmp_path)
    with job.run(1) as journal:
        journal.replay(journal.graph([{"site": job.site, **fault}]), issue_ns=T0 + 10**5, seqs=[4])
    tables = read(tmp_path)
    assert tables.collectives.height == 4
    assert "is damaged: it lost 1 collective and 1 replay" in tables.notes[0]


def test_damaged_bytes_give_an_error_or_whole_rows_in_little_memory(tmp_path):
    path = Job(tmp_path, calls=20).run(60, timed=True).close()
    data, draw, readable = path.read_bytes(), random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(100):
            path.write_bytes(damaged(data, draw))
            try:
                tables = read(tmp_path)
            except CommtraceError:
                continue
            readable += 1
            for table in (tables.collectives, tables.redistributions, tables.replays):
                assert (table["id"].diff().drop_nulls() > 0).all()
            assert not any(tables.collectives.select("op", "issue_ns", "status").null_count().row(0))
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert readable > 50


def test_replays_and_stream_waits_move_to_the_common_clock_and_can_be_selected(tmp_path):
    for rank in range(2):
        skew = {"clock": f"boot {rank}", "unix_start_ns": UNIX_T0 + rank * 10**9}
        Job(tmp_path, rank=rank, world_size=2, **skew).run(10, timed=True).close()
    tables = join_ranks(read(tmp_path))
    for table in (tables.replays, tables.stream_waits):
        first, second = (table.filter(rank=rank)["issue_ns"] for rank in range(2))
        assert (first - second).abs().max() < 10**5
    chosen = select(tables, Numbers.parse("1"), Numbers.parse("3-4"))
    for table in (chosen.replays, chosen.stream_waits):
        assert table.select("rank", "step").rows() == [(1, 3), (1, 4)]


def test_a_note_is_given_once_and_names_its_ranks_unless_all_have_it(tmp_path):
    for rank in range(3):
        with JournalWriter(tmp_path, rank, 3) as journal:
            journal.note("A graph was captured before tracing began.")
            journal.note("A graph was captured before tracing began.")
            if rank:
                journal.note("Symmetric memory is in use.")
    assert commtrace.load(tmp_path).notes == (
        "A graph was captured before tracing began.",
        "Symmetric memory is in use (ranks 1-2).",
    )
