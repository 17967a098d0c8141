"""Totals, waits and hangs of calls in CUDA graphs, which may have only their replay's times."""

import json

import polars as pl
import pytest

from commtrace.analysis.graph.exposure import exposure_by_step
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import diagnose
from commtrace.analysis.problems.liveness import watch
from commtrace.analysis.slowdowns import find_slowdowns, stragglers_of
from commtrace.analysis.totals import sums
from commtrace.cli import main
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, JournalWriter
from tests.support.perfetto import imported

MS = 10**6
LAYERS = 20
CALLS = 2 * LAYERS + 1


class Rank:
    """Its graph gathers and scatters in each layer within a pair of ranks, and then reduces across pairs."""

    def __init__(self, folder, rank, world_size=2, layers=LAYERS, **options):
        self.journal = journal = JournalWriter(folder, rank, world_size, **options)
        first = rank - rank % 2
        pair = journal.group(f"tp{first}", [first, first + 1], backend="nccl", backend_seq=0)
        across = journal.group(f"dp{rank % 2}", range(rank % 2, world_size, 2), backend="nccl", backend_seq=0)
        calls, causes = [], []
        for layer in range(layers):
            for line, op in enumerate(("all_gather", "reduce_scatter"), 1):
                context = journal.context(module=f"layers.{layer}", stack=[f"model.py:{line}"])
                site = journal.site(op, group=pair, device="cuda:0")
                calls.append({"site": site, "context": context, "in_numel": 8, "redistribution": len(causes)})
                causes.append({"layout": journal.layout(op, "[R]"), "context": context})
        last = {
            "site": journal.site("all_reduce", group=across, device="cuda:0"),
            "channel": 1,
            "context": journal.context(stack=["model.py:3"]),
            "in_numel": 8,
        }
        self.graph, self.calls = journal.graph([*calls, last], causes), len(calls) + 1

    def replay(self, step, *, late_ms=0, timed=0, status="done", **fields):
        """A step takes a second, and its replay ends after 900 ms. The first `timed` calls take 1 ms each."""
        begins = T0 + 1000 * MS * step + 1
        start, end = begins + late_ms * MS, begins + 900 * MS
        times = [(begins + (700 + 2 * call) * MS, begins + (701 + 2 * call) * MS) for call in range(timed)]
        self.journal.replay(
            self.graph,
            issue_ns=start - 1,
            start_ns=start,
            done_ns=0 if status == "pending" else end,
            seqs=[step * (self.calls - 1), step],
            times=times + [(0, 0)] * (self.calls - timed),
            status=status,
            step=step,
            context=self.journal.context(stack=["train.py:9"]),
            **fields,
        )
        if status == "done":
            self.journal.step(step, begins - 1, begins + 999 * MS)


def write(folder, steps=4, late_ms=0, timed=0):
    for number in range(2):
        rank = Rank(folder, number)
        for step in range(steps):
            rank.replay(step, late_ms=late_ms * number, timed=timed)
        rank.journal.close()
    return folder


def joined(folder):
    return join_ranks(read(folder))


def test_each_total_counts_a_replays_span_once_as_a_bound(tmp_path):
    tables = joined(write(tmp_path))
    subtotals = sums.subtotals(tables)
    redistributions = sums.redistribution_totals(sums.redistribution_subtotals(tables))
    assert redistributions["inside_ns"].to_list() == [4 * 900 * MS] * 2
    for totals in (
        sums.totals_by(subtotals, "cause"),
        sums.totals_by(subtotals, "op"),
        sums.call_sites(subtotals),
        redistributions,
    ):
        assert totals.select("time_ns", "time_exact").unique().rows() == [(4 * 900 * MS, False)]
    assert sums.totals_by(subtotals, "cause")["calls"].item() == 4 * CALLS


def test_timed_calls_add_up_beside_those_that_are_not(tmp_path):
    tables = joined(write(tmp_path, timed=CALLS - 1))
    totals = sums.totals_by(sums.subtotals(tables), "op").sort(pl.col("op").cast(pl.String))
    assert totals.select("op", "time_ns", "time_exact").rows() == [
        ("all_gather", 4 * LAYERS * MS, True),
        ("all_reduce", 4 * 900 * MS, False),
        ("reduce_scatter", 4 * LAYERS * MS, True),
    ]
    assert (
        sums.redistribution_totals(sums.redistribution_subtotals(tables))["time_ns"].to_list()
        == [4 * LAYERS * MS] * 2
    )
    assert tables.collectives.filter(op="all_gather")["transfer_ns"].unique().to_list() == [MS]


def test_bounds_give_no_waits_stragglers_or_exposed_time(tmp_path):
    tables = joined(write(tmp_path, late_ms=500))
    calls = tables.collectives
    assert calls.filter(op="all_gather").group_by("match_id").len()["len"].unique().to_list() == [2]
    assert not any(calls.select("wait_for_peers_ns", "transfer_ns", "late_rank", "algbw_gbps").count().row(0))
    assert stragglers_of(find_slowdowns(build_graph(tables))) == []
    steps = exposure_by_step(tables).filter(rank=0)
    assert steps.select("communication_ns", "exposed_ns", "time_exact").rows() == [(900 * MS, 0, False)] * 4


