"""Deleting a hidden call gains only the time that it took from calls on the same link."""

import itertools

import pytest

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.replay import Change, replay
from commtrace.analysis.join.ranks import join_ranks
from commtrace.tables import schema

MS, RANKS, STEPS = 10**6, [0, 1], range(4)


def job(first_ms):
    """Steps of 200 ms, with a hidden call beside the first of three blocking ones. The others take 20 ms."""
    calls = []
    for rank, step in itertools.product(RANKS, STEPS):
        spans = [("side", 1, 50), ("tp", 10, 10 + first_ms), ("tp", 80, 100), ("tp", 120, 140)]
        for position, (group, start, done) in enumerate(spans):
            start_ns, done_ns, wait_ns = ((200 * step + ms) * MS for ms in (start, done, 150))
            row = {"rank": rank, "step": step, "id": 4 * step + position, "group": group, "op": "all_reduce"}
            row |= {"issue_ns": start_ns, "start_ns": start_ns, "done_ns": done_ns, "done_exact": True}
            row |= {"status": "done", "in_bytes": 2**20, "is_async": group == "side"}
            own = {"seq": step, "wait_ns": wait_ns} if group == "side" else {"seq": 3 * step + position - 1}
            calls.append(row | own)
    steps = [
        {"rank": rank, "step": step, "start_ns": 200 * MS * step, "end_ns": 200 * MS * (step + 1)}
        for rank, step in itertools.product(RANKS, STEPS)
    ]
    groups = [{"group": name, "backend": "gloo", "size": 2, "ranks": RANKS} for name in ("side", "tp")]
    return schema.Tables(
        world_size=2,
        collectives=schema.from_rows(schema.COLLECTIVES, calls),
        groups=schema.from_rows(schema.GROUPS, groups),
        steps=schema.from_rows(schema.STEPS, [step | {"complete": True} for step in steps]),
        ranks=schema.from_rows(schema.RANKS, [{"rank": rank, "clock": 0} for rank in RANKS]),
    )


@pytest.mark.parametrize(("first_ms", "predicted_ms"), [(35, 185), (20, 200), (15, 200)])
def test_the_call_beside_it_gets_the_time_of_its_like(first_ms, predicted_ms):
    graph = build_graph(join_ranks(job(first_ms)))
    hidden = (graph.tables.collectives["group"] == "side").to_numpy()
    (steps,) = replay(graph, [Change(removed=hidden)])
    assert steps["predicted_ns"].to_list() == pytest.approx([predicted_ms * MS] * 3)
