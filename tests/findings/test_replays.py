"""The rules on calls replayed from a CUDA graph, which have an order but no times or waits on the host."""

import pytest

from tests.findings.support import as_json, kinds
from tests.support.journal_writer import T0, JournalWriter


def report_of(capsys, folder, describe_graph):
    with JournalWriter(folder, 0, 1) as journal:
        site = journal.site("all_gather", group=journal.group("0", [0]), device="cuda:0", is_async=True)
        call = {"site": site, "in_numel": 1 << 20}
        calls, moves = describe_graph(journal, call)
        graph = journal.graph(calls, moves)
        for step in range(4):
            now = T0 + 10_000 * step + 1
            span = {"issue_ns": now, "start_ns": now + 10, "done_ns": now + 9000}
            journal.replay(graph, **span, seqs=[step * len(calls)], step=step, first_tensor=10 * step)
            journal.step(step, now, now + 9500)
    report = as_json(capsys, "report", folder)
    assert report["all_ranks"]["calls"] == 4 * len(calls)
    return report


def move(journal, src, dst, line, **tensors):
    context = journal.context(stack=[f"model.py:{line}"], cause="redistribution")
    return {"layout": journal.layout(src, dst), "context": context, "input_version": 0, **tensors}


def test_a_replayed_result_is_not_taken_for_unused(tmp_path, capsys):
    def gathers(journal, call):
        gather = move(journal, "[S(0)]", "[R]", 1, input=0, output=1)
        return [{**call, "context": gather["context"], "redistribution": 0}], [gather]

    assert kinds(report_of(capsys, tmp_path, gathers)) == []


@pytest.mark.parametrize(("interrupted", "expected"), [(False, ["round_trip"]), (True, [])])
def test_a_replayed_round_trip_has_no_collective_in_between(tmp_path, capsys, interrupted, expected):
    def gathers_and_shards(journal, call):
        gather = move(journal, "[S(0)]", "[R]", 1, input=0, output=1)
        other = move(journal, "[S(1)]", "[R]", 2, input=2, output=3)
        back = move(journal, "[R]", "[S(0)]", 3, input=1, output=4)
        moves = [gather, other, back] if interrupted else [gather, back, other]
        calls = [
            {**call, "context": each["context"], "redistribution": moves.index(each)}
            for each in (gather, other)
        ]
        return calls, moves

    assert kinds(report_of(capsys, tmp_path, gathers_and_shards)) == expected