def test_the_report_and_diff_count_the_span_once(tmp_path, capsys):
    folder = str(write(tmp_path / "run"))
    assert main(["report", folder, "--json", "--steps", "1-2"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["time_ns"] for row in report["by_cause"]] == [2 * 900 * MS]
    assert f"For {4 * CALLS} replayed calls, only the span" in report["notes"][-1]
    assert main(["diff", folder, folder, "--time", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["a"]["time_ns"] == pytest.approx(900 * MS)
    assert main(["report", folder, "--html", str(tmp_path / "page.html")]) == 0
    assert main(["export", folder, "--table", "replays", "-o", str(tmp_path / "replays.parquet")]) == 0
    assert pl.read_parquet(tmp_path / "replays.parquet")["calls"].to_list() == [CALLS] * 8


@pytest.mark.parametrize("suffix", ["pftrace", "json"])
def test_the_timeline_shows_each_replay_around_its_calls(tmp_path, suffix):
    output = tmp_path / f"run.{suffix}"
    assert main(["export", str(write(tmp_path / "run", steps=2, timed=4)), "-o", str(output)]) == 0
    slices, arrows, _ = imported(output)
    replays = [s for s in slices if s["category"] == "replay"]
    assert [(s["name"], s["track"], s["dur"]) for s in replays] == [
        ("replay of graph 1", "graph replays", 900 * MS)
    ] * 4
    calls = [s for s in slices if s["category"] == "collective"]
    assert sorted(s["dur"] for s in calls) == [0] * 4 * (CALLS - 4) + [MS] * 16
    assert all(
        s["parent"]["category"] == "replay" and s["parent"]["args"]["id"] == s["args"]["replay_id"]
        for s in calls
    )
    assert max(s["depth"] for s in slices) == 1
    between_ranks = [(a, b) for a, b in arrows if a["category"] == "collective"]
    assert [(a["dur"], b["dur"]) for a, b in between_ranks] == [(MS, MS)] * 8
    causes = [(a, b) for a, b in arrows if a["category"] == "redistribution"]
    assert len(causes) >= 16
    assert all(a["args"]["id"] == b["args"]["redistribution_id"] for a, b in causes)


def hung(folder, world_size, absent, *, timed=lambda rank: 0, status="pending", **fields):
    """After two steps, all but one rank launch a third replay. The host may go on to queue more."""
    for number in range(world_size):
        rank = Rank(folder, number, world_size, state="open", end_ns=T0 + 100_000 * MS)
        for step in range(2):
            rank.replay(step)
        for step in () if number == absent else range(2, 22 if status == "pending" else 3):
            rank.replay(step, timed=timed(number) * (step == 2), status=status, **fields)
        rank.journal.close()
    return joined(folder)


@pytest.mark.parametrize("status", ["pending", "failed"])
def test_a_hang_in_a_replay_is_one_problem_that_names_the_first_call_and_the_absent_rank(tmp_path, status):
    tables = hung(tmp_path, 2, absent=1, status=status, error="timed out" if status == "failed" else None)
    (problem,) = diagnose(tables, running={0, 1})
    assert (problem.kind, problem.ranks) == ("never_arrived", [1])
    summary, wait, replay, *_ = problem.message.split("\n")
    assert summary == "Rank 1 never arrived at all_gather in group tp0 (ranks 0-1)."
    assert "at model.py:1, module layers.0, forward, step 2" in wait
    assert replay == (
        f"The all_gather is in a CUDA graph of {CALLS} calls, which rank 0 replayed at train.py:9; "
        "rank 1 never launched a replay with that call."
    )


@pytest.mark.parametrize("finished", [0, CALLS - 1])
def test_every_rank_that_waits_in_a_replay_is_put_down_to_the_absent_one(tmp_path, finished):
    tables = hung(tmp_path, 4, absent=3, timed=lambda rank: finished * (rank < 2))
    (problem,) = diagnose(tables, running=range(4))
    assert problem.ranks == [3]
    assert "Rank 1 waited up to 98.0 s in all_reduce" in problem.message
    assert "Rank 2 waited up to 98.0 s in all_gather" in problem.message
    assert problem.message.startswith("Rank 3 never arrived at all_gather in group tp2")


def test_a_replay_that_all_ranks_launched_and_that_never_ends_is_one_problem(tmp_path):
    tables = hung(tmp_path, 2, absent=None, timed=lambda rank: 7)
    (problem,) = diagnose(tables, running={0, 1})
    assert (problem.kind, problem.ranks) == ("stuck", [0, 1])
    assert "reduce_scatter (8 float32) at model.py:2, module layers.3" in problem.message


def test_a_rank_whose_graph_is_shorter_is_absent_from_the_first_call_that_it_lacks(tmp_path):
    for number in range(2):
        rank = Rank(tmp_path, number, layers=LAYERS - number, state="open", end_ns=T0 + 100_000 * MS)
        rank.replay(0, status="done" if number else "pending")
        rank.journal.close()
    (problem,) = diagnose(joined(tmp_path), running={0, 1})
    assert problem.ranks == [1]
    assert f"all_gather (8 float32) at model.py:1, module layers.{LAYERS - 1}" in problem.message


def test_a_rank_that_only_replays_is_seen_to_move_on(tmp_path, monkeypatch):
    rank = Rank(tmp_path, 0, state="open", end_ns=T0 + 100_000 * MS)
    rank.replay(0)
    rank.journal.close()
    tables = joined(tmp_path)

    def replay_again(_):
        rank.replay(1, status="pending")
        rank.journal.close()

    monkeypatch.setattr("time.sleep", replay_again)
    assert watch(tables).running == {0}
